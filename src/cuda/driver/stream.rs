//! The one place that launches kernels.

use std::sync::Arc;

use candle_core::cuda_backend::WrapErr;
use candle_core::{CudaDevice, Result, Tensor};
use cudarc::driver::{CudaStream, LaunchConfig};

use super::gpu::Gpu;
use super::kernel::{Arguments, Grid, Kernel};
use super::modules::Modules;
use crate::cuda::Variant;
use crate::error::refuse;

/// The stream of a tensor's device, with the variant whose kernels are launched on it.
pub(crate) struct Stream {
    pub(super) device: CudaDevice,
    pub(super) raw: Arc<CudaStream>,
    modules: &'static Modules,
}

impl Stream {
    /// With no `variant`, the newest that can run on the tensor's GPU.
    pub fn of(tensor: &Tensor, variant: Option<Variant>) -> Result<Self> {
        let device = tensor.device().as_cuda_device()?.clone();
        let raw = device.cuda_stream();
        Ok(Self { modules: Modules::of(raw.context(), variant)?, device, raw })
    }

    pub fn ordinal(&self) -> usize {
        self.raw.context().ordinal()
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.modules.gpu
    }

    /// `__CUDA_ARCH__ / 10` in the code that runs here, which may be older than the GPU.
    pub fn code_arch(&self) -> u32 {
        self.modules.code.arch
    }

    /// How many blocks an SM holds at once, by the driver's occupancy query; 0 if one does not fit.
    pub fn blocks_per_sm<A>(
        &self,
        kernel: &Kernel<A>,
        threads: usize,
        shared_bytes: usize,
    ) -> Result<usize> {
        self.modules.function(kernel.unit, kernel.name)?.blocks_per_sm(threads, shared_bytes)
    }

    /// Queues one kernel, and returns without waiting for it. An empty grid queues nothing.
    ///
    /// # Safety
    /// Each address in `arguments` must be that of as much memory as the kernel will touch, on this
    /// device, and not be freed before the launch in the stream's order.
    pub unsafe fn launch<A: Arguments>(
        &self,
        kernel: &Kernel<A>,
        Grid { blocks, threads, shared_bytes }: Grid,
        arguments: A,
    ) -> Result<()> {
        let name = kernel.name;
        if blocks == 0 {
            return Ok(());
        }
        if i32::try_from(blocks).is_err() {
            refuse!("{name} needs {blocks} blocks, expected under 2^31: split the batch");
        }
        let function = self.modules.function(kernel.unit, name)?;
        // The driver takes arguments without their sizes, so it cannot notice a mismatch.
        let (expected, limit) = (function.parameter_sizes, function.shared_limit);
        if A::SIZES != expected {
            refuse!(
                "internal error: {name} got arguments of {:?} bytes for {expected:?}",
                A::SIZES
            );
        }
        if shared_bytes > limit {
            refuse!("{name} needs {shared_bytes} bytes of shared memory, but this GPU has {limit}");
        }
        function.allow_shared(shared_bytes)?;
        let mut launch = self.raw.launch_builder(&function.handle);
        arguments.push(&mut launch);
        let config = LaunchConfig {
            grid_dim: (blocks as u32, 1, 1),
            block_dim: (threads as u32, 1, 1),
            shared_mem_bytes: shared_bytes as u32,
        };
        // SAFETY: the arguments have the parameters' sizes, and the caller vouches for the memory.
        unsafe { launch.launch(config) }.w().map(drop)
    }
}
