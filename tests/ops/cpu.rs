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
        Recipe { point: true, ..convolution([2, 5, 9], [23, 25], [3, 3], [1, 2, 2]) },
        // One channel is more than a chunk.
        convolution([1, 2, 2], [14, 31], [9, 9], [1, 0, 1]),
        // Rows longer than a tile.
        Recipe { groups: 2, ..convolution([2, 1, 9], [31, 37], [3, 3], [1, 1, 1]) },
        Recipe { groups: 2, ..convolution([3, 1, 9], [9, 71], [3, 3], [2, 1, 1]) },
        Recipe { dtype: DType::F64, ..convolution([2, 2, 9], [7, 64], [2, 4], [2, 1, 1]) },
        Recipe { dtype: DType::BF16, ..convolution([2, 2, 9], [7, 40], [1, 1], [2, 0, 1]) },
        // Many images to a block, and enough rows for compensated sums.
        convolution([70, 1, 3], [2, 3], [3, 3], [1, 1, 1]),
        convolution([2, 1, 131], [3, 4], [2, 2], [1, 0, 1]),
        // The gaps between rows are wider than the rows.
        convolution([1, 1, 9], [20, 3], [3, 5], [1, 4, 2]),
    ];
    assert_all_match(&recipes.each_ref().map(Recipe::case));
}

#[test]
fn planar_convolutions_that_span_planes_strips_and_slabs() {
    let depthwise = |batch, image, kernel, steps| Recipe {
        groups: 2,
        ..convolution([batch, 1, 1], image, kernel, steps)
    };
    let recipes = [
        // Several spans, which end in mid-row.
        depthwise(2, [47, 51], [3, 3], [1, 1, 1]),
        Recipe { temperature: -0.3, ..depthwise(1, [70, 75], [5, 3], [2, 2, 1]) },
        // Kernel rows that share a plane one, two and three apart, and none that do.
        depthwise(1, [30, 29], [4, 2], [2, 3, 2]),
        depthwise(1, [41, 40], [5, 2], [4, 0, 2]),
        Recipe { point: true, ..depthwise(1, [40, 33], [7, 2], [3, 4, 2]) },
        depthwise(1, [40, 41], [2, 3], [5, 1, 1]),
        // The longest row; a halo longer than a span; one row.
        Recipe { masked: 0.3, ..depthwise(1, [15, 16], [8, 8], [1, 3, 1]) },
        depthwise(1, [6, 700], [3, 1], [1, 0, 1]),
        Recipe { dtype: DType::F16, ..depthwise(1, [1, 1100], [1, 5], [1, 0, 1]) },
        // Several slabs of several samples, and several channels in and out of a group.
        Recipe { groups: 2, ..convolution([50, 2, 3], [7, 7], [3, 3], [1, 1, 1]) },
        convolution([16, 3, 9], [16, 17], [3, 3], [1, 1, 1]),
        // The gaps between rows are wider than the rows.
        Recipe { dtype: DType::F64, ..depthwise(1, [20, 3], [3, 5], [1, 4, 2]) },
        // Sums near both ends of the single pass's range, and past it.
        Recipe { scales: [7.0, 0.2, 7.5, 30.0], ..depthwise(2, [20, 20], [3, 3], [1, 1, 1]) },
        Recipe { temperature: 0.01, ..depthwise(2, [20, 20], [3, 3], [1, 1, 1]) },
    ];
    let cases = recipes.each_ref().map(Recipe::case);
    assert_all_match(&cases);
    for seed in 0..4 {
        assert_all_match(&cases.clone().map(|case| case.with_special_values(seed)));
    }
}

#[test]
fn planar_gradients_of_the_input_alone_and_of_the_weights_alone() {
    let plain = Recipe { groups: 2, ..convolution([3, 1, 2], [13, 19], [3, 3], [2, 1, 1]) }.case();
    for tracked in [[true, true, false, false], [false, false, true, true]] {
        let case = Case { tracked, ..plain.clone() };
        assert_all_match(&[case.clone().with_special_values(0), case]);
    }
}

/// Backward leaves out its guard against underflow where it can bound every share from below.
#[test]
fn tiny_shares_from_a_bias_a_product_or_a_distant_peak() {
    let mut cases = Vec::new();
    for temperature in [1.0, -0.25] {
        for gap in [55.0, 70.0, 130.0, 300.0].map(|gap| gap * temperature) {
            // The input, its weight and its bias, among terms of 0.
            let terms = [[0.0, 0.0, -gap], [-gap, 1.0, 0.0], [0.0, 0.0, gap], [2e38, 0.0, -gap]];
            for [x, weight, bias] in terms {
                let row = [x, x, weight, bias].map(|first| [vec![first], vec![0.0; 69]].concat());
                cases.push(Case { temperature, ..Case::row(DType::F32, row).repeated(32) });
            }
        }
    }
    assert_all_match(&cases);
}

/// A planar sum may be as large as 2^120, so dividing a tiny gradient by it first would give 0.
#[test]
fn planar_gradients_keep_their_accuracy_at_any_scale() {
    let row = [55.0, 55.0, 1.0, 0.0].map(|value| vec![value; 9]);
    let at_scale = |scale: f64| {
        let incoming = [vec![scale], vec![0.0]];
        Case { incoming, ..Case::row(DType::F32, row.clone()) }.at_each_pixel(8)
    };
    for backend in cpu_backends() {
        for scale in [2f64.powi(-100), 2f64.powi(100)] {
            let grad_bias = at_scale(scale).run(&backend).gradients[3].take().unwrap();
            assert_close(&backend.name, &grad_bias, &[scale / 9.0; 9], &[1e-6 * scale; 9]);
        }
    }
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
