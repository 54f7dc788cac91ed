//! Forward, in two launches: partial sums, and their merger into outputs.

use candle_core::Result;

use super::arguments::computed_in;
use super::kernels::{FORWARD_FINISH, FORWARD_ROWS, FORWARD_TILES, Queue};
use super::memory::Contents::Unwritten;
use super::operands::with_problem;
use super::plan::{self, ForwardPlan};
use crate::problem::{Forward, Operands, Problem, untracked};

pub(crate) fn forward(problem: &Problem, operands: &Operands, keep: bool) -> Result<Forward> {
    let queue = Queue::of(&operands.lower, &problem.options)?;
    let real = computed_in(problem.dtype);
    let len = problem.ends * problem.output_len();
    let shifts_and_sums =
        |what, parts: usize| queue.allocate(what, real, 2 * len * parts, Unwritten);
    let mut output = queue.allocate("the output", problem.dtype, len, Unwritten)?;
    let mut saved = keep.then(|| shifts_and_sums("the sums kept for backward", 1)).transpose()?;

    if len > 0 {
        let ForwardPlan { tile, split, blocks } = plan::forward(problem, queue.multiprocessors()?);
        let merger = plan::merger(split);
        let mut parts = shifts_and_sums("partial sums", split.parts as usize)?;
        let borrows = queue.borrows();
        let (parts, output) = (borrows.write(&mut parts)?, borrows.write(&mut output)?);
        let saved = borrows.write_optional(&mut saved)?;
        let tiled = tile.map(|tile| format!("{}{}", problem.op_name(), tile.suffix));
        let kernel = match &tiled {
            Some(suffix) => (FORWARD_TILES, suffix.as_str()),
            None => (FORWARD_ROWS, real.as_str()),
        };
        // SAFETY: the buffers have the sizes that `split` and `p` give the kernels.
        with_problem(&queue, problem, operands, |p| unsafe {
            queue.launch(kernel, blocks, (p, split, parts))?;
            let arguments = (p, merger.split, parts, tile.is_some().into(), output, saved);
            queue.launch((FORWARD_FINISH, real.as_str()), merger.blocks, arguments)
        })?;
    }
    Ok(Forward { output, saved: saved.map(|saved| untracked(saved, 2 * len)) })
}
