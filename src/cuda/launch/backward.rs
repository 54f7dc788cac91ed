//! Backward, in three launches: each output's gain, partial sums of the gradients, and their totals.

use candle_core::{Result, Storage, Tensor};

use super::arguments::{Pair, Side, computed_in};
use super::kernels::{
    BACKWARD_FINISH, BACKWARD_GAINS, BACKWARD_ROWS, BACKWARD_TILES, THREADS, grid,
};
use super::operands::with_problem;
use super::plan::{self, BackwardPlan, Teams};
use crate::cuda::driver::{Borrows, Contents, Stream};
use crate::problem::{Gradients, Needs, Operands, Problem};

pub(crate) fn backward(
    problem: &Problem,
    operands: &Operands,
    saved: &Tensor,
    grad: &Tensor,
    needs: Needs,
) -> Result<Gradients> {
    let stream = Stream::of(&operands.lower, problem.options.variant)?;
    let wanted = [problem.ends * usize::from(needs.input), 2 * usize::from(needs.weights)];
    let lens = [problem.input_len(), problem.weight_len()];
    if lens.contains(&0) {
        let [inputs, weights] = [0, 1].map(|side| {
            pair(wanted[side], || {
                stream.allocate(GRADIENT, problem.dtype, lens[side], Contents::Zeros)
            })
        });
        return Ok(gradients(inputs?, weights?));
    }

    let real = computed_in(problem.dtype);
    let BackwardPlan { tiles, sides } = plan::backward(problem, needs, stream.gpu().sm_count);
    let weights_start = if tiles.is_some() { Contents::Zeros } else { Contents::Unwritten };
    let mut inputs = Sums::new(&stream, problem, wanted[0], sides[0], Contents::Unwritten)?;
    let mut weights = Sums::new(&stream, problem, wanted[1], sides[1], weights_start)?;
    let gains = || stream.allocate("the gains", real, saved.elem_count(), Contents::Unwritten);
    let (mut gains, mut tile_gains) = (gains()?, tiles.map(|_| gains()).transpose()?);
    {
        let [saved, grad] = [saved, grad].map(Tensor::storage_and_layout);
        let borrows = stream.borrows();
        let (saved, grad) = (borrows.read(&saved.0, saved.1)?, borrows.read(&grad.0, grad.1)?);
        let (gains, tile_gains) =
            (borrows.write(&mut gains)?, borrows.write_optional(&mut tile_gains)?);
        let (x, w) = (inputs.lend(&borrows)?, weights.lend(&borrows)?);
        let blocks = |x: Side, w: Side| grid(x.blocks as usize + w.blocks as usize);

        // SAFETY: the buffers have the sizes that the plan and `p` give the kernels.
        with_problem(&stream, problem, operands, |p| unsafe {
            let gain_blocks = problem.output_len().div_ceil(THREADS);
            stream.launch(
                &BACKWARD_GAINS.of(real),
                grid(gain_blocks),
                (p, saved, grad, gains, tile_gains),
            )?;
            match tiles {
                Some((tiles, blocks)) => {
                    let kernel = BACKWARD_TILES[problem.ends - 1][needs_index(needs)];
                    let arguments = (p, tiles, tile_gains, x.summing.parts, w.summing.parts);
                    stream.launch(&kernel, grid(blocks), arguments)?;
                }
                None => {
                    let arguments = (p, gains, x.summing, w.summing);
                    stream.launch(
                        &BACKWARD_ROWS.of(real),
                        blocks(x.summing, w.summing),
                        arguments,
                    )?;
                }
            }
            let arguments =
                (p, gains, x.merging, w.merging, tiles.is_some().into(), x.totals, w.totals);
            stream.launch(&BACKWARD_FINISH.of(real), blocks(x.merging, w.merging), arguments)
        })?;
    }
    Ok(gradients(inputs.totals, weights.totals))
}

const GRADIENT: &str = "a gradient";

/// Up to two buffers, for the ends of `x` or for the weight and the bias.
type Buffers = [Option<Storage>; 2];

fn pair(count: usize, allocate: impl Fn() -> Result<Storage>) -> Result<Buffers> {
    Ok([(count > 0).then(&allocate).transpose()?, (count > 1).then(&allocate).transpose()?])
}

fn gradients([lower, upper]: Buffers, [weight, bias]: Buffers) -> Gradients {
    Gradients { lower, upper, weight, bias }
}

fn needs_index(needs: Needs) -> usize {
    match (needs.input, needs.weights) {
        (true, true) => 0,
        (true, false) => 1,
        (false, _) => 2,
    }
}

/// The memory of one side's gradients.
struct Sums {
    teams: Teams,
    totals: Buffers,
    /// Empty where a total can serve as its own only part.
    parts: Buffers,
}

/// [`Sums`] as the kernels take it.
#[derive(Default)]
struct LentSums {
    summing: Side,
    merging: Side,
    totals: Pair,
}

impl Sums {
    fn new(
        stream: &Stream,
        problem: &Problem,
        count: usize,
        teams: Teams,
        start: Contents,
    ) -> Result<Self> {
        let (real, len) = (computed_in(problem.dtype), teams.split.entries as usize);
        let in_place = teams.split.parts == 1 && real == problem.dtype;
        let totals_start = if in_place { start } else { Contents::Unwritten };
        let part =
            || stream.allocate("partial sums", real, len * teams.split.parts as usize, start);
        Ok(Self {
            teams,
            totals: pair(count, || stream.allocate(GRADIENT, problem.dtype, len, totals_start))?,
            parts: pair(if in_place { 0 } else { count }, part)?,
        })
    }

    /// A side that is not needed gets no blocks.
    fn lend<'a>(&'a mut self, borrows: &Borrows<'a>) -> Result<LentSums> {
        if self.totals[0].is_none() {
            return Ok(LentSums::default());
        }
        let lend = |[first, second]: &'a mut Buffers| -> Result<Pair> {
            Ok(Pair { of: [borrows.write_optional(first)?, borrows.write_optional(second)?] })
        };
        let totals = lend(&mut self.totals)?;
        let parts = if self.parts[0].is_some() { lend(&mut self.parts)? } else { totals };
        let side =
            |Teams { split, blocks }| Side { split, parts, blocks: blocks as u32, unused: 0 };
        Ok(LentSums {
            summing: side(self.teams),
            merging: side(plan::merger(self.teams.split)),
            totals,
        })
    }
}
