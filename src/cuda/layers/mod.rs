//! Queues the kernels behind `nn`'s layers, `kernels/layer_*.cu`.
//!
//! Each function takes the arguments of its twin in `cpu::layers`, and writes the whole of each
//! result. Its caller has checked the tensors against the problem, which is what makes a launch safe.

pub(crate) mod convolution;
pub(crate) mod dropout;
pub(crate) mod loss;
pub(crate) mod margins;
pub(crate) mod normalisation;
pub(crate) mod pooling;

use candle_core::{Result, Storage, Tensor};

use super::driver::{Address, Borrows, Contents, Grid, Stream, arguments};
use crate::problem::layers::Axis;

/// The threads of every block, as in `kernels/common/layers.cuh`.
const BLOCK: usize = 256;
const WARP_LANES: usize = 32;

/// The kernel of `kernels/{unit}.cu` that `LAYER_KERNEL` defines for a tensor's dtype.
macro_rules! kernel {
    ($unit:ident::$name:ident, $like:expr) => {
        &crate::cuda::driver::Kernel::new(
            stringify!($unit),
            match $like.dtype() {
                candle_core::DType::F64 => concat!(stringify!($name), "_f64"),
                _ => concat!(stringify!($name), "_f32"),
            },
        )
    };
}
use kernel;

include!(concat!(env!("OUT_DIR"), "/layer_arguments.def.rs"));

impl From<Axis> for AxisArguments {
    fn from(axis: Axis) -> Self {
        Self {
            input: axis.input as u32,
            kernel: axis.kernel as u32,
            output: axis.output as u32,
            stride: axis.stride as u32,
            padding: axis.padding as u32,
            dilation: axis.dilation as u32,
        }
    }
}

/// Unwritten memory, with the dtype and the device of `like`.
pub(crate) fn allocate(what: &str, like: &Tensor, len: usize) -> Result<Storage> {
    Stream::of(like, None)?.allocate(what, like.dtype(), len, Contents::Unwritten)
}

fn threads(count: usize) -> Grid {
    Grid::covering(count, BLOCK)
}

fn blocks(count: usize) -> Grid {
    threads(count * BLOCK)
}

/// Null for `None`.
fn read_optional(borrows: &Borrows, tensor: Option<&Tensor>) -> Result<Address> {
    tensor.map_or(Ok(0), |tensor| borrows.read_tensor(tensor))
}
