//! A device's memory pool. The emulator frees memory at once, so a pool only remembers its setting.

use super::call::{Out, put, traced};
use super::handles::Handle;
use crate::fault::{Result, Status, bail, ensure};
use cuda_emulator_control::Kind;
use std::collections::BTreeMap;
use std::sync::Mutex;

const RELEASE_THRESHOLD: u32 = 4;

/// By pool. A pool's handle is its device's ordinal plus 1.
static THRESHOLDS: Mutex<BTreeMap<Handle, u64>> = Mutex::new(BTreeMap::new());

fn with_threshold(
    function: &str,
    pool: Handle,
    attribute: u32,
    action: impl FnOnce(&mut u64) -> Result,
) -> Status {
    traced(function, Kind::Other, |entry| {
        ensure!(pool == entry.context()?.ordinal + 1, InvalidHandle, "not this device's pool");
        ensure!(attribute == RELEASE_THRESHOLD, NotSupported, "unknown attribute {attribute}");
        action(THRESHOLDS.lock().unwrap().entry(pool).or_default())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetMemPool(pool: Out<Handle>, ordinal: i32) -> Status {
    traced("cuDeviceGetMemPool", Kind::Other, |_| put(pool, ordinal as Handle + 1))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolSetAttribute(
    pool: Handle,
    attribute: u32,
    value: Option<&u64>,
) -> Status {
    with_threshold("cuMemPoolSetAttribute", pool, attribute, |threshold| {
        let Some(value) = value else { bail!(InvalidValue, "the pointer to the value is null") };
        *threshold = *value;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: Out<u64>) -> Status {
    with_threshold("cuMemPoolGetAttribute", pool, attribute, |threshold| put(value, *threshold))
}
