//! What a multiprocessor holds, and how many blocks of a kernel fit in it.

use super::call::{Out, put, untraced};
use super::device::limits;
use super::handles::Handle;
use super::module::FUNCTIONS;
use crate::fault::{Status, ensure};
use crate::kernel::WARP;

/// From the table of compute capabilities in the CUDA programming guide.
pub struct Multiprocessor {
    pub threads: usize,
    pub blocks: usize,
    pub shared_bytes: usize,
    /// Shared memory that the system takes for each block.
    reserved_bytes: usize,
    /// A block's shared memory is rounded up to a multiple of this.
    granule_bytes: usize,
}

impl Multiprocessor {
    pub fn of(compute_capability: (i32, i32)) -> Self {
        let (threads, blocks, shared_kb) = match compute_capability {
            (7, 5) => (1024, 16, 64),
            (..=7, _) => (2048, 32, 96),
            (8, 0) => (2048, 32, 164),
            (8, 9) | (12, _) => (1536, 24, 100),
            (9 | 10, _) => (2048, 32, 228),
            _ => (1536, 16, 100),
        };
        let (reserved_bytes, granule_bytes) =
            if compute_capability.0 < 8 { (0, 256) } else { (1024, 128) };
        Self { threads, blocks, shared_bytes: shared_kb << 10, reserved_bytes, granule_bytes }
    }

    pub fn shared_bytes_per_block(&self) -> usize {
        self.shared_bytes - self.reserved_bytes
    }
}

/// Only a cubin tells its registers, so for PTX they set no limit. As on a GPU, launch bounds set
/// none either.
#[unsafe(no_mangle)]
pub extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: Out<i32>,
    function: Handle,
    threads: i32,
    dynamic_shared_bytes: usize,
    _flags: u32,
) -> Status {
    untraced("cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags", || {
        let function = FUNCTIONS.get(function)?;
        ensure!(threads > 0, InvalidValue, "a block of {threads} threads");
        if threads as u32 > limits::THREADS
            || dynamic_shared_bytes > function.max_dynamic_shared_bytes
        {
            return put(blocks, 0);
        }
        let sm = function.device.multiprocessor();
        let warps = (sm.threads / WARP).min(function.warps_by_registers() as usize);
        let shared_bytes = function.kernel.shared_bytes + dynamic_shared_bytes + sm.reserved_bytes;
        let by_warps = warps / (threads as usize).div_ceil(WARP);
        let by_shared = sm.shared_bytes / shared_bytes.max(1).next_multiple_of(sm.granule_bytes);
        put(blocks, by_warps.min(by_shared).min(sm.blocks) as i32)
    })
}
