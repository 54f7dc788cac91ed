//! Each kernel's share of a pass, from CUPTI's activity records.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::Mutex;
use std::{env, ptr};

use anyhow::{Context, Result, ensure};
use libloading::Library;

use crate::results::Kernel;

const MEMCPY: u32 = 1;
const MEMSET: u32 = 2;
const CONCURRENT_KERNEL: u32 = 10;
const BUFFER_WORDS: usize = 1 << 17;

/// The start of `CUpti_ActivityKernel4` and its successors. Copies and memsets have their kind and
/// times at the same offsets.
#[repr(C)]
struct Record {
    kind: u32,
    _cache: u16,
    registers: u16,
    _partitioning: u64,
    start: u64,
    end: u64,
    _completed_and_ids: [u32; 5],
    grid: [u32; 3],
    block: [u32; 3],
    _memory_and_ids: [u32; 7],
    name: *const c_char,
}

type NextRecord = unsafe extern "C" fn(*mut u8, usize, *mut *const Record) -> c_int;
type Switch = unsafe extern "C" fn(u32) -> c_int;
type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

/// The buffers that CUPTI has filled, each with its count of valid bytes.
static FILLED: Mutex<Vec<(Box<[u64]>, usize)>> = Mutex::new(Vec::new());

unsafe extern "C" fn request(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    let words = Box::into_raw(vec![0u64; BUFFER_WORDS].into_boxed_slice());
    // SAFETY: CUPTI passes three places to write to.
    unsafe { (*buffer, *size, *most_records) = (words.cast(), 8 * BUFFER_WORDS, 0) };
}

unsafe extern "C" fn complete(_: *mut c_void, _: u32, buffer: *mut u8, _: usize, valid: usize) {
    // SAFETY: CUPTI hands back, once, each buffer that `request` made.
    let words =
        unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(buffer.cast(), BUFFER_WORDS)) };
    FILLED.lock().expect("no holder panics").push((words, valid));
}

pub struct Tracer(&'static Library);

impl Tracer {
    /// Looks on the loader's path, and then in the toolkit.
    pub fn load() -> Result<Self> {
        let toolkit = PathBuf::from(env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
        let folders = [PathBuf::new(), toolkit.join("extras/CUPTI/lib64"), toolkit.join("lib64")];
        let names = ["libcupti.so", "libcupti.so.13", "libcupti.so.12"];
        let mut paths = folders.iter().flat_map(|folder| names.map(|name| folder.join(name)));
        // SAFETY: loading CUPTI starts nothing.
        let library = paths.find_map(|path| unsafe { Library::new(path) }.ok());
        let library = library.context("libcupti.so is not on LD_LIBRARY_PATH or in CUDA_HOME")?;
        // CUPTI cannot be unloaded once it has hooked the driver.
        let library = Box::leak(Box::new(library));
        type Register = unsafe extern "C" fn(Request, Complete) -> c_int;
        // SAFETY: this is the function's signature in `cupti_activity.h`.
        let status = unsafe {
            library.get::<Register>("cuptiActivityRegisterCallbacks")?(request, complete)
        };
        ensure!(status == 0, "CUPTI refused its callbacks with error {status}");
        Ok(Self(library))
    }

    /// The kernels, copies and memsets of `work`, which must wait for them, in order of first use.
    pub fn kernels(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<Kernel>> {
        let kinds = [MEMCPY, MEMSET, CONCURRENT_KERNEL];
        kinds.iter().try_for_each(|&kind| self.call("cuptiActivityEnable", kind))?;
        let worked = work();
        kinds.iter().try_for_each(|&kind| self.call("cuptiActivityDisable", kind))?;
        self.call("cuptiActivityFlushAll", 1)?;
        worked?;

        let mut launches = Vec::new();
        for (mut words, valid) in FILLED.lock().expect("no holder panics").drain(..) {
            let mut record = ptr::null();
            // SAFETY: the signature is the header's, and each record lies in `words`.
            unsafe {
                let next = self.0.get::<NextRecord>("cuptiActivityGetNextRecord")?;
                while next(words.as_mut_ptr().cast(), valid, &raw mut record) == 0 {
                    launches.extend(read(record));
                }
            }
        }
        launches.sort_by_key(|(start, _)| *start);
        let mut kernels: Vec<Kernel> = Vec::new();
        for (_, launch) in launches {
            match kernels.iter_mut().find(|kernel| kernel.name == launch.name) {
                Some(kernel) => {
                    kernel.launches += 1;
                    kernel.milliseconds += launch.milliseconds;
                }
                None => kernels.push(launch),
            }
        }
        Ok(kernels)
    }

    fn call(&self, function: &str, argument: u32) -> Result<()> {
        // SAFETY: the three functions that this file names take one 32-bit integer.
        let status = unsafe { self.0.get::<Switch>(function)?(argument) };
        ensure!(status == 0, "{function} failed with CUPTI error {status}");
        Ok(())
    }
}

/// A launch and its start.
///
/// # Safety
/// `record` is an activity record. Only a kernel's is as long as [`Record`].
unsafe fn read(record: *const Record) -> Option<(u64, Kernel)> {
    // SAFETY: each field is read only from the kinds that have it.
    unsafe {
        let named = |name: &str| Kernel { name: name.into(), ..Kernel::default() };
        let kernel = match (*record).kind {
            MEMCPY => named("copy"),
            MEMSET => named("memset"),
            CONCURRENT_KERNEL => Kernel {
                blocks: (*record).grid.iter().product(),
                threads: (*record).block.iter().product(),
                registers: (*record).registers,
                ..named(&CStr::from_ptr((*record).name).to_string_lossy())
            },
            _ => return None,
        };
        let (start, end) = ((*record).start, (*record).end);
        let milliseconds = end.saturating_sub(start) as f64 / 1e6;
        Some((start, Kernel { launches: 1, milliseconds, ..kernel }))
    }
}
