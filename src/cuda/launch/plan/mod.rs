//! Chooses kernels and grids by shape. `docs/gpu-kernels.md` gives the reasoning.

mod teams;
#[cfg(test)]
mod tests;
mod waves;

use candle_core::DType;

use super::arguments::{BackwardGrid, Split};
use crate::problem::{Needs, Problem};
pub(super) use teams::{Teams, merger};
use waves::{Cost, Cut, Waves};

/// A row kernel spends about this many times a tile kernel's instructions on a term, so tiles win
/// until they are that much padding.
const MOST_PADDING: usize = 8;
/// A shorter row's tolerance is too tight for the tiles' polynomial.
const SHORTEST_TILED_ROW: usize = 8;
/// The plain additions that a tile kernel may make to one sum, for each unit of `1 + log2 I`. It
/// keeps their rounding within the accuracy table and `docs/rounding.md`.
const BACKWARD_ADDITIONS: usize = 128;
/// The same limit in forward, which adds a chunk at a time, whatever `I` is.
const FORWARD_CHUNKS: usize = 128;
/// A shorter run would be mostly the block's beginning and end.
const SHORTEST_RUN: usize = 32;
/// A tile of `kernels/backward_tiles.cu`: rows by inputs.
const BACKWARD_TILE: [usize; 2] = [64, 32];

/// A kernel of `kernels/forward_tiles.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tile {
    pub suffix: &'static str,
    /// Rows by outputs.
    sides: [usize; 2],
    chunk: usize,
}

const FORWARD_TILES: [Tile; 2] = [
    Tile { suffix: "", sides: [64, 32], chunk: 32 },
    Tile { suffix: "_flat", sides: [16, 128], chunk: 16 },
];

#[derive(Debug)]
pub(super) struct ForwardPlan {
    /// `None` for the row kernel.
    pub tile: Option<Tile>,
    pub split: Split,
    pub blocks: usize,
}

#[derive(Debug)]
pub(super) struct BackwardPlan {
    /// The tile kernel's grid and blocks; `None` for the row kernel.
    pub tiles: Option<(BackwardGrid, usize)>,
    /// The parts of the inputs' gradients and of the weights', and the row kernel's blocks.
    pub sides: [Teams; 2],
}

/// The tiles along each side of one group's `extents`, unless the row kernels would do better.
fn cover(problem: &Problem, extents: [usize; 2], sides: [usize; 2]) -> Option<[usize; 2]> {
    let tiles = [0, 1].map(|axis| extents[axis].div_ceil(sides[axis]));
    let padded = tiles[0] * sides[0] * tiles[1] * sides[1];
    let suits = problem.dtype != DType::F64
        && problem.inputs >= SHORTEST_TILED_ROW
        && padded <= MOST_PADDING * extents[0] * extents[1];
    suits.then_some(tiles)
}

/// The output must not be empty.
pub(super) fn forward(problem: &Problem, multiprocessors: usize) -> ForwardPlan {
    let entries = problem.output_len();
    let covers = FORWARD_TILES.into_iter().filter_map(|tile| {
        let [down, across] = cover(problem, [problem.rows(), problem.outputs], tile.sides)?;
        Some((tile, problem.groups * down * across))
    });
    let waves = Waves::forward(problem, multiprocessors);
    let candidates =
        covers.min_by_key(|(_, tiles)| *tiles).into_iter().flat_map(|(tile, tiles)| {
            let lengths = SHORTEST_RUN..=FORWARD_CHUNKS * tile.chunk;
            waves.cuts(problem.inputs, lengths, tiles).map(move |Cut { parts, length }| {
                let split = Split {
                    entries: entries as u32,
                    parts: parts as u32,
                    length: length as u32,
                    team: 1,
                };
                let plan = ForwardPlan { tile: Some(tile), split, blocks: tiles * parts };
                (waves.cost(plan.blocks, 1, length, 2 * parts * entries), plan)
            })
        });
    cheapest(candidates).unwrap_or_else(|| {
        let Teams { split, blocks } =
            Teams::new(entries, problem.inputs, problem.positions == 1, multiprocessors);
        ForwardPlan { tile: None, split, blocks }
    })
}

/// No tensor may be empty.
pub(super) fn backward(problem: &Problem, needs: Needs, multiprocessors: usize) -> BackwardPlan {
    let tiles = cover(problem, [problem.rows(), problem.inputs], BACKWARD_TILE);
    let tiled = tiles.and_then(|tiles| tiled_backward(problem, needs, tiles, multiprocessors));
    tiled.unwrap_or_else(|| BackwardPlan {
        tiles: None,
        sides: [
            Teams::new(problem.input_len(), problem.outputs, false, multiprocessors),
            Teams::new(
                problem.weight_len(),
                problem.rows(),
                problem.positions > 1,
                multiprocessors,
            ),
        ],
    })
}

/// Cutting the outputs multiplies the parts of the inputs' gradients. Cutting the rows does so for
/// the weights', unless blocks may share a part through atomics.
fn tiled_backward(
    problem: &Problem,
    needs: Needs,
    [row_tiles, columns]: [usize; 2],
    multiprocessors: usize,
) -> Option<BackwardPlan> {
    let waves = Waves::backward(problem, multiprocessors);
    let additions = BACKWARD_ADDITIONS * (1 + problem.inputs.ilog2() as usize);
    let strips = problem.groups * columns;
    let lens = [problem.input_len(), problem.weight_len()];

    let candidate = move |rows: Cut, outputs: Cut| {
        let sharing = if problem.options.deterministic { 1 } else { additions / rows.length };
        let parts = [outputs.parts, rows.parts.div_ceil(sharing)];
        let grid = BackwardGrid {
            outputs: outputs.length as u32,
            output_parts: outputs.parts as u32,
            row_tiles: rows.length as u32,
            row_blocks: rows.parts as u32,
            blocks_per_part: sharing as u32,
        };
        let blocks = strips * rows.parts * outputs.parts;
        let partial_sums = usize::from(needs.input) * parts[0] * lens[0]
            + usize::from(needs.weights) * parts[1] * lens[1];
        let sides = [0, 1].map(|side| Teams::merging(lens[side], parts[side]));
        let plan = BackwardPlan { tiles: Some((grid, blocks)), sides };
        (waves.cost(blocks, rows.length, outputs.length, partial_sums), plan)
    };
    let row_cuts =
        waves.cuts(row_tiles, 1..=additions, strips * problem.outputs.div_ceil(additions));
    cheapest(row_cuts.flat_map(|rows| {
        let cuts = waves.cuts(problem.outputs, SHORTEST_RUN..=additions, strips * rows.parts);
        cuts.map(move |outputs| candidate(rows, outputs))
    }))
}

fn cheapest<P>(candidates: impl Iterator<Item = (Cost, P)>) -> Option<P> {
    candidates.min_by_key(|(cost, _)| *cost).map(|(_, plan)| plan)
}
