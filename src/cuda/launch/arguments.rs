//! The structs that the kernels take by value, field for field as `kernels/` declares them.
//!
//! Every count is a `u32`, which holds any that [`Problem`](crate::problem::Problem) accepts.

use candle_core::DType;

use crate::cuda::driver::{Address, arguments};

arguments! {
    /// Strides are for samples, channels and positions.
    pub(super) Input { data: Address, strides: [u32; 3], unused: u32 }

    /// Strides are for outputs and inputs.
    pub(super) Matrix { data: Address, strides: [u32; 2] }

    /// The temperatures hold the bits of the type that the kernel computes in.
    pub(super) Problem {
        lower: Input,
        upper: Input,
        weight: Matrix,
        bias: Matrix,
        rows: u32,
        positions: u32,
        groups: u32,
        inputs: u32,
        outputs: u32,
        ends: u32,
        dtype: u32,
        stable: u32,
        outward: u32,
        unused: u32,
        temperature: u64,
        inverse_temperature: u64,
    }

    /// `entries` sums, each cut into `parts` runs of `length` addends. `team` lanes share a run.
    pub(super) Split { entries: u32, parts: u32, length: u32, team: u32 }

    /// For both ends of `x`, or for the weight and the bias.
    pub(super) Pair { of: [Address; 2] }

    /// The gradients of the inputs or those of the weights, and the blocks that work on them.
    pub(super) Side { split: Split, parts: Pair, blocks: u32, unused: u32 }

    pub(super) BackwardGrid {
        outputs: u32,
        output_parts: u32,
        row_tiles: u32,
        row_blocks: u32,
        blocks_per_part: u32,
    }

    /// Innermost axis first.
    pub(super) Layout { strides: [u64; MAX_RANK], sizes: [u32; MAX_RANK] }

    pub(super) Window {
        strides: [u64; 4],
        image: [u32; 2],
        kernel: [u32; 2],
        output: [u32; 2],
        channels: u32,
        stride: u32,
        padding: u32,
        dilation: u32,
        count: u32,
        dtype: u32,
    }
}

/// With under 2³¹ elements, no tensor has more axes longer than 1.
pub(super) const MAX_RANK: usize = 30;

/// The kernels' `enum class DType`.
pub(super) fn dtype_code(dtype: DType) -> u32 {
    match dtype {
        DType::F64 => 1,
        DType::F16 => 2,
        DType::BF16 => 3,
        _ => 0,
    }
}

/// The type that the kernels compute in for tensors of `dtype`.
pub(super) fn computed_in(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}
