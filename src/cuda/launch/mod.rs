//! Queues the op's kernels on a tensor's stream. Nothing here copies to or from the host, or waits.

mod arguments;
mod backward;
mod forward;
mod kernels;
mod operands;
mod plan;
mod table;

pub(crate) use backward::backward;
pub(crate) use forward::forward;
pub use table::{TileKernel, tile_kernels};
