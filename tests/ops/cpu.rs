//! Shapes and values at which the CPU kernels change method, or split a sum among tasks.

use candle_core::DType;

use crate::support::*;

/// `[B, CI/G, CO/G]`, the image, and the stride, padding and dilation.
pub fn convolution(
    dims: [usize; 3],
    image: [usize; 2],
    kernel: [usize; 2],
    steps: [usize; 3],
) -> Recipe {
    let ([batch, inputs, outputs], [stride, padding, dilation]) = (dims, steps);
    let window = Some(Window { kernel, stride, padding, dilation });
    Recipe { spatial: image.into(), window, ..Recipe::dense(batch, inputs, outputs) }
}

fn assert_all_match(cases: &[Case]) {
    for backend in cpu_backends() {
        cases.iter().for_each(|case| drop(assert_matches_reference(case, &backend)));
    }
}

#[test]
fn convolutions_that_span_blocks_chunks_and_tiles() {
    let recipes = [
        // Several blocks to an image, which end in mid-row, and several chunks of inputs.
        convolution([2, 9, 2], [19, 15], [3, 3], [1, 1, 1]),
        Recipe { point: true, ..convolution([2, 5, 1], [23, 25], [3, 3], [1, 2, 2]) },
        // One channel is more than a chunk.
        convolution([1, 2, 2], [14, 31], [9, 9], [1, 0, 1]),
        // Depthwise, with rows longer than a tile.
        Recipe { groups: 2, ..convolution([2, 1, 1], [31, 37], [3, 3], [1, 1, 1]) },
        Recipe { groups: 2, ..convolution([3, 1, 2], [9, 71], [3, 3], [2, 1, 1]) },
        Recipe { dtype: DType::F64, ..convolution([2, 2, 2], [7, 64], [2, 4], [2, 1, 1]) },
        Recipe { dtype: DType::BF16, ..convolution([2, 2, 2], [7, 40], [1, 1], [2, 0, 1]) },
        // Many images to a block, and enough rows for compensated sums.
        convolution([70, 1, 3], [2, 3], [3, 3], [1, 1, 1]),
        convolution([2, 1, 131], [3, 4], [2, 2], [1, 0, 1]),
        // The gaps between rows are wider than the rows.
        convolution([1, 1, 2], [20, 3], [3, 5], [1, 4, 2]),
    ];
    assert_all_match(&recipes.each_ref().map(Recipe::case));
}

#[test]
fn few_samples_over_several_slabs_and_chunks() {
    let recipes = [
        Recipe::dense(1, 1100, 70),
        Recipe { groups: 2, dtype: DType::F16, ..Recipe::dense(2, 130, 65) },
        Recipe { temperature: 0.1, masked: 0.3, ..Recipe::dense(15, 300, 5) },
        Recipe { point: true, ..Recipe::dense(29, 450, 3) },
    ];
    assert_all_match(&recipes.each_ref().map(Recipe::case));
}

/// The tiles, rows and chunks around each special value stay with the single pass.
#[test]
fn two_passes_beside_the_single_pass() {
    let mut cases = Vec::new();
    for (batch, temperature) in [(1, 1.0), (3, -0.5), (70, 1.0), (70, -0.5)] {
        let inputs = if batch < 10 { 1100 } else { 140 };
        let plain = Recipe { temperature, ..Recipe::dense(batch, inputs, 5) }.case();
        let (last, mask) = (plain.lower.len() - 1, -1e9 * temperature);
        let mut with = |change: &dyn Fn(&mut Case)| {
            cases.push(plain.clone());
            change(cases.last_mut().unwrap());
        };
        with(&|case| case.upper[last] = INF);
        with(&|case| case.lower[last] = f64::NAN);
        with(&|case| case.weight[2 * inputs - 1] = 2f64.powi(30));
        with(&|case| case.bias[inputs..2 * inputs].fill(mask));
        with(&|case| case.bias[inputs..2 * inputs - 3].fill(mask));
    }
    assert_all_match(&cases);
}

/// Shares are `2^((term − peak) / t)` exactly here, so the accuracy table's slack for a large
/// `S / |t|` is not needed.
#[test]
fn huge_terms_that_are_close_share_by_their_difference() {
    for backend in cpu_backends() {
        for side in [1, 40] {
            let biases = (0..300).map(|i| 2f64.powi(21) - f64::from(i % 3)).collect();
            let row =
                Case::row(DType::F32, [vec![0.0; 300], vec![0.0; 300], vec![1.0; 300], biases]);
            let outcome = row.repeated(side).run(&backend);
            let shares: Vec<f64> =
                (0..300 * side).map(|i| 0.5f64.powi(i as i32 % 3) / 175.0).collect();
            let grad_bias = outcome.gradients[3].as_ref().unwrap();
            assert_close(&backend.name, grad_bias, &shares, &vec![1e-8; shares.len()]);
        }
    }
}
