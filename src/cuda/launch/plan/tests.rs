use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::Options;

const RTX_3090: usize = 82;
const BOTH: Needs = Needs { input: true, weights: true };

fn problem([batch, inputs, outputs, positions]: [usize; 4], deterministic: bool) -> Problem {
    let options = Options::default().deterministic(deterministic);
    Problem {
        batch,
        groups: 1,
        inputs,
        outputs,
        positions,
        ends: 2,
        dtype: DType::F32,
        options,
        window: None,
    }
}

/// Prints the table of `docs/gpu-kernels.md` under `--nocapture`.
#[test]
fn the_last_wave_and_the_padding_waste_under_a_tenth() {
    for (name, shape) in [
        ("wide", [512, 5120, 5120, 1]),
        ("conv", [512, 1152, 128, 256]),
        ("head", [512, 32768, 512, 1]),
        ("small", [128, 1024, 512, 1]),
    ] {
        let terms: usize = shape.iter().product();
        let waste = |waves: fn(&Problem, usize) -> Waves, blocks, steps: u32| {
            let capacity = waves(&problem(shape, false), RTX_3090).capacity(blocks, steps as usize);
            let waste = 100.0 * (1.0 - terms as f64 / capacity as f64);
            assert!((0.0..10.0).contains(&waste), "{name} wastes {waste}%");
            format!("{blocks} blocks, {waste:.2}%")
        };
        let plan = forward(&problem(shape, false), RTX_3090);
        let [atomic, ordered] = [false, true].map(|deterministic| {
            let (grid, blocks) =
                backward(&problem(shape, deterministic), BOTH, RTX_3090).tiles.unwrap();
            waste(Waves::backward, blocks, grid.row_tiles * grid.outputs)
        });
        println!(
            "| `{name}` | {} | {atomic} | {ordered} |",
            waste(Waves::forward, plan.blocks, plan.split.length)
        );
    }
}

#[test]
fn one_sample_or_one_long_row_still_reaches_every_multiprocessor() {
    for shape in [[1, 1024, 1024, 1], [1, 1_000_000, 1, 1], [4, 32768, 10, 1]] {
        let problem = problem(shape, false);
        assert!(forward(&problem, RTX_3090).blocks >= 2 * RTX_3090, "{shape:?}");
        let plan = backward(&problem, BOTH, RTX_3090);
        let blocks = plan.tiles.map_or(plan.sides[0].blocks, |(_, blocks)| blocks);
        assert!(blocks >= 2 * RTX_3090, "{shape:?}");
    }
}

fn extent() -> impl Strategy<Value = usize> {
    (0..24u32, 0.5..1.0).prop_map(|(bits, part): (u32, f64)| (f64::from(2 << bits) * part) as usize)
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::with_cases(1000)
    })]

    #[test]
    fn runs_cover_each_sum_and_keep_its_rounding_bounded(
        (rows, inputs, outputs) in (extent(), extent(), extent()).prop_filter(
            "too large",
            |(b, i, o)| (b * i).max(b * o).max(i * o) < 1 << 31,
        ),
        deterministic: bool,
        multiprocessors in 1..200usize,
    ) {
        let problem = problem([rows, inputs, outputs, 1], deterministic);
        let covers = |parts: u32, length: u32, extent| parts as usize * length as usize >= extent;
        let ForwardPlan { tile, split, .. } = forward(&problem, multiprocessors);
        prop_assert!(covers(split.parts, split.length, inputs));
        prop_assert!(tile.is_none_or(|tile| split.length as usize <= 128 * tile.chunk));

        let BackwardPlan { tiles, sides } = backward(&problem, BOTH, multiprocessors);
        if let Some((grid, _)) = tiles {
            prop_assert!(covers(grid.output_parts, grid.outputs, outputs));
            prop_assert!(covers(grid.row_blocks, 64 * grid.row_tiles, rows));
            prop_assert!(covers(sides[1].split.parts, grid.blocks_per_part, grid.row_blocks as usize));
            let additions = grid.outputs.max(grid.row_tiles * grid.blocks_per_part);
            prop_assert!(additions <= 128 * (1 + inputs.ilog2()));
            prop_assert!(!deterministic || grid.blocks_per_part == 1);
        } else {
            for (side, extent) in sides.iter().zip([outputs, rows]) {
                prop_assert!(covers(side.split.parts, side.split.length, extent));
            }
        }
    }
}
