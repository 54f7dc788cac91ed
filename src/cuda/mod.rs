//! The CUDA kernels, as each toolchain compiled them.
//!
//! The ops run on `Device::Cuda` with no further setup. This module is for choosing among compilers.

#[cfg(feature = "cuda")]
pub(crate) mod adam;
#[cfg(feature = "cuda")]
pub(crate) mod driver;
#[cfg(feature = "cuda")]
pub(crate) mod graph;
#[cfg(feature = "cuda")]
mod launch;
#[cfg(feature = "cuda")]
pub(crate) mod layers;
mod variants;

#[cfg(feature = "cuda")]
pub use driver::{Code, LoadError, default_variant};
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use launch::{TileKernel, tile_kernels};
#[cfg(feature = "cuda")]
pub(crate) use launch::{backward, forward};
pub use variants::{Variant, variants};
