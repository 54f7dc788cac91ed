//! Backward: one launch. If the plan splits a gradient's sums, one before it zeros what atomics will
//! add to, and one after it adds up the parts.

use candle_core::{Result, Storage, Tensor};

use super::arguments::{
    self, BackwardGrid, BackwardSources, GradientSums, GradientTargets, computed_in,
};
use super::kernels::{BACKWARD_DIRECT, BACKWARD_MERGE, ZERO, backward_tiles, grid};
use super::operands::{contiguous, describe, row_major_copy};
use super::plan::{self, BackwardKernel, LaneGroups, Parts};
use crate::cuda::driver::{Address, Borrows, Contents, Grid, Stream};
use crate::problem::{Gradients, Needs, Operands, Problem, untracked};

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
    if problem.output_len() == 0 || problem.inputs == 0 {
        let [inputs, weights] = [0, 1].map(|k| {
            buffers(wanted[k], || {
                stream.allocate(GRADIENT, problem.dtype, lens[k], Contents::Zeros)
            })
        });
        return Ok(gradients(inputs?, weights?));
    }

    let real = computed_in(problem.dtype);
    let plan = plan::backward(&stream, problem, needs)?;
    let mut inputs = Workspace::new(&stream, problem, wanted[0], lens[0], plan.inputs)?;
    let mut weights = Workspace::new(&stream, problem, wanted[1], lens[1], plan.weights)?;
    // A launch for one tap needs that tap's weights side by side.
    let taps = plan.separate_taps();
    let [outputs, channels] = [problem.channels_out(), problem.inputs / taps];
    let by_tap = |of: &Tensor| match taps {
        1 => Ok(of.clone()),
        _ => contiguous(&stream, of)?.reshape((outputs, channels, taps))?.t(),
    };
    let (weight, bias) = (by_tap(&operands.weight)?, by_tap(&operands.bias)?);
    {
        let borrows = stream.borrows();
        let p =
            describe(&stream, &borrows, problem, &Operands { weight, bias, ..operands.clone() })?;
        let sources = BackwardSources {
            saved: borrows.read_tensor(saved)?,
            incoming: borrows.read_tensor(grad)?,
        };
        let (x, w) = (inputs.lend(&borrows)?, weights.lend(&borrows)?);
        let both = |x: GradientSums, w: GradientSums| grid((x.blocks + w.blocks) as usize);

        // SAFETY: the buffers have the sizes that the plan and `p` give the kernels.
        unsafe {
            let (zeroing, buffers) = zeroing([&x, &w], real.size_in_bytes());
            stream.launch(&ZERO, zeroing, (buffers,))?;
            match plan.kernel {
                BackwardKernel::Tiles { tile, grid, blocks } => {
                    for tap in 0..grid.taps {
                        let grid = BackwardGrid { tap, ..grid };
                        let arguments = (p, grid, sources, x.targets(), w.targets());
                        stream.launch(&backward_tiles(tile), tile.grid(blocks), arguments)?;
                    }
                }
                BackwardKernel::Direct { inputs, weights } => {
                    let (x, w) = (x.sums(inputs), w.sums(weights));
                    stream.launch(&BACKWARD_DIRECT.of(real), both(x, w), (p, sources, x, w))?;
                }
            }
            let (x, w) = (x.merging(), w.merging());
            stream.launch(&BACKWARD_MERGE.of(real), both(x, w), (p, x, w))?;
        }
    }
    let by_channel = |gradient| match taps {
        1 => Ok(gradient),
        _ => row_major_copy(&stream, &untracked(gradient, (outputs, taps, channels)).t()?),
    };
    let [weight, bias] = weights.totals.map(|gradient| gradient.map(by_channel).transpose());
    Ok(gradients(inputs.totals, [weight?, bias?]))
}

const GRADIENT: &str = "a gradient";

/// Up to two buffers, for the ends of `x` or for the weight and the bias.
type Buffers = [Option<Storage>; 2];

fn buffers(count: usize, allocate: impl Fn() -> Result<Storage>) -> Result<Buffers> {
    Ok([(count > 0).then(&allocate).transpose()?, (count > 1).then(&allocate).transpose()?])
}

fn gradients([lower, upper]: Buffers, [weight, bias]: Buffers) -> Gradients {
    Gradients { lower, upper, weight, bias }
}

/// The memory for the gradients of the inputs, or for those of the weights.
struct Workspace {
    len: usize,
    layout: Parts,
    totals: Buffers,
    /// Empty where the kernel writes the totals itself.
    parts: Buffers,
}

/// A [`Workspace`] as addresses, which are null for a gradient that is not wanted.
struct Lent {
    len: usize,
    layout: Parts,
    totals: [Address; 2],
    parts: [Address; 2],
}

impl Workspace {
    fn new(
        stream: &Stream,
        problem: &Problem,
        count: usize,
        len: usize,
        layout: Parts,
    ) -> Result<Self> {
        let real = computed_in(problem.dtype);
        let part =
            || stream.allocate("partial sums", real, len * layout.count, Contents::Unwritten);
        Ok(Self {
            len,
            layout,
            totals: buffers(count, || {
                stream.allocate(GRADIENT, problem.dtype, len, Contents::Unwritten)
            })?,
            parts: buffers(if layout.needs_merging { count } else { 0 }, part)?,
        })
    }

    fn lend<'a>(&'a mut self, borrows: &Borrows<'a>) -> Result<Lent> {
        let lend = |[first, second]: &'a mut Buffers| -> Result<[Address; 2]> {
            Ok([borrows.write_optional(first)?, borrows.write_optional(second)?])
        };
        let totals = lend(&mut self.totals)?;
        let parts = if self.layout.needs_merging { lend(&mut self.parts)? } else { totals };
        Ok(Lent { len: self.len, layout: self.layout, totals, parts })
    }
}

/// The launch that zeros whichever parts are added to. Its grid is empty if there are none.
fn zeroing(gradients: [&Lent; 2], element_bytes: usize) -> (Grid, arguments::Buffers) {
    let of: [Address; 4] = std::array::from_fn(|k| gradients[k / 2].parts[k % 2]);
    let words: [usize; 4] = std::array::from_fn(|k| {
        let Lent { len, layout, .. } = *gradients[k / 2];
        let is_added_to = of[k] != 0 && layout.splits_per_part > 0;
        if is_added_to { len * layout.count * element_bytes / 4 } else { 0 }
    });
    let longest = words.into_iter().max().unwrap_or(0);
    let buffers = arguments::Buffers { of, words: words.map(|words| words as u64) };
    (Grid::covering(longest.div_ceil(4), 256), buffers)
}

impl Lent {
    fn targets(&self) -> GradientTargets {
        let splits_per_part = self.layout.splits_per_part as u32;
        GradientTargets { of: self.parts, entries: self.len as u32, splits_per_part }
    }

    /// A gradient that is not wanted gets no blocks.
    fn sums(&self, LaneGroups { split, blocks }: LaneGroups) -> GradientSums {
        let blocks = if self.totals[0] == 0 { 0 } else { blocks as u64 };
        GradientSums { split, parts: self.parts, totals: self.totals, blocks }
    }

    fn merging(&self) -> GradientSums {
        let entries = if self.layout.needs_merging { self.len } else { 0 };
        self.sums(LaneGroups::merging(entries, self.layout.count))
    }
}
