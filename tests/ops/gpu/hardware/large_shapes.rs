//! Thousands of seeded cases, with shapes that span many tiles and end off their edges.

use std::panic::{AssertUnwindSafe, catch_unwind};

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng as _, SeedableRng};
use rayon::prelude::*;

use super::periodic::Periodic;
use super::pool::Pool;
use crate::gpu::*;

/// The host's time goes on the elements of the large tensors and on the reference's terms.
const MOST_ELEMENTS: usize = 600_000;
const MOST_REFERENCE_TERMS: usize = 300_000;
const PERIODS: [usize; 6] = [23, 13, 11, 7, 5, 3];

/// Up to `most`, spread evenly over the orders of magnitude, and often beside a multiple of 16.
fn size(rng: &mut StdRng, most: usize) -> usize {
    let least = if rng.random_bool(0.7) { (most as f64).sqrt() } else { 1.0 };
    let size = rng.random_range(least.ln()..=(most as f64).ln()).exp().round() as usize;
    match rng.random_range(0..4) {
        0 if size > 8 => size.next_power_of_two() + rng.random_range(0..3) - 1,
        1 if size > 8 => size.next_multiple_of(16) + rng.random_range(0..3) - 1,
        _ => size,
    }
}

fn dense_shape(rng: &mut StdRng, recipe: &Recipe) -> Recipe {
    let spatial = match rng.random_range(0..5) {
        0 => vec![size(rng, 600)],
        1 => vec![size(rng, 20), size(rng, 20)],
        _ => Vec::new(),
    };
    let groups = if rng.random_bool(0.7) { 1 } else { size(rng, 40) };
    let (batch, inputs, outputs) = (size(rng, 3000), size(rng, 6000), size(rng, 3000));
    Recipe { batch, groups, inputs, outputs, spatial, ..recipe.clone() }
}

fn convolution_shape(rng: &mut StdRng, recipe: &Recipe) -> Recipe {
    let (groups, inputs, outputs) = match rng.random_range(0..5) {
        0 => (size(rng, 70), 1, rng.random_range(1..3)),
        1 => (size(rng, 6), size(rng, 20), size(rng, 70)),
        _ => (1, size(rng, 100), size(rng, 300)),
    };
    let least = recipe.window.expect("a convolution").least_image();
    let spatial = least.map(|least| size(rng, 40).max(least)).into();
    Recipe { batch: size(rng, 200), groups, inputs, outputs, spatial, ..recipe.clone() }
}

/// The recipe with the longest periods that the reference can afford, if the host can hold it.
fn shortened(large: &Recipe) -> Option<Recipe> {
    let Recipe { batch, groups, inputs, outputs, .. } = *large;
    let elements = [
        batch * inputs * large.spatial.iter().product::<usize>(),
        outputs * inputs * large.taps(),
        batch * outputs * large.positions(),
    ];
    let mut small = PERIODS.into_iter().map(|period| Recipe {
        batch: batch.min(period),
        outputs: outputs.min(period),
        ..large.clone()
    });
    let fits = elements.iter().all(|count| groups * count <= MOST_ELEMENTS);
    small.find(|small| fits && small.terms() <= MOST_REFERENCE_TERMS)
}

fn check(large: &Recipe, small: &Recipe, backend: &Backend) {
    let mut case = small.case();
    if small.seed.is_multiple_of(5) {
        case = case.with_special_values(small.seed);
    }
    // Repeats add up, and the sums must stay finite in f16.
    let repeats = large.batch.div_ceil(small.batch).max(large.outputs.div_ceil(small.outputs));
    for incoming in &mut case.incoming {
        *incoming = round_to(case.dtype, incoming.iter().map(|g| g / repeats as f64).collect());
    }
    let periodic = Periodic { small: case, batch: large.batch, outputs: large.outputs };
    let options = backend.options.deterministic(small.seed.is_multiple_of(3));
    let actual = periodic.large().run(&Backend { options, ..backend.clone() });
    periodic.expected().assert_met_by(&actual, small.dtype, backend);
}

/// The variants share the cases, and so do the host's threads.
fn check_all(
    cases: u64,
    numbers: impl Strategy<Value = Recipe>,
    shape: fn(&mut StdRng, &Recipe) -> Recipe,
) {
    // A third of the cases take the planner's choice, and the rest are forced each way.
    let with_forced = |of: Backend| {
        let forced = ["tiles", "stream", "planar", "direct"].map(|family| of.forcing(family));
        forced.into_iter().chain([of.clone(), of])
    };
    let backends: Vec<_> = cuda_backends().into_iter().flat_map(with_forced).collect();
    Pool::new(&backends[0].device).unwrap();
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(0), ..Config::default() });
    let mut rng = StdRng::seed_from_u64(0);
    let draw = |_| {
        let recipe = numbers.new_tree(&mut runner).unwrap().current();
        let mut shapes = std::iter::repeat_with(|| shape(&mut rng, &recipe));
        let (small, large) = shapes.find_map(|large| shortened(&large).zip(Some(large))).unwrap();
        (large, small, backends.choose(&mut rng).unwrap())
    };
    let cases: Vec<_> = (0..cases).map(draw).collect();
    let fails = |(large, small, backend): &&(Recipe, Recipe, &Backend)| {
        let failed = catch_unwind(AssertUnwindSafe(|| check(large, small, backend))).is_err();
        if failed {
            eprintln!("that was {large:?}");
        }
        failed
    };
    // In the global pool, these would hold up every test of the CPU's kernels.
    let threads = std::thread::available_parallelism().unwrap().get().div_ceil(2);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
    let failures = pool.install(|| cases.par_iter().filter(fails).take_any(12).count());
    assert_eq!(failures, 0, "stopped at this many failures");
    let terms = cases.iter().map(|(large, ..)| large.terms() as f64);
    let (total, most) = (terms.clone().sum::<f64>(), terms.fold(0.0, f64::max));
    println!("{} cases of {total:.1e} terms, the largest of {most:.1e}", cases.len());
}

#[gpu_test]
fn dense_layers_match_the_reference() {
    check_all(2000, recipes(), dense_shape);
}

#[gpu_test]
fn convolutions_match_the_reference() {
    check_all(1000, convolutions(), convolution_shape);
}

/// Keeps the way that those two are checked right where there is no GPU.
#[test]
fn a_periodic_case_has_the_results_of_its_small_one() {
    let window = Some(Window { kernel: [2, 3], stride: 2, padding: 1, dilation: 1 });
    for window in [None, window] {
        let large = Recipe { groups: 2, spatial: vec![4, 3], window, ..Recipe::dense(8, 2, 7) };
        check(&large, &Recipe { batch: 3, outputs: 5, ..large.clone() }, &cpu_backends()[0]);
    }
}
