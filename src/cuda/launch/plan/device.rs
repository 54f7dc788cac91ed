//! What the planner knows of a GPU, and which kernels it may choose among there.

use candle_core::Result;

use super::super::arguments::computed_in;
use super::super::kernels::{backward_tiles, forward_tiles};
use super::super::table::{TileKernel, tile_kernels};
use crate::cuda::driver::Stream;
use crate::error::refuse;
use crate::problem::Problem;

/// A GPU, as one pass of one problem sees it.
pub(in super::super) struct Device {
    pub sm_count: usize,
    /// The whole GPU's, for each cycle of an SM.
    pub memory_bytes_per_cycle: f64,
    pub tiles: Vec<ResidentTile>,
    /// `false` if the options force a tile kernel.
    pub allows_direct: bool,
}

/// A tile kernel, and how many of its blocks an SM holds at once.
#[derive(Clone, Copy)]
pub(in super::super) struct ResidentTile {
    pub tile: &'static TileKernel,
    pub blocks_per_sm: usize,
}

impl Device {
    pub fn of(stream: &Stream, problem: &Problem, is_forward: bool) -> Result<Self> {
        let table = tile_kernels(stream.code_arch());
        let forced = forced_kernel(problem, table, is_forward)?;
        let mut tiles = Vec::new();
        for tile in table.iter().filter(|tile| suits(tile, problem, is_forward)) {
            // Where inputs are contiguous, a shallow chunk would use little of each sector it loads.
            let coalesces = problem.positions > 1 || tile.depth >= 8;
            if !forced.map_or(coalesces, |name| name == "tiles" || name == tile.name) {
                continue;
            }
            let (threads, shared) = (tile.threads(), tile.shared_bytes);
            let blocks_per_sm = match is_forward {
                true => stream.blocks_per_sm(&forward_tiles(tile), threads, shared)?,
                false => stream.blocks_per_sm(&backward_tiles(tile), threads, shared)?,
            };
            tiles.extend((blocks_per_sm > 0).then_some(ResidentTile { tile, blocks_per_sm }));
        }
        let gpu = stream.gpu();
        Ok(Self {
            sm_count: gpu.sm_count,
            memory_bytes_per_cycle: gpu.memory_bytes_per_cycle,
            allows_direct: forced.is_none() || tiles.is_empty(),
            tiles,
        })
    }
}

pub(super) fn suits(tile: &TileKernel, problem: &Problem, is_forward: bool) -> bool {
    (tile.is_forward, tile.ends, tile.real)
        == (is_forward, problem.ends, computed_in(problem.dtype))
}

/// What `Options::kernel` names for this pass. It takes a list, with commas, of the table's rows,
/// `forward_direct` and `backward_direct`; or `tiles` or `direct`, which hold for both passes.
fn forced_kernel(
    problem: &Problem,
    table: &[TileKernel],
    is_forward: bool,
) -> Result<Option<&'static str>> {
    let mut forced = None;
    for name in problem.options.forced_kernel.iter().flat_map(|list| list.split(',')) {
        let applies = match (name, table.iter().find(|tile| tile.name == name)) {
            ("tiles" | "direct", _) => true,
            ("forward_direct", _) => is_forward,
            ("backward_direct", _) => !is_forward,
            (_, Some(tile)) if suits(tile, problem, tile.is_forward) => {
                tile.is_forward == is_forward
            }
            _ => refuse!(
                "kernel is {name:?}, expected tiles, direct, or a row of kernels/table.def for \
                 the {} op in {}",
                problem.op_name(),
                problem.dtype.as_str()
            ),
        };
        forced = if applies { Some(name) } else { forced };
    }
    Ok(forced)
}
