//! Forward, in two launches: partial sums, and their merger into outputs.

use candle_core::Result;

use super::arguments::computed_in;
use super::kernels::{FORWARD_FINISH, FORWARD_ROWS, FORWARD_TILES, grid};
use super::operands::with_problem;
use super::plan::{self, ForwardPlan};
use crate::cuda::driver::{Contents::Unwritten, Stream};
use crate::problem::{Forward, Operands, Problem, untracked};

pub(crate) fn forward(problem: &Problem, operands: &Operands, keep: bool) -> Result<Forward> {
    let stream = Stream::of(&operands.lower, problem.options.variant)?;
    let real = computed_in(problem.dtype);
    let len = problem.ends * problem.output_len();
    let shifts_and_sums =
        |what, parts: usize| stream.allocate(what, real, 2 * len * parts, Unwritten);
    let mut output = stream.allocate("the output", problem.dtype, len, Unwritten)?;
    let mut saved = keep.then(|| shifts_and_sums("the sums kept for backward", 1)).transpose()?;

    if len > 0 {
        let ForwardPlan { tile, split, blocks } = plan::forward(problem, stream.gpu().sm_count);
        let merger = plan::merger(split);
        let mut parts = shifts_and_sums("partial sums", split.parts as usize)?;
        let borrows = stream.borrows();
        let (parts, output) = (borrows.write(&mut parts)?, borrows.write(&mut output)?);
        let saved = borrows.write_optional(&mut saved)?;
        let kernel = match tile {
            Some(tile) => FORWARD_TILES[problem.ends - 1][usize::from(tile.suffix == "_flat")],
            None => FORWARD_ROWS.of(real),
        };
        // SAFETY: the buffers have the sizes that `split` and `p` give the kernels.
        with_problem(&stream, problem, operands, |p| unsafe {
            stream.launch(&kernel, grid(blocks), (p, split, parts))?;
            let arguments = (p, merger.split, parts, tile.is_some().into(), output, saved);
            stream.launch(&FORWARD_FINISH.of(real), grid(merger.blocks), arguments)
        })?;
    }
    Ok(Forward { output, saved: saved.map(|saved| untracked(saved, 2 * len)) })
}
