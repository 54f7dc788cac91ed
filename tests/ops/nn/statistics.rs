//! Running statistics, and sharing a batch's between two passes.

use candle_core::{DType, Device, Result, Tensor};
use candle_logsumexp_bound::nn::{self, BatchNormConfig, IntervalModule, Mode};
use candle_logsumexp_bound::{Interval, Options};
use candle_nn::{Activation, ModuleT, VarBuilder, VarMap};

use super::{assert_near, ends, wave};
use crate::errors::assert_refused;
use crate::support::*;

fn stored(vars: &VarMap, name: &str) -> Vec<f64> {
    values(&vars.data().lock().unwrap()[name])
}

#[test]
fn they_start_at_the_first_batch_and_skip_one_that_is_not_finite() -> Result<()> {
    for device in devices() {
        let vars = VarMap::new();
        let vb = VarBuilder::from_varmap(&vars, DType::F64, &device);
        let centring = nn::centring(1, vb.pp("centring"))?;
        let norm = nn::batch_norm(1, BatchNormConfig::default(), vb)?;
        for (batch, mean, variance) in [
            ([f64::NAN, 1.0], 0.0, 1.0),
            ([9.0, 11.0], 10.0, 2.0),
            ([INF, 1.0], 10.0, 2.0),
            ([1.0, f64::NAN], 10.0, 2.0),
            ([18.0, 22.0], 11.0, 2.6),
        ] {
            let x = Tensor::new(&batch, &device)?.unsqueeze(1)?;
            centring.forward_t(&x, true)?;
            norm.forward_interval(&Interval::around(&x, 0.5)?, Mode::Train)?;
            let names = ["centring.running_mean", "running_mean", "running_var"];
            let found = names.map(|name| stored(&vars, name)).concat();
            assert_near("statistics", &found, &[mean, mean, variance], 1e-12);
        }
    }
    Ok(())
}

#[test]
fn a_saved_mean_that_is_not_finite_is_replaced() -> Result<()> {
    for device in devices() {
        let spoiled = Tensor::new(&[f32::NAN], &device)?;
        let layer = nn::centring(1, super::builder(&[("running_mean", &spoiled)]))?;
        let x = Tensor::new(&[[9f32], [11.]], &device)?;
        layer.forward_t(&x, true)?;
        assert_eq!(values(&layer.forward_t(&x, false)?), [-1.0, 1.0]);
    }
    Ok(())
}

#[test]
fn a_large_mean_does_not_cancel_the_variance() -> Result<()> {
    for device in devices() {
        let config = BatchNormConfig::default().eps(0.0).scale(false).shift(false);
        let vars = VarMap::new();
        let layer = nn::batch_norm(1, config, VarBuilder::from_varmap(&vars, DType::F64, &device))?;
        let y = layer.forward_t(&Tensor::new(&[[1e12 - 2.0], [1e12 + 2.0]], &device)?, true)?;
        assert_eq!((values(&y), vars.all_vars().len()), (vec![-1.0, 1.0], 2));
    }
    Ok(())
}

#[test]
fn a_fused_relu_gives_the_bounds_of_the_two_layers() -> Result<()> {
    for device in devices() {
        let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &device);
        let layers =
            nn::seq().push(nn::batch_norm(3, Default::default(), vb)?).push(Activation::Relu);
        let x = Interval::around(&wave(&[4, 3, 2], 0, DType::F32, &device), 0.3)?;
        let apart = layers.layer_bounds(&x, Mode::Train)?;
        assert!(ends(&apart[0]).iter().any(|&end| end < 0.0));
        assert_eq!(ends(&layers.forward_interval(&x, Mode::Train)?), ends(&apart[1]));
    }
    Ok(())
}

#[test]
fn in_training_the_worst_case_bounds_the_paired_points_and_statistics_move_once() -> Result<()> {
    for device in devices() {
        let build = |vars: &VarMap| {
            let vb = nn::seeded(vars, 0, DType::F64, &device);
            let block = nn::seq()
                .push(nn::dropout(0.3, 0, vb.pp("dropout"))?)
                .push(candle_nn::linear(6, 6, vb.pp("linear"))?)
                .push(nn::batch_norm(6, Default::default(), vb.pp("norm"))?)
                .push(Activation::Relu);
            let block: Box<dyn IntervalModule + Send + Sync> = Box::new(nn::Residual::new(block));
            let body = nn::seq()
                .push(nn::logsumexp_dense(4, 6, Options::default(), vb.pp("dense"))?)
                .push(nn::centring(6, vb.pp("dense"))?)
                .push(block);
            nn::Classifier::new(body, candle_nn::linear(6, 3, vb.pp("head"))?)
        };
        let points = wave(&[24, 4], 0, DType::F64, &device);
        // Far from the centres, so that the points' own statistics would differ.
        let x = Interval::new(points.clone(), (&points + 0.1)?)?;
        let labels = Tensor::from_iter((0..24u32).map(|sample| sample % 3), &device)?;
        let [paired, alone] = [VarMap::new(), VarMap::new()];
        let (worst, at_points) =
            build(&paired)?.paired_logits(&x, &points, &labels, Mode::Train)?;
        let (worst, at_points) = (values(&worst), values(&at_points));
        assert!(worst.iter().zip(at_points).all(|(worst, at_point)| at_point <= worst + 1e-12));

        assert_eq!(worst, values(&build(&alone)?.worst_case_logits(&x, &labels, Mode::Train)?));
        for name in ["dense.running_mean", "norm.running_var", "dropout.draws"] {
            assert_eq!(stored(&paired, name), stored(&alone, name), "{name}");
        }
    }
    Ok(())
}

#[test]
fn bad_settings_are_refused() -> Result<()> {
    let (vb, config) = (VarBuilder::zeros(DType::F32, &Device::Cpu), BatchNormConfig::default());
    assert_refused(nn::batch_norm(1, config.eps(-1.0), vb.clone()), "eps is -1");
    assert_refused(nn::batch_norm(1, config.momentum(f64::NAN), vb.clone()), "momentum is NaN");
    let empty = Tensor::zeros((0, 1), DType::F32, &Device::Cpu)?;
    assert_refused(nn::batch_norm(1, config, vb)?.forward_t(&empty, true), "not empty");
    let vector = Tensor::new(&[1f32, 0.], &Device::Cpu)?;
    assert_refused(nn::Standardise::new(&vector, &vector), "channel 1 has mean 0 and deviation 0");
    Ok(())
}
