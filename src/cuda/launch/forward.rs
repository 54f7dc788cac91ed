//! Forward: one launch, and a second to merge partial sums if the plan splits the inputs.

use candle_core::Result;

use super::arguments::{ForwardTargets, computed_in};
use super::kernels::{FORWARD_DIRECT, FORWARD_MERGE, forward_tiles, grid};
use super::operands::describe;
use super::plan::{self, ForwardPlan, LaneGroups};
use crate::cuda::driver::{Contents::Unwritten, Stream};
use crate::problem::{Forward, Operands, Problem, untracked};

pub(crate) fn forward(problem: &Problem, operands: &Operands, keep: bool) -> Result<Forward> {
    let stream = Stream::of(&operands.lower, problem.options.variant)?;
    let real = computed_in(problem.dtype);
    let len = problem.ends * problem.output_len();
    let shifts_and_sums =
        |what, splits: usize| stream.allocate(what, real, 2 * len * splits, Unwritten);
    let mut output = stream.allocate("the output", problem.dtype, len, Unwritten)?;
    let mut saved = keep.then(|| shifts_and_sums("the sums kept for backward", 1)).transpose()?;

    if len > 0 {
        let ForwardPlan { tile, split, blocks } = plan::forward(&stream, problem)?;
        let splits = split.splits as usize;
        let mut partials =
            (splits > 1).then(|| shifts_and_sums("partial sums", splits)).transpose()?;
        let borrows = stream.borrows();
        let p = describe(&stream, &borrows, problem, operands)?;
        let targets = ForwardTargets {
            partials: borrows.write_optional(&mut partials)?,
            output: borrows.write(&mut output)?,
            saved: borrows.write_optional(&mut saved)?,
        };
        let (kernel, summing) = match tile {
            Some(tile) => (forward_tiles(tile), tile.grid(blocks)),
            None => (FORWARD_DIRECT.of(real), grid(blocks)),
        };
        // SAFETY: the buffers have the sizes that `split` and `p` give the kernels.
        unsafe {
            stream.launch(&kernel, summing, (p, split, targets))?;
            if splits > 1 {
                let LaneGroups { split, blocks } =
                    LaneGroups::merging(problem.output_len(), splits);
                stream.launch(&FORWARD_MERGE.of(real), grid(blocks), (p, split, targets))?;
            }
        }
    }
    Ok(Forward { output, saved: saved.map(|saved| untracked(saved, 2 * len)) })
}
