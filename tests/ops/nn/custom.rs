//! Users' own layers: the arithmetic to write them with, and the checker that finds their faults.

use candle_core::{DType, Device, Result, Tensor};
use candle_logsumexp_bound::Interval;
use candle_logsumexp_bound::nn::{self, IntervalModule, Mode, Monotone, check_bounds};
use candle_nn::Module;

use super::{assert_near, ends, point, wave};
use crate::errors::assert_refused;
use crate::support::*;

/// A layer from its function and its bounds.
struct Custom(fn(&Tensor) -> Result<Tensor>, fn(&Interval, Mode) -> Result<Interval>);

impl Module for Custom {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0(x)
    }
}

impl IntervalModule for Custom {
    fn forward_interval(&self, x: &Interval, mode: Mode) -> Result<Interval> {
        self.1(x, mode)
    }
}

fn each_end(x: &Interval, f: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Interval> {
    Interval::new(f(x.lower())?, f(x.upper())?)
}

fn widened(x: &Interval, by: f64) -> Result<Interval> {
    Interval::new((x.lower() - by)?, (x.upper() + by)?)
}

fn input(device: &Device) -> Result<Interval> {
    Interval::around(&wave(&[2, 40], 0, DType::F32, device), 0.5)
}

#[test]
fn the_checker_catches_each_kind_of_wrong_layer() -> Result<()> {
    let bump = |x: &Tensor| (x - 0.3)?.sqr()?.neg();
    let wrong = [
        ("rounds to nearest", Custom(|x| x * 0.1, |x, _| each_end(x, |end| end * 0.1))),
        ("does not swap its ends", Custom(|x| x.neg(), |x, _| each_end(x, Tensor::neg))),
        (
            "takes a bump for monotone",
            Custom(bump, |x, mode| {
                Monotone::new(|x| (x - 0.3)?.sqr()?.neg(), 1e-15)?.forward_interval(x, mode)
            }),
        ),
        // Only one corner in 2⁴⁰ escapes.
        (
            "is a little too tight",
            Custom(
                |x| x.narrow(1, 0, 20)?.sum(1)? - x.narrow(1, 20, 20)?.sum(1)?,
                |x, _| {
                    let sum = |end: &Tensor, start| end.narrow(1, start, 20)?.sum(1);
                    let end = |a, b| sum(a, 0)? - sum(b, 20)?;
                    let (lower, upper) = (end(x.lower(), x.upper())?, end(x.upper(), x.lower())?);
                    let shortfall = ((&upper - &lower)? * 0.001)?;
                    widened(&Interval::new(lower, (upper - shortfall)?)?, 1e-3)
                },
            ),
        ),
        ("gives only NaN", Custom(|x| Ok(x.clone()), |x, _| widened(x, f64::NAN))),
    ];
    for (name, layer) in wrong {
        let found = check_bounds(&layer, &layer, &input(&Device::Cpu)?)?;
        let nn::BoundsCheck::Escapes { within, point, .. } = found else {
            panic!("{name}: {found}")
        };
        let (lower, upper) = (values(within.lower()), values(within.upper()));
        assert!(
            values(&point).iter().enumerate().all(|(at, x)| (lower[at]..=upper[at]).contains(x))
        );
    }
    let swallows = Custom(Tensor::relu, |x, _| {
        each_end(x, |end| end.gt(0.0)?.where_cond(end, &end.zeros_like()?))
    });
    let found = check_bounds(&swallows, &swallows, &input(&Device::Cpu)?)?;
    assert!(matches!(found, nn::BoundsCheck::SwallowsNan { .. }), "{found}");
    Ok(())
}

#[test]
fn layers_made_from_the_arithmetic_pass_the_checker() -> Result<()> {
    let mixed = Custom(
        |x| Tensor::cat(&[((x * 0.1)? - x.tanh()?)?, ((x * -3.3)? + x)?], 1)?.reshape((2, 8, ())),
        |x, mode| {
            let left = x.scale(0.1, mode)?.sub(&nn::Tanh.forward_interval(x, mode)?, mode)?;
            Interval::cat(&[&left, &x.scale(-3.3, mode)?.add(x, mode)?], 1)?.reshape((2, 8, ()))
        },
    );
    let softplus = Monotone::new(|x| (x.exp()? + 1.0)?.log(), 1e-14)?;
    let falling = Monotone::new(|x| x.neg()?.relu(), 0.0)?;
    let layers: [&dyn IntervalModule; 3] = [&mixed, &softplus, &falling];
    for device in devices() {
        // One is enough on a GPU, where the search is slow to emulate.
        for layer in layers.iter().take(if device.is_cpu() { 3 } else { 1 }) {
            let found = check_bounds(*layer, *layer, &input(&device)?)?;
            assert!(found.passes(), "{found}");
        }
    }
    Ok(())
}

#[test]
fn a_zero_factor_ignores_an_unbounded_input() -> Result<()> {
    for device in devices() {
        let x =
            Interval::new(Tensor::new(&[[-INF; 3]], &device)?, Tensor::new(&[[2.0; 3]], &device)?)?;
        let factors = Tensor::new(&[0.0, 3.0, -1.0], &device)?;
        let [zeros, ones] = [factors.zeros_like()?, factors.ones_like()?];
        let tensors = [("running_mean", &zeros), ("running_var", &ones), ("weight", &factors)];
        let config = nn::BatchNormConfig::default().eps(0.0).shift(false);
        let norm = nn::batch_norm(3, config, super::builder(&tensors))?;
        let prelu = candle_nn::PReLU::new(factors.clone(), false);
        for mode in [Mode::Eval, Mode::Outward] {
            let scaled = [0.0, -INF, -2.0, 0.0, 6.0, INF];
            for (name, y, expected) in [
                ("scale", x.scale(&factors, mode)?, scaled),
                ("batch norm", norm.forward_interval(&x, mode)?, scaled),
                ("affine", x.scale(0.0, mode)?, [0.0; 6]),
                ("prelu", prelu.forward_interval(&x, mode)?, [0.0, -INF, 0.0, 2.0, 2.0, INF]),
            ] {
                assert_near(name, &ends(&y), &expected, 1e-13);
            }
        }
    }
    Ok(())
}

#[test]
fn outward_radii_enclose_the_real_box() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|of| [DType::F32, DType::F16, DType::BF16].map(|dtype| (of, dtype)))
    {
        for (size, reach) in
            [(1.0, 1.0), (1.0, 1e-5), (1e-5, 1.0), (1e-7, 1e-7), (1e-39, 1e-40), (6e4, 6e4)]
        {
            let numbers = |seed, size: f64| {
                (wave(&[99], seed, DType::F64, &Device::Cpu) * size)?.to_dtype(dtype)
            };
            let (centre, radii) = (numbers(0, size)?, numbers(1, reach)?.abs()?);
            let x = Interval::with_radii_outward(
                &centre.to_device(device)?,
                &radii.to_device(device)?,
            )?;
            let [centre, radii, lower, upper] = [&centre, &radii, x.lower(), x.upper()].map(values);
            let holds = |at: usize| {
                centre[at] - lower[at] >= radii[at] && upper[at] - centre[at] >= radii[at]
            };
            assert!((0..99).all(holds), "{dtype:?}, {size} ± {reach}");
        }
    }
    Ok(())
}

#[test]
fn bad_arguments_are_named() -> Result<()> {
    let x = input(&Device::Cpu)?;
    let short = point(&Tensor::new(&[1f32, 2., 3.], &Device::Cpu)?)?;
    assert_refused(x.add(&short, Mode::Eval), "other has shape [3]");
    assert_refused(x.scale(&x.lower().to_dtype(DType::F64)?, Mode::Eval), "factor has dtype f64");
    assert_refused(Monotone::new(Tensor::exp, -1.0), "error is -1");
    let sum = Monotone::new(|x| x.sum(1), 0.0)?;
    assert_refused(sum.forward_interval(&x, Mode::Eval), "expected the same dtype and shape");
    assert_refused(check_bounds(&nn::Tanh, &nn::Tanh, &widened(&x, INF)?), "expected finite ends");
    Ok(())
}
