//! Asks the CUDA driver, if there is one, about a GPU.

use std::ffi::{CStr, c_char, c_int, c_uint};

use anyhow::{Context, Result, ensure};
use cuda_toolchains::Arch;
use libloading::Library;
use serde::{Deserialize, Serialize};

const MULTIPROCESSOR_COUNT: c_int = 16;
const CLOCK_RATE: c_int = 13;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Gpu {
    pub name: String,
    /// 90 for sm_90.
    pub arch: u32,
    pub sms: u32,
    /// The highest clock, which a loaded GPU may not hold.
    pub clock_khz: u32,
    /// The newest CUDA release that the driver supports: 13000 for 13.0.
    pub driver: u32,
}

impl Gpu {
    pub fn open(ordinal: u32) -> Result<Self> {
        query(ordinal).context("found no GPU")
    }

    pub fn arch(&self) -> Arch {
        Arch::new(self.arch)
    }
}

fn query(ordinal: u32) -> Result<Gpu> {
    // SAFETY: the driver's library is meant to be loaded at run time.
    let driver =
        unsafe { Library::new("libcuda.so.1") }.ok().context("no CUDA driver is installed")?;
    // The driver starts threads, so it must never be unloaded.
    let driver = Box::leak(Box::new(driver));
    macro_rules! call {
        ($name:ident($($argument:expr => $type:ty),*)) => {{
            // SAFETY: these are the function's types in `cuda.h`, and each pointer is to a local
            // of the size that the function writes.
            let status = unsafe {
                driver.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))?($($argument),*)
            };
            ensure!(status == 0, "{} returned CUDA error {status}", stringify!($name));
        }};
    }
    let (mut device, mut version, mut name) = (0, 0, [0u8; 256]);
    call!(cuInit(0 => c_uint));
    call!(cuDriverGetVersion(&raw mut version => *mut c_int));
    call!(cuDeviceGet(&raw mut device => *mut c_int, ordinal as c_int => c_int));
    call!(cuDeviceGetName(name.as_mut_ptr().cast() => *mut c_char, 255 => c_int, device => c_int));
    let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
    ensure!(!name.contains("emulator"), "the driver here is the {name}, which has no times");
    let attribute = |which: c_int| {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&raw mut value => *mut c_int, which => c_int, device => c_int));
        Ok(value as u32)
    };
    Ok(Gpu {
        name,
        arch: 10 * attribute(COMPUTE_CAPABILITY_MAJOR)? + attribute(COMPUTE_CAPABILITY_MINOR)?,
        sms: attribute(MULTIPROCESSOR_COUNT)?,
        clock_khz: attribute(CLOCK_RATE)?,
        driver: version as u32,
    })
}
