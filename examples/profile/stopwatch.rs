//! Times work on a device's stream with CUDA events.

use std::time::Duration;

use candle_core::cuda_backend::WrapErr;
use candle_core::{Device, Result};
use cuda_emulator_control::Emulator;
use cudarc::driver::CudaEvent;
use cudarc::driver::sys::CUevent_flags;

/// Two events around some queued work.
pub struct Lap([CudaEvent; 2]);

impl Lap {
    /// Queues `work` between the events, and waits for nothing.
    pub fn around<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        let stream = device.as_cuda_device()?.cuda_stream();
        let mark = || stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).w();
        let start = mark()?;
        let result = work()?;
        Ok((result, Self([start, mark()?])))
    }

    /// Waits for the work. `None` under the emulator, which has no GPU times.
    pub fn elapsed(&self) -> Result<Option<Duration>> {
        if Emulator::find().is_some() {
            return Ok(None);
        }
        let milliseconds = self.0[0].elapsed_ms(&self.0[1]).w()?;
        Ok(Some(Duration::from_secs_f32(milliseconds / 1e3)))
    }
}
