//! Cuts the columns into blocks and tiles.
//!
//! A *column* is one sample at one position. The kernels' lanes run across columns, so a weight is
//! a scalar to them. A *tile* has two halves: the lower and upper ends of the same columns for
//! bounds, or twice as many columns for points. A *block* is a rectangle of samples by positions.
//!
//! The blocks depend on the shape alone, never on the threads, which is why results do not either.

use std::ops::Range;

use super::block::Block;
use super::vector::Vector;
use crate::problem::Problem;

/// What one channel of a block holds: long enough to pay for backward's sum across lanes, and short
/// enough for a few channels to stay in the first-level cache.
const BLOCK_BYTES: usize = 2048;

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    problem: Problem,
    /// The elements of half a tile.
    half: usize,
    block_samples: usize,
    block_positions: usize,
    /// The tiles of the largest block.
    pub tiles: usize,
}

impl Tiling {
    pub fn new<V: Vector>(problem: &Problem) -> Self {
        let columns = BLOCK_BYTES / size_of::<V::Real>() / problem.ends;
        let block_positions = problem.positions.clamp(1, columns);
        let block_samples = problem.batch.clamp(1, columns / block_positions);
        let tiles = (block_samples * block_positions * problem.ends).div_ceil(V::TILE);
        Self { problem: *problem, half: V::TILE / 2, block_samples, block_positions, tiles }
    }

    pub fn blocks(&self) -> usize {
        self.problem.batch.div_ceil(self.block_samples) * self.blocks_across_positions()
    }

    fn blocks_across_positions(&self) -> usize {
        self.problem.positions.div_ceil(self.block_positions)
    }

    /// The elements of one channel of the largest block.
    pub fn width(&self) -> usize {
        self.tiles * 2 * self.half
    }

    pub fn block(&self, number: usize) -> Block {
        let Problem { batch, positions, .. } = self.problem;
        let across = self.blocks_across_positions();
        let samples = nth_piece(number / across, self.block_samples, batch);
        let span = nth_piece(number % across, self.block_positions, positions);
        Block::new(&self.problem, samples, span, self.half)
    }
}

/// Piece `number` of `0..total`, cut into lengths of `len`.
pub(super) fn nth_piece(number: usize, len: usize, total: usize) -> Range<usize> {
    number * len..total.min((number + 1) * len)
}

/// `0..total`, cut into lengths of `len`.
pub(super) fn pieces(len: usize, total: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total.div_ceil(len)).map(move |number| nth_piece(number, len, total))
}
