//! A log-sum-exp layer with exact interval bounds, as fused [candle](candle_core) ops.
//!
//! [`logsumexp`] computes `t · log2 Σ_i 2^((weight[o, i] · x[b, i] + bias[o, i]) / t)`, and
//! [`logsumexp_bound`] its range over an [`Interval`]. Both work with autograd, and neither ever
//! holds the `B × CO × CI` terms in memory. [`nn`] builds certified networks from them.
//!
//! ```
//! use candle_core::{Device, Tensor, Var};
//! use candle_logsumexp_bound::{Interval, Options, logsumexp_bound};
//!
//! let device = Device::Cpu;
//! let x = Interval::around(&Tensor::rand(0f32, 1., (32, 64), &device)?, 0.1)?;
//! let weight = Var::randn(0f32, 1., (10, 64), &device)?;
//! let bias = Var::from_tensor(&weight.zeros_like()?)?;
//!
//! let y = logsumexp_bound(&x, &weight, &bias, &Options::default())?;
//! let width = (y.upper() - y.lower())?.mean_all()?;
//! assert!(width.backward()?.get(&weight).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! | feature | adds | needs |
//! |---|---|---|
//! | none | vectorised, threaded CPU kernels | |
//! | `kernels` | the compiled CUDA kernels, listed in `cuda` | nvcc or NVRTC |
//! | `cuda` | `kernels`, and both ops on `Device::Cuda` | a CUDA toolkit and driver |
//! | `nvtx` | `cuda`, and named ranges for NVIDIA's profilers | |

mod autograd;
mod backend;
mod conv;
mod cpu;
#[cfg(feature = "kernels")]
pub mod cuda;
mod error;
mod gradcheck;
mod interval;
pub mod nn;
mod nvtx;
mod op;
mod options;
mod problem;
pub mod reference;
mod rounding;
mod simd;
pub mod training;

#[doc(hidden)]
pub use autograd::probe;
pub use gradcheck::{DeviceCheck, GradCheck, GradChecker, gradcheck};
pub use interval::Interval;
pub use op::{logsumexp, logsumexp_bound};
pub use options::Options;
pub use simd::Simd;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
