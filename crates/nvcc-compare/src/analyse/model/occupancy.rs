//! How many blocks fit on an SM, by the rules of the toolkit's `cuda_occupancy.h`.

use super::{SCHEDULERS_PER_SM, WARP_SIZE};
use crate::analyse::figures::Occupancy;
use crate::read::cubin::RESERVED_SHARED_BYTES;

const REGISTERS_PER_SCHEDULER: u32 = 16384;
/// A warp gets its registers in multiples of this.
const REGISTER_GRANULE: u32 = 256;

/// `None` for an unknown architecture. Shared memory is taken to get its largest carve-out.
pub fn occupancy(arch: u32, threads: u32, registers: u32, shared_bytes: u32) -> Option<Occupancy> {
    let (max_warps, max_blocks, shared_kibibytes): (u32, u32, u32) = match arch {
        35 | 37 => (64, 16, 48),
        50 | 53 | 60 | 62 => (64, 32, 64),
        52 | 61 | 70 | 72 => (64, 32, 96),
        75 => (32, 16, 64),
        80 => (64, 32, 164),
        86 | 88 => (48, 16, 100),
        87 => (48, 16, 164),
        89 | 120 | 121 => (48, 24, 100),
        90 | 100 | 103 => (64, 32, 228),
        101 | 110 => (48, 24, 228),
        _ => return None,
    };
    let (reserved, granule) = if arch >= 80 { (RESERVED_SHARED_BYTES, 128) } else { (0, 256) };
    let block_granules = shared_bytes.saturating_add(reserved).div_ceil(granule);
    let block_warps = threads.div_ceil(WARP_SIZE);
    let warp_registers = (registers * WARP_SIZE).next_multiple_of(REGISTER_GRANULE);

    let limits = [
        ("registers", REGISTERS_PER_SCHEDULER / warp_registers * SCHEDULERS_PER_SM / block_warps),
        (
            "shared memory",
            (shared_kibibytes * 1024 / granule).checked_div(block_granules).unwrap_or(u32::MAX),
        ),
        ("warp slots", max_warps / block_warps),
        ("block slots", max_blocks),
    ];
    let blocks = limits.iter().map(|&(_, blocks)| blocks).min()?;
    let tightest = limits.iter().filter(|&&(_, limit)| limit == blocks);
    Some(Occupancy {
        blocks,
        warps: blocks * block_warps,
        max_warps,
        limited_by: tightest.map(|&(name, _)| name.into()).collect(),
    })
}
