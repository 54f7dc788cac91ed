//! Sizes and values at which sums drift, grids overflow or the kernels change course.

use candle_core::DType;

use crate::support::*;

/// Equal terms are the worst case for a running sum: every addition rounds the same way.
fn uniform(recipe: Recipe) -> Case {
    let mut case = recipe.case();
    let [grad_lower, grad_upper] = &mut case.incoming;
    let fields = [
        &mut case.lower,
        &mut case.upper,
        &mut case.weight,
        &mut case.bias,
        grad_lower,
        grad_upper,
    ];
    for (field, value) in fields.into_iter().zip([0.1f32, 0.3, 0.7, 0.01, 0.3, 0.1]) {
        field.fill(value.into());
    }
    case
}

/// Every instruction set, and the newest CUDA variant: these cases take long on an emulator.
fn large_case_backends() -> Vec<Backend> {
    cpu_backends().into_iter().chain(cuda_backends().pop()).collect()
}

#[test]
fn a_million_equal_terms() {
    for backend in large_case_backends() {
        assert_matches_reference(&uniform(Recipe::dense(1, 1_000_000, 1)), &backend);
    }
    for backend in cpu_backends() {
        let across_positions = Recipe { spatial: vec![2], ..Recipe::dense(1, 1_000_000, 1) };
        assert_matches_reference(&uniform(across_positions), &backend);
    }
}

#[test]
fn a_hundred_thousand_samples() {
    for backend in large_case_backends() {
        assert_matches_reference(&uniform(Recipe::dense(100_000, 4, 1)), &backend);
    }
}

#[test]
fn a_hundred_thousand_outputs() {
    for backend in large_case_backends() {
        assert_matches_reference(&uniform(Recipe::dense(1, 4, 100_000)), &backend);
    }
}

/// Long sums in the GPU's tiles, along each of the three axes.
#[test]
fn long_tiled_sums_of_equal_terms() {
    for backend in large_case_backends() {
        let backend = if backend.device.is_cuda() { backend.forcing("tiles") } else { backend };
        for [batch, inputs, outputs] in [[16, 20_000, 16], [40_000, 8, 4], [32, 8, 20_000]] {
            assert_matches_reference(&uniform(Recipe::dense(batch, inputs, outputs)), &backend);
        }
    }
}

/// The same for the kernels that take thin shapes. A ramp raises an online sum's shift at every step.
#[cfg(feature = "cuda")]
#[test]
fn long_thin_sums() {
    let newest = cuda_backends().pop().unwrap();
    for backend in ["stream", "planar"].map(|family| newest.forcing(family)) {
        for [batch, inputs, outputs] in [[2, 5_000, 2], [20_000, 2, 2], [2, 2, 5_000]] {
            assert_matches_reference(&uniform(Recipe::dense(batch, inputs, outputs)), &backend);
        }
        let mut ramp = Recipe::dense(1, 5_000, 1).case();
        ramp.bias = (0..5_000).map(|input| f64::from(input) / 32.0).collect();
        assert_matches_reference(&ramp, &backend);
    }
}

#[test]
fn seventy_thousand_groups() {
    for backend in large_case_backends() {
        assert_matches_reference(
            &Recipe { groups: 70_000, ..Recipe::dense(1, 2, 1) }.case(),
            &backend,
        );
    }
}

#[test]
fn several_blocks_chunks_and_tasks_at_once() {
    let recipes = [
        Recipe { groups: 2, ..Recipe::dense(300, 130, 9) },
        Recipe { spatial: vec![530], point: true, ..Recipe::dense(2, 70, 5) },
        Recipe { dtype: DType::F64, temperature: 0.01, ..Recipe::dense(130, 260, 3) },
        Recipe { masked: 0.5, ..Recipe::dense(3, 1100, 20) },
        Recipe::dense(9, 5, 600),
    ];
    for backend in large_case_backends() {
        for recipe in &recipes {
            assert_matches_reference(&recipe.case(), &backend);
        }
    }
}

/// A shift chosen in one part of a row must suit the rest, wherever the largest term is.
#[test]
fn rows_that_climb_or_fall_steeply() {
    for backend in backends() {
        for (side, slope) in [(1, 0.9), (1, -40.0), (17, 0.3), (17, -0.9), (17, 3.0), (17, 1500.0)]
        {
            let mut case = Recipe::dense(side, 400, side).case();
            let row = (0..400).map(|i| slope * f64::from(i - 200));
            case.bias = round_to(case.dtype, row.collect()).repeat(side);
            assert_matches_reference(&case, &backend);
        }
    }
}

/// Every term sits at the far end of the range that the weights and inputs allow.
#[test]
fn terms_at_either_end_of_their_possible_range() {
    for backend in backends() {
        for size in [59.0, 99.9, 100.5, 127.0, 150.0, 5.2e5, 5.3e5] {
            for weight in [size, -size] {
                let mut case = Recipe::dense(17, 130, 16).case();
                case.lower.fill(1.0);
                case.upper.fill(1.0);
                case.weight = round_to(case.dtype, vec![weight; 130 * 16]);
                assert_matches_reference(&case, &backend);
            }
        }
    }
}

#[test]
fn short_rows_meet_their_tighter_tolerance() {
    for backend in backends() {
        for inputs in 1..=5 {
            let mut case = Recipe::dense(101, inputs, 1).case();
            let sweep = (0..101 * inputs).map(|x| (x / inputs) as f64 / 100.0 - 0.5);
            case.lower = round_to(case.dtype, sweep.collect());
            case.upper = case.lower.clone();
            case.weight.fill(1.0);
            case.bias.fill(0.0);
            assert_matches_reference(&case, &backend);
        }
    }
}

#[test]
fn extreme_temperatures() {
    for backend in backends() {
        for (temperature, size) in
            [(2e-38, 1.0), (1e-30, 1e-30), (-1e-12, 1.0), (1e30, 1e30), (1e36, 1e36)]
        {
            for shape in [Recipe::dense(3, 6, 2), Recipe::dense(17, 16, 16)] {
                let recipe = Recipe { temperature, scales: [1.0, 0.1, size, size], ..shape };
                assert_matches_reference(&recipe.case(), &backend);
            }
        }
    }
}

#[test]
fn huge_and_tiny_incoming_gradients() {
    for backend in backends() {
        for size in [1e-25, 4e18, 1e19, 1e35] {
            let mut case = Recipe::dense(17, 16, 5).case();
            case.incoming[1] =
                round_to(case.dtype, case.incoming[1].iter().map(|grad| grad * size).collect());
            case.incoming[0].fill(0.0);
            assert_matches_reference(&case, &backend);
        }
    }
}
