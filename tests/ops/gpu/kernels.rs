//! Every kernel of every variant runs, from its cubin and from its PTX, and is right.

use std::collections::BTreeSet;

use candle_core::DType;
use candle_logsumexp_bound::cuda::variants;

use super::*;

/// Each is off the tiles' edges.
fn recipes_for_every_kernel() -> Vec<Recipe> {
    let square = Recipe { groups: 2, spatial: vec![3], ..Recipe::dense(11, 67, 9) };
    let flat = Recipe::dense(15, 41, 130);
    let subsets = [[true; 4], [true, true, false, false], [false, false, true, true]];
    let tiled = [false, true].into_iter().flat_map(|point| {
        let shapes = [(&square, DType::F32), (&flat, DType::F16), (&square, DType::BF16)];
        shapes.into_iter().zip(subsets).map(move |((shape, dtype), tracked)| Recipe {
            point,
            dtype,
            tracked,
            ..shape.clone()
        })
    });
    let rows = DTYPES.map(|dtype| Recipe {
        dtype,
        spatial: vec![2, 3],
        layouts: [Layout::Narrowed; 4],
        ..Recipe::dense(1, 5, 2)
    });
    tiled.chain(rows).collect()
}

fn run_every_kernel(backend: &Backend) {
    for recipe in recipes_for_every_kernel() {
        assert_matches_reference(&recipe.case(), backend);
    }
    for dtype in [DType::F32, DType::F64] {
        crate::nn::conv::assert_matches_unfolding(&crate::nn::conv::GEOMETRIES[1], dtype, backend);
    }
}

#[test]
fn each_variant_is_right_from_its_cubin_and_from_its_ptx() {
    let traced = Traced::new();
    let device = traced.as_ref().map_or_else(|| Device::new_cuda(0).unwrap(), |t| t.device.clone());
    for variant in variants().iter().flat_map(|variant| [*variant, variant.via_ptx()]) {
        let Some(backend) = cuda_backend(&device, variant) else { continue };
        run_every_kernel(&backend);
        let Some(traced) = &traced else { continue };
        let calls = traced.gpu.take_calls();
        let launched: BTreeSet<&str> = our_launches(&calls).map(|launch| &*launch.kernel).collect();
        let units = variant.units().filter(|unit| *unit != "baseline");
        let entries = units.flat_map(|unit| variant.ptx(unit).unwrap().split(".entry ").skip(1));
        assert_eq!(
            launched,
            entries.map(|entry| entry.split('(').next().unwrap()).collect(),
            "{variant}"
        );
    }
}

#[test]
fn the_baseline_is_right_too() -> Result<()> {
    let mut case = Recipe::dense(9, 40, 30).case();
    case.incoming.iter_mut().for_each(|incoming| incoming.fill(1.0));
    let Outcome { bounds, gradients } = case.reference();
    let expected = bounds.into_iter().chain(gradients.into_iter().flatten()).collect::<Vec<_>>();
    let device = Device::new_cuda(0)?;
    for &variant in variants() {
        let Some(backend) = cuda_backend(&device, variant) else { continue };
        let baseline = baseline::Baseline::new(variant, &case.tensors(&device)?)?;
        baseline.forward()?;
        baseline.backward()?;
        for (actual, expected) in baseline.results()?.iter().zip(&expected) {
            assert_close(&backend.name, &values(actual), expected, &vec![1e-5; expected.len()]);
        }
    }
    Ok(())
}

#[test]
fn deterministic_gradients_repeat_bit_for_bit_with_no_float_atomics() {
    let traced = Traced::new();
    let device = traced.as_ref().map_or_else(|| Device::new_cuda(0).unwrap(), |t| t.device.clone());
    let arguments = variables(&Recipe::dense(300, 20, 9).case(), &device);
    let run = |deterministic| -> Vec<Vec<f64>> {
        let options = Options::default().deterministic(deterministic);
        step(&arguments, false, &options).unwrap().iter().map(values).collect()
    };
    let first = run(true);
    assert!((0..3).all(|_| run(true) == first));

    let Some(traced) = traced else { return };
    let atomics = |deterministic| -> u64 {
        our_launches(&traced.calls(|| Ok(run(deterministic)))).map(|l| l.counts.float_atomics).sum()
    };
    assert_eq!(atomics(true), 0);
    assert!(
        atomics(false) > 0 && run(false) != run(false),
        "this shape should show the difference"
    );
}

/// One block of each launch runs, since the emulator would take hours over them all.
#[test]
fn a_grid_may_pass_65535_blocks() {
    let Some(traced) = Traced::new() else { return };
    traced.gpu.run_only_block(Some(69_999));
    let ones = |shape: &[usize]| Var::ones(shape, DType::F32, &traced.device).unwrap().into_inner();
    let (x, weight) = (ones(&[16, 70_000 * 16]), ones(&[70_000 * 16, 16]));
    let arguments = [x.detach(), x.detach(), weight.detach(), weight];
    let calls = traced.calls(|| step(&arguments, true, &Options::default().groups(70_000)));
    let tiled = our_launches(&calls).filter(|launch| launch.kernel.contains("tiles"));
    assert_eq!(tiled.map(|launch| launch.grid).collect::<Vec<_>>(), [[70_000, 1, 1]; 2]);
}
