//! Backward: a task owns some input channels, and with them every gradient entry that they have.
//!
//! No sum is shared between tasks, so there is no reduction across threads, and no order to vary.

mod flows;
mod kernel;
mod lanes;

use std::ops::Range;

use candle_core::{CpuStorage, Result, Storage};
use num_traits::Zero;

use super::block::{Channels, Strides};
use super::call::Call;
use super::memory::{Scratch, zeros};
use super::real::convert;
use super::simd::vectorised;
use super::sink::{Sink, allocate};
use super::source::Source;
use super::tiling::pieces;
use super::vector::Vector;
use crate::problem::{Gradients, Needs};
use flows::Flows;
use kernel::{BAND, Band, TASK_INPUTS, Totals};

const TASKS_PER_THREAD: usize = 4;
/// Outputs summed plainly before the input gradient is banked. It bounds the rounding error.
const BANK_EVERY: usize = 32 * BAND;

/// For `lower`, `upper`, `weight` and `bias`.
type Sinks<'a> = [Option<Sink<'a>>; 4];

pub(super) fn run<V: Vector>(
    call: &Call<V>,
    saved: &[V::Real],
    grad: &Source,
    needs: Needs,
) -> Result<Gradients> {
    let problem = call.problem;
    let (x_len, weight_len) = (problem.input_len(), problem.weight_len());
    let gradient =
        |needed: bool, len| needed.then(|| allocate("a gradient", problem.dtype, len)).transpose();
    let mut gradients: [Option<CpuStorage>; 4] = [
        gradient(needs.input, x_len)?,
        gradient(needs.input && problem.ends == 2, x_len)?,
        gradient(needs.weights, weight_len)?,
        gradient(needs.weights, weight_len)?,
    ];

    if x_len > 0 && weight_len > 0 {
        let flows = Flows::new(call, saved, grad)?;
        let wanted = if call.threads == 1 { 1 } else { TASKS_PER_THREAD * call.threads };
        let splits = wanted.div_ceil(problem.groups).max(problem.inputs.div_ceil(TASK_INPUTS));
        let task_inputs = problem.inputs.div_ceil(splits);
        let tasks = (0..problem.groups).flat_map(|group| {
            pieces(task_inputs, problem.inputs).map(move |inputs| (group, inputs))
        });
        let sinks = gradients.each_mut().map(|gradient| gradient.as_mut().map(Sink::new));
        call.for_each(tasks.collect(), |(group, inputs)| {
            run_task(call, &flows, needs, group, inputs, &sinks)
        })?;
    }
    let [lower, upper, weight, bias] = gradients.map(|gradient| gradient.map(Storage::Cpu));
    Ok(Gradients { lower, upper, weight, bias })
}

fn run_task<V: Vector>(
    call: &Call<V>,
    flows: &Flows<V>,
    needs: Needs,
    group: usize,
    inputs: Range<usize>,
    sinks: &Sinks,
) -> Result<()> {
    let problem = call.problem;
    let channels = Channels::in_group(group, problem.groups, problem.inputs, &inputs);
    let panel = inputs.len() * call.tiling.width();
    let mut scratch =
        Scratch::new([panel, panel, panel, panel, 2 * BAND * lanes::GROUP * V::LANES])?;
    let [stage, x, recent, banked, lanes] = scratch.buffers();
    // Summed over blocks in f64, so that a large batch costs no accuracy.
    let row_len = if needs.weights { 2 * inputs.len() } else { 0 };
    let blocks = call.tiling.blocks();
    let kept_rows = if blocks == 1 { BAND } else { problem.outputs };
    let mut grad_rows: Vec<f64> = zeros("the weights' gradients", kept_rows * row_len)?;
    let mut band_rows = Default::default();

    for number in 0..blocks {
        let block = call.tiling.block(number);
        let strides = Strides { tile: V::TILE, channel: block.tiles * V::TILE };
        let len = inputs.len() * strides.channel;
        let (x, recent, banked) = (&mut x[..len], &mut recent[..len], &mut banked[..len]);
        block.pack::<V>(
            call.isa,
            call.arguments.x.map(|end| (end, 0)),
            &channels,
            stage,
            (x, strides),
        );

        for rows in pieces(BAND, problem.outputs) {
            let band = Band {
                call,
                block: &block,
                first_channel: group * problem.outputs + rows.start,
                inputs: &inputs,
                flows: flows.rows(group, number, &rows),
                x,
            };
            let grad_rows =
                &mut grad_rows[rows.start % kept_rows * row_len..][..rows.len() * row_len];
            band.accumulate(
                needs,
                &mut band_rows,
                &mut Totals { x: recent, rows: grad_rows, lanes },
            );
            if number + 1 == blocks {
                let start = band.first_channel * problem.inputs + inputs.start;
                vectorised(
                    call.isa,
                    #[inline(always)]
                    || write_rows(call, grad_rows, (start, inputs.len()), &sinks[2..]),
                );
            }
            if needs.input && (rows.end % BANK_EVERY == 0 || rows.end == problem.outputs) {
                vectorised(
                    call.isa,
                    #[inline(always)]
                    || bank::<V>(call.isa, recent, banked),
                );
            }
        }

        if needs.input {
            let ends = block.unpack::<V>(call.isa, (banked, strides), inputs.len(), stage);
            for (sink, values) in sinks[..2].iter().flatten().zip(ends) {
                block.write::<V>(call.isa, values, &channels, (sink, 0));
            }
            recent.fill(V::Real::zero());
            banked.fill(V::Real::zero());
        }
    }

    Ok(())
}

/// Moves a band's `[row][weight or bias][input]` into the gradients, from element `start` on.
#[inline(always)]
fn write_rows<V: Vector>(
    call: &Call<V>,
    rows: &mut [f64],
    (start, len): (usize, usize),
    sinks: &[Option<Sink>],
) {
    let rounded = &mut [V::Real::zero(); TASK_INPUTS][..len];
    for (which, sink) in sinks.iter().flatten().enumerate() {
        let mut writer = sink.writer();
        for (k, both) in rows.chunks_exact(2 * len).enumerate() {
            convert(&both[which * len..], rounded);
            writer.write(start + k * call.problem.inputs, rounded);
        }
    }
    rows.fill(0.0);
}

/// Moves `recent` into `banked`, leaving behind what that rounds away.
#[inline(always)]
fn bank<V: Vector>(isa: V::Isa, recent: &mut [V::Real], banked: &mut [V::Real]) {
    let (zero, finite) = (V::constant(isa, 0.0), V::splat(isa, num_traits::Float::max_value()));
    for (recent, banked) in recent.chunks_exact_mut(V::LANES).zip(banked.chunks_exact_mut(V::LANES))
    {
        let (part, total) = (V::load(isa, recent), V::load(isa, banked));
        let next = total + part;
        next.store(banked);
        next.abs().if_at_most(finite, part - (next - total), zero).store(recent);
    }
}
