//! What takes the place of `gpu.rs` in a build without CUDA.

use std::time::Duration;

use candle_core::{Device, Result};

pub enum Lap {}

impl Lap {
    pub fn elapsed(&self) -> Result<Option<Duration>> {
        match *self {}
    }
}

pub fn open() -> std::result::Result<Device, &'static str> {
    Err("built without CUDA (add --features nvtx)")
}

pub fn is_emulated() -> bool {
    false
}

pub fn cache_shapes(_: &Device) -> Option<()> {
    None
}

pub fn start_profiler(_: &Device) -> Result<impl Sized + use<>> {
    Ok(())
}

pub fn lap<T>(_: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, Option<Lap>)> {
    Ok((work()?, None))
}
