//! What the driver says about a GPU.

use std::sync::LazyLock;

use candle_core::Result;
use candle_core::cuda_backend::WrapErr;
use cudarc::driver::sys::{self, CUdevice_attribute::*};
use cudarc::driver::{CudaContext, DriverError};

use super::cache::Cache;

/// A GPU and its driver, as plain numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gpu {
    /// Ten times the compute capability.
    pub arch: u32,
    /// The newest CUDA release that the driver supports.
    pub driver: (u32, u32),
    pub sm_count: usize,
    pub shared_bytes_per_sm: usize,
    /// The most that one block may have, static and dynamic together.
    pub shared_bytes_per_block: usize,
    pub l2_bytes: usize,
    /// The memory's peak bandwidth, for the whole GPU, in bytes for each cycle of an SM.
    pub memory_bytes_per_cycle: f64,
}

impl Gpu {
    pub(super) fn of(context: &CudaContext) -> Result<&'static Self> {
        static GPUS: LazyLock<Cache<usize, Gpu>> = LazyLock::new(Cache::default);
        GPUS.get_or_try_init(context.ordinal(), || Self::query(context)).w()
    }

    fn query(context: &CudaContext) -> std::result::Result<Self, DriverError> {
        context.bind_to_thread()?;
        let mut driver = 0;
        // SAFETY: the call only writes the integer that it is given.
        unsafe { sys::cuDriverGetVersion(&mut driver) }.result()?;
        let (major, minor) = context.compute_capability()?;
        let size = |attribute| context.attribute(attribute).map(|value| value as usize);
        // The memory transfers twice in each of its own cycles.
        let bytes_per_memory_cycle = 2 * size(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8;
        let clock_ratio = size(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? as f64
            / size(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?.max(1) as f64;
        Ok(Self {
            arch: (10 * major + minor) as u32,
            driver: (driver as u32 / 1000, driver as u32 % 1000 / 10),
            sm_count: size(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_per_sm: size(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            shared_bytes_per_block: size(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: size(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            memory_bytes_per_cycle: bytes_per_memory_cycle as f64 * clock_ratio,
        })
    }
}
