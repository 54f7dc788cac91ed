//! Cuts long sums so that the tile kernels' blocks come in full waves.

use std::ops::RangeInclusive;

use crate::problem::Problem;

/// The terms that a block computes for each step along its run, in every tile kernel.
const TILE_TERMS: usize = 2048;
/// Loading and storing a tile takes about as many instructions as this many steps.
const TILE_OVERHEAD: usize = 8;
/// Writing and reading back a pair of partial sums takes an RTX 3090's memory as long as its
/// multiprocessors take for this many terms.
const TERMS_PER_PARTIAL_SUM: usize = 16;
/// The percentage of the waves' capacity that a grid should spend on real terms.
const LEAST_USE: u128 = 91;
/// How many numbers of waves are tried, from the fewest possible.
const TRIES: usize = 8;

/// `parts` runs of `length` cover an axis, and none is empty.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub parts: usize,
    pub length: usize,
}

/// Grids that reach [`LEAST_USE`] come first, then the quickest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    wasteful: bool,
    terms: u128,
}

#[derive(Clone, Copy)]
pub(super) struct Waves {
    /// The blocks that run at once.
    slots: usize,
    terms: usize,
}

impl Waves {
    /// Each multiprocessor holds the blocks that the kernel's `TILE_KERNEL` asks room for.
    pub fn forward(problem: &Problem, multiprocessors: usize) -> Self {
        Self { slots: 3 * multiprocessors, terms: problem.output_len() * problem.inputs }
    }

    pub fn backward(problem: &Problem, multiprocessors: usize) -> Self {
        let blocks = if problem.ends == 2 { 4 } else { 5 };
        Self { slots: blocks * multiprocessors, ..Self::forward(problem, multiprocessors) }
    }

    /// Cuts of `extent` worth trying when each part takes `blocks`: the coarsest, the finest, and
    /// those that just fit a few whole waves.
    pub fn cuts(
        self,
        extent: usize,
        lengths: RangeInclusive<usize>,
        blocks: usize,
    ) -> impl Iterator<Item = Cut> {
        let fewest = extent.div_ceil(*lengths.end());
        let most = (extent / lengths.start()).max(fewest);
        let first_wave = (fewest * blocks).div_ceil(self.slots);
        let fitting = (0..TRIES).map(move |extra| {
            ((first_wave + extra) * self.slots / blocks).max(fewest + extra).min(most)
        });
        [fewest, most].into_iter().chain(fitting).map(move |parts| {
            let length = extent.div_ceil(parts);
            Cut { parts: extent.div_ceil(length), length }
        })
    }

    /// The terms that the GPU could compute while `blocks` each take `steps` steps.
    pub fn capacity(self, blocks: usize, steps: usize) -> u128 {
        blocks.next_multiple_of(self.slots) as u128 * (steps * TILE_TERMS) as u128
    }

    /// Each block runs `length` steps on each of its `tiles`.
    pub fn cost(self, blocks: usize, tiles: usize, length: usize, partial_sums: usize) -> Cost {
        Cost {
            wasteful: 100 * (self.terms as u128)
                < LEAST_USE * self.capacity(blocks, tiles * length),
            terms: self.capacity(blocks, tiles * (length + TILE_OVERHEAD))
                + partial_sums as u128 * TERMS_PER_PARTIAL_SUM as u128,
        }
    }
}
