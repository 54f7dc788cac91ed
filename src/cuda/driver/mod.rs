//! The CUDA driver as the rest of the crate uses it: typed kernels, streams and device memory.
//!
//! Nothing here knows what a kernel computes, copies to or from the host, or waits.

mod cache;
mod code;
mod dtype;
mod gpu;
mod kernel;
mod memory;
mod modules;
mod stream;
#[cfg(test)]
mod tests;

pub use code::{Code, LoadError, default_variant};
pub(crate) use dtype::dtype_code;
pub(crate) use kernel::{Address, Grid, Kernel, arguments, field_type};
pub(crate) use memory::{Borrows, Contents};
pub(crate) use stream::Stream;
