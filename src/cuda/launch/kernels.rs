//! The op's kernels, and the arguments that each takes.

use candle_core::DType;

use super::arguments::{BackwardGrid, Layout, Pair, Problem, Side, Split, Window};
use crate::cuda::driver::{Address, Grid, Kernel};

/// Every kernel runs in one-dimensional blocks of this many threads.
pub(super) const THREADS: usize = 128;

pub(super) fn grid(blocks: usize) -> Grid {
    Grid { blocks, threads: THREADS, shared_bytes: 0 }
}

/// A kernel that computes in f32, and its twin in f64.
pub(super) struct Twins<A>([Kernel<A>; 2]);

impl<A> Twins<A> {
    pub fn of(&self, real: DType) -> Kernel<A> {
        self.0[usize::from(real == DType::F64)]
    }
}

macro_rules! kernels {
    ($unit:literal, $stem:literal: $($suffix:literal),+) => {
        [$(Kernel::new($unit, concat!($stem, "_", $suffix))),+]
    };
}

/// By the number of ends, and then by tile.
pub(super) const FORWARD_TILES: [[Kernel<(Problem, Split, Address)>; 2]; 2] = [
    kernels!("forward_tiles", "forward_tiles": "point", "point_flat"),
    kernels!("forward_tiles", "forward_tiles": "bound", "bound_flat"),
];
pub(super) const FORWARD_ROWS: Twins<(Problem, Split, Address)> =
    Twins(kernels!("forward_rows", "forward_rows": "f32", "f64"));
pub(super) const FORWARD_FINISH: Twins<(Problem, Split, Address, u32, Address, Address)> =
    Twins(kernels!("forward_rows", "forward_finish": "f32", "f64"));
pub(super) const BACKWARD_GAINS: Twins<(Problem, Address, Address, Address, Address)> =
    Twins(kernels!("backward_rows", "backward_gains": "f32", "f64"));
type BackwardTiles = Kernel<(Problem, BackwardGrid, Address, Pair, Pair)>;
/// By the number of ends, and then by the gradients that are needed.
pub(super) const BACKWARD_TILES: [[BackwardTiles; 3]; 2] = [
    kernels!("backward_tiles", "backward_tiles_point": "both", "inputs", "weights"),
    kernels!("backward_tiles", "backward_tiles_bound": "both", "inputs", "weights"),
];
pub(super) const BACKWARD_ROWS: Twins<(Problem, Address, Side, Side)> =
    Twins(kernels!("backward_rows", "backward_rows": "f32", "f64"));
pub(super) const BACKWARD_FINISH: Twins<(Problem, Address, Side, Side, u32, Pair, Pair)> =
    Twins(kernels!("backward_rows", "backward_finish": "f32", "f64"));
pub(super) const COPY: Kernel<(Layout, u32, u32, Address, Address)> =
    Kernel::new("copy", "copy_strided");
pub(super) const GATHER_PATCHES: Twins<(Window, Address, Address)> =
    Twins(kernels!("patches", "gather_patches": "f32", "f64"));
pub(super) const SUM_PATCHES: Twins<(Window, Address, Address)> =
    Twins(kernels!("patches", "sum_patches": "f32", "f64"));
