//! `gradcheck` must catch wrong gradients, or its passing elsewhere means nothing.

mod faults;

use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};
use candle_logsumexp_bound::{GradChecker, Options, gradcheck, logsumexp};

use crate::errors::assert_refused;
use crate::support::{Recipe, devices};

fn arguments() -> Result<[Tensor; 2]> {
    Ok([
        Tensor::new(&[[1f32, 2.], [3., 4.]], &Device::Cpu)?,
        Tensor::new(&[[5f32, 6.], [7., 8.]], &Device::Cpu)?,
    ])
}

#[test]
fn a_right_gradient_passes() -> Result<()> {
    let worst = gradcheck(|x| x[0].matmul(&x[1].t()?)?.sqrt(), &arguments()?)?;
    assert!(worst.passes(1e-8), "{worst}");
    Ok(())
}

#[test]
fn one_wrong_entry_is_found_and_named() -> Result<()> {
    // Adds nothing to the value, and 0.01 to one derivative.
    let fault = Tensor::new(&[[0., 0.], [0.01, 0.]], &Device::Cpu)?;
    let worst = gradcheck(|x| (&x[0] * &x[1])? + (&x[1] - x[1].detach())? * &fault, &arguments()?)?;
    assert!(!worst.passes(1e-4));
    assert_eq!(
        (worst.argument, &worst.index[..], &worst.output_index[..]),
        (1, &[1, 0][..], &[1, 0][..])
    );
    assert!(
        (worst.autograd - 3.01).abs() < 1e-12 && (worst.numerical - 3.0).abs() < 1e-8,
        "{worst}"
    );
    assert!(
        worst
            .to_string()
            .starts_with("argument 1 at [1, 0], output at [1, 0]: autograd gives 3.01")
    );
    Ok(())
}

#[test]
fn a_cut_gradient_fails() -> Result<()> {
    let worst = gradcheck(|x| &x[0] + x[1].detach(), &arguments()?)?;
    assert_eq!((worst.argument, worst.autograd, worst.passes(0.5)), (1, 0.0, false));
    Ok(())
}

#[test]
fn nan_fails_at_any_tolerance() -> Result<()> {
    assert!(!gradcheck(|x| x[0].neg()?.sqrt(), &arguments()?)?.passes(f64::INFINITY));
    Ok(())
}

#[test]
fn what_cannot_be_checked_is_refused() -> Result<()> {
    let [x, _] = arguments()?;
    assert_refused(
        gradcheck(|x| x[0].to_dtype(DType::F32), &arguments()?),
        "returned f32, expected f64",
    );
    assert_refused(
        gradcheck(|x| Ok(x[0].clone()), &[x.to_dtype(DType::U32)?]),
        "argument 0 has dtype u32",
    );
    assert_refused(gradcheck(|x| Ok(x[0].clone()), &[x.narrow(0, 0, 0)?]), "empty");
    Ok(())
}

#[test]
fn options_out_of_range_are_refused() -> Result<()> {
    let check = |checker: GradChecker| checker.check(|x| x[0].sqr(), &arguments()?);
    let checker = GradChecker::default();
    assert_refused(check(checker.dtype(DType::F16)), "dtype is f16, expected f32 or f64");
    assert_refused(check(checker.step(f64::NAN)), "step is NaN");
    assert_refused(check(checker.dtype(DType::F32).step(1e-9)), "step is 1e-9");
    assert_refused(check(checker.directions(0)), "directions is 0");
    let large = Tensor::ones(1 << 15, DType::F64, &Device::Cpu)?;
    assert_refused(gradcheck(|x| x[0].sqr(), &[large]), "use `GradChecker::directions`");
    Ok(())
}

type Function = fn(&[Tensor]) -> Result<Tensor>;

/// Here the differences are all rounding or truncation, which must not count against autograd.
#[test]
fn right_gradients_that_vanish_or_drown_in_rounding_pass() -> Result<()> {
    let functions: [Function; 7] = [
        |x| candle_nn::ops::softmax(&x[0], 1)?.sum(1)? - 1.0,
        |x| (&x[0] - 2.0)?.sqr()? * (&x[0] - 2.0)?,
        |x| ((&x[0] * 1e-11)? + 1.0)? - 1.0,
        |x| ((&x[0] * -9.0)?.exp()? + 1.0)?.log(),
        |x| (&x[0] * 5.0)?.tanh(),
        |x| (&x[0] - 2.5)?.relu()? * 1e-9,
        |x| (x[0].sin()? + (x[1].sin()? * 1e-9)?)? * 1e-20,
    ];
    for (number, function) in functions.iter().enumerate() {
        for seed in 0..20 {
            let whole = GradChecker::default().seed(seed);
            for checker in [whole, whole.directions(2)] {
                let worst = checker.check(function, &arguments()?)?;
                assert!(worst.passes(1e-8), "function {number}, {checker:?}: {worst}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_small_fault_beside_large_numbers_fails() -> Result<()> {
    let functions: [Function; 4] = [
        |x| &x[0] + ((&x[1] * x[1].detach())? * 1e-8)?,
        |x| Tensor::cat(&[&x[0], &((&x[0] * x[0].detach())? * 1e-12)?], 0),
        |x| ((&x[0] * x[0].detach())? * 1e-8)? + 1.0,
        // The gradient passes where the output is constant.
        |x| (((&x[0] - 2.5)?.relu()?.detach() + (&x[0] - x[0].detach())?)?) * 1e-9,
    ];
    for (number, function) in functions.iter().enumerate() {
        let worst = gradcheck(function, &arguments()?)?;
        assert!(!worst.passes(1e-2), "function {number}: {worst}");
    }
    Ok(())
}

#[test]
fn a_smaller_step_suits_tiny_arguments() -> Result<()> {
    let x = [Tensor::new(&[1e-7, 3e-7], &Device::Cpu)?];
    assert!(!gradcheck(|x| x[0].log(), &x)?.passes(1e-6));
    assert!(GradChecker::default().step(1e-12).check(|x| x[0].log(), &x)?.passes(1e-6));
    Ok(())
}

#[test]
fn integer_arguments_pass_through_and_keep_their_numbers() -> Result<()> {
    let [x, _] = arguments()?;
    let arguments = [Tensor::new(&[1u32, 1, 0], &Device::Cpu)?, x];
    let checker = GradChecker::default().integers(true);
    let pick = |x: &[Tensor]| x[1].sqr()?.index_select(&x[0], 0);
    assert!(checker.check(pick, &arguments)?.passes(1e-8));
    let worst = checker.check(|x| Ok(pick(x)?.detach()), &arguments)?;
    assert_eq!((worst.argument, worst.passes(0.5)), (1, false));
    Ok(())
}

#[test]
fn directions_find_one_wrong_element_of_a_large_function_in_few_calls() -> Result<()> {
    let x = [Tensor::arange(0.0, 40_000.0, &Device::Cpu)?.sin()?.reshape((200, 200))?];
    let fault = Tensor::arange(0.0, 40_000.0, &Device::Cpu)?.eq(777.0)?.to_dtype(DType::F64)?;
    let calls = Cell::new(0);
    let check = |size: f64, seed| {
        let function = |x: &[Tensor]| {
            calls.set(calls.get() + 1);
            let nothing = ((&x[0] - x[0].detach())? * (fault.reshape((200, 200))? * size)?)?;
            (&x[0] + nothing)?.sqr()?.sum(1)?.sin()
        };
        GradChecker::default().directions(2).seed(seed).check(function, &x)
    };
    let right = check(0.0, 1)?;
    assert!(right.passes(1e-6) && calls.get() < 100, "{right} in {} calls", calls.get());
    let wrong = check(0.5, 1)?;
    assert!(!wrong.passes(1e-6) && wrong.to_string().contains("along direction"), "{wrong}");
    assert_eq!(wrong, check(0.5, 1)?);
    assert_ne!(wrong, check(0.5, 2)?);
    Ok(())
}

#[test]
fn the_op_passes_in_f32_and_agrees_between_devices() -> Result<()> {
    let op = |x: &[Tensor]| logsumexp(&x[0], &x[1], &x[2], &Options::default());
    for device in devices() {
        let [x, _, weight, bias] = Recipe::dense(2, 5, 2).case().tensors(&device)?;
        let (arguments, checker) = ([x, weight, bias], GradChecker::default().dtype(DType::F32));
        for checker in [checker, checker.directions(2)] {
            let worst = checker.check(op, &arguments)?;
            assert!(worst.passes(checker.tolerance()), "{worst}");
        }
        let worst = checker.compare_devices(op, &arguments, [&Device::Cpu, &device])?;
        assert!(worst.passes(1e-5), "{worst}");
    }
    Ok(())
}

#[test]
fn a_difference_between_devices_is_found_and_named() -> Result<()> {
    let compare = |second: Function| {
        let is_second = Cell::new(false);
        let function =
            |x: &[Tensor]| if is_second.replace(true) { second(x) } else { &x[0] * &x[1] };
        GradChecker::default().compare_devices(function, &arguments()?, [&Device::Cpu; 2])
    };
    assert_eq!(compare(|x| &x[1] * &x[0])?.error, 0.0);
    let worst = compare(|x| {
        (&x[0] * &x[1])?.minimum(31.0)?.detach() + (&x[0] * &x[1])? - (&x[0] * &x[1])?.detach()
    })?;
    assert!(worst.to_string().starts_with("the result at [1, 1] is 32.0 on the first"), "{worst}");
    let worst = compare(|x| &x[0] * x[1].detach())?;
    assert_eq!((worst.argument, worst.values[1], worst.passes(0.5)), (Some(1), 0.0, false));
    assert!(!compare(|x| &x[0] * f64::NAN)?.passes(f64::INFINITY));
    assert_refused(compare(|x| x[0].sum(0)), "returned f32 [2] on the second device");
    Ok(())
}
