//! Lets a test configure the CUDA emulator and read its trace.
//!
//! Each test adds a device of its own, so tests that share a process do not disturb each other.
//!
//! ```
//! use cuda_emulator_control::{Emulator, Kind, Settings};
//!
//! if let Some(emulator) = Emulator::find() {
//!     let gpu = emulator.add_device(Settings::default());
//!     // ... work on `Device::new_cuda(gpu.ordinal())` ...
//!     assert!(gpu.take_calls().iter().all(|call| call.kind != Kind::DeviceToHost));
//! }
//! ```

pub mod abi;
mod call;

pub use call::{Call, Counts, Kind, Launch, Stream};

use std::sync::{Arc, Mutex};

/// What an emulated device claims to be. The default is an RTX 3090 with a CUDA 13.2 driver.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Decides which cubins and PTX load, and a multiprocessor's threads and shared memory.
    pub compute_capability: (i32, i32),
    /// What `cuDriverGetVersion` reports while this device's context is current.
    pub driver_version: i32,
    /// Allocations beyond this total fail as out of memory.
    pub memory_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { compute_capability: (8, 6), driver_version: 13020, memory_bytes: 24 << 30 }
    }
}

/// The emulator that stands in for this process's driver.
#[derive(Clone, Copy)]
pub struct Emulator {
    add_device: abi::AddDevice,
    run_only_block: abi::RunOnlyBlock,
}

impl Emulator {
    /// Returns `None` when the driver is a real one, or when there is none.
    pub fn find() -> Option<Self> {
        // SAFETY: the driver is safe to load, the symbols have these types in the only library
        // that defines them, and it is never unloaded.
        unsafe {
            let driver =
                std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1").ok()?);
            Some(Self::from_entry_points(
                *driver.get("cuEmulatorAddDevice").ok()?,
                *driver.get("cuEmulatorRunOnlyBlock").ok()?,
            ))
        }
    }

    /// For the emulator's own tests, which have it linked in.
    pub fn from_entry_points(
        add_device: abi::AddDevice,
        run_only_block: abi::RunOnlyBlock,
    ) -> Self {
        Self { add_device, run_only_block }
    }

    /// Adds a device with its own ordinal, memory, modules and trace.
    pub fn add_device(&self, settings: Settings) -> Gpu {
        let trace = Arc::new(Trace::default());
        let weak = Arc::downgrade(&trace);
        let observer = abi::Observer::new(move |call| {
            if let Some(trace) = weak.upgrade() {
                trace.record(call);
            }
        });
        let (major, minor) = settings.compute_capability;
        let ordinal = (self.add_device)(
            major,
            minor,
            settings.driver_version,
            settings.memory_bytes,
            observer,
        );
        Gpu { emulator: *self, ordinal, trace }
    }
}

/// An emulated device that belongs to one test. Tracing stops when this is dropped.
pub struct Gpu {
    emulator: Emulator,
    ordinal: usize,
    trace: Arc<Trace>,
}

impl Gpu {
    /// The ordinal to open the device by.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The calls that any thread has made on this device since the last time.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.trace.calls.lock().unwrap())
    }

    /// Runs `hook` inside every `cuLaunchKernel`, on the launching thread. It must not panic.
    pub fn on_launch(&self, hook: impl Fn() + Send + Sync + 'static) {
        *self.trace.on_launch.lock().unwrap() = Some(Arc::new(hook));
    }

    /// Makes every launch run one block only, this one modulo the grid's size; `None` undoes it.
    ///
    /// Memory allocated meanwhile starts out as `1.0f32`, in place of the missing blocks' results.
    pub fn run_only_block(&self, block: Option<u64>) {
        (self.emulator.run_only_block)(self.ordinal, block.as_ref());
    }
}

#[derive(Default)]
struct Trace {
    calls: Mutex<Vec<Call>>,
    on_launch: Mutex<Option<Arc<dyn Fn() + Send + Sync>>>,
}

impl Trace {
    fn record(&self, call: Call) {
        let hook = self.on_launch.lock().unwrap().clone().filter(|_| call.kind == Kind::Launch);
        self.calls.lock().unwrap().push(call);
        if let Some(hook) = hook {
            hook();
        }
    }
}
