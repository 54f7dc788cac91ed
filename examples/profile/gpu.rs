//! The CUDA side of the example.

#[path = "stopwatch.rs"]
mod stopwatch;

use candle_core::{Device, Result};
use cudarc::driver::Profiler;
pub use stopwatch::Lap;

pub fn open() -> std::result::Result<Device, String> {
    Device::new_cuda(0).map_err(|error| format!("no CUDA device ({error})"))
}

pub fn is_emulated() -> bool {
    cuda_emulator_control::Emulator::find().is_some()
}

/// While the result lives, candle keeps the shapes that its strided kernels take on the device,
/// instead of uploading them for every launch.
pub fn cache_shapes(device: &Device) -> Option<impl Sized + use<>> {
    Some(device.as_cuda_device().ok()?.enable_cuda_graph_htod_cache())
}

/// The profiler stops when the result is dropped.
pub fn start_profiler(device: &Device) -> anyhow::Result<Option<Profiler>> {
    Ok(device.is_cuda().then(Profiler::new).transpose()?)
}

pub fn lap<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, Option<Lap>)> {
    if device.is_cpu() {
        return Ok((work()?, None));
    }
    Lap::around(device, work).map(|(result, lap)| (result, Some(lap)))
}
