//! Turns a task's sums into outputs: the logarithm, the careful path, and the bounds' last rounding.

use candle_core::Result;
use num_traits::Float;

use super::{Task, running};
use crate::cpu::block::{Channels, Strides};
use crate::cpu::call::Call;
use crate::cpu::careful::{Careful, Outcome};
use crate::cpu::exp2::log2_mantissa;
use crate::cpu::memory::Scratch;
use crate::cpu::real::Real;
use crate::cpu::simd::vectorised;
use crate::cpu::sink::Sink;
use crate::cpu::tiling::pieces;
use crate::cpu::vector::Vector;
use crate::problem::Problem;
use crate::rounding::{Direction, Format};

/// Rows finished together: enough for long runs in the output, few enough to stay in the cache.
const BAND: usize = 64;

pub(super) fn write<V: Vector>(
    call: &Call<V>,
    task: &Task,
    sums: &[V::Real],
    mut saved: Option<&mut [V::Real]>,
    sink: &Sink,
) -> Result<()> {
    let (problem, block) = (call.problem, &task.block);
    let width = block.tiles * V::TILE;
    let band_len = BAND.min(task.rows.len()) * width;
    let mut scratch = Scratch::new([band_len, band_len, call.saved_row()])?;
    let [outputs, stage, unsaved] = scratch.buffers();

    for band in pieces(BAND, task.rows.len()) {
        for (row, outputs) in band.clone().zip(outputs.chunks_exact_mut(width)) {
            let sums = &sums[row * block.tiles * running::len::<V>()..];
            let saved = match &mut saved {
                Some(saved) => &mut saved[row * call.saved_row()..],
                None => &mut *unsaved,
            };
            if !vectorised(
                call.isa,
                #[inline(always)]
                || take_logarithms(call, sums, outputs, saved),
            ) {
                redo_carefully(call, task, row, outputs, saved);
            }
        }

        let strides = Strides { tile: V::TILE, channel: width };
        let [lower, upper] = block.unpack::<V>(call.isa, (outputs, strides), band.len(), stage);
        if problem.options.outward {
            widen(problem, lower, Direction::Down);
            widen(problem, upper, Direction::Up);
        } else {
            restore_order(problem, lower, upper);
        }
        let rows = task.rows.start + band.start..task.rows.start + band.end;
        let channels = Channels::in_group(task.group, problem.groups, problem.outputs, &rows);
        for (end, values) in [lower, upper].iter().enumerate().take(problem.ends) {
            block.write::<V>(call.isa, values, &channels, (sink, end * problem.output_len()));
        }
    }
    Ok(())
}

/// Fills one row of `outputs` and of `saved`. Returns whether every shift is within the limit.
#[inline(always)]
fn take_logarithms<V: Vector>(
    call: &Call<V>,
    sums: &[V::Real],
    outputs: &mut [V::Real],
    saved: &mut [V::Real],
) -> bool {
    let isa = call.isa;
    let temperature = V::constant(isa, call.problem.options.temperature);
    let mut largest = V::constant(isa, 0.0);
    let tiles = sums.chunks_exact(running::len::<V>()).zip(saved.chunks_exact_mut(2 * V::TILE));
    for (outputs, (sums, saved)) in outputs.chunks_exact_mut(V::TILE).zip(tiles) {
        for j in 0..4 {
            let (shift, mantissa) = running::normalised::<V>(isa, sums, j);
            (temperature * (shift + log2_mantissa(isa, mantissa)))
                .store(&mut outputs[j * V::LANES..]);
            shift.store(&mut saved[j * V::LANES..]);
            mantissa.store(&mut saved[V::TILE + j * V::LANES..]);
            largest = largest.max(shift.abs());
        }
    }
    largest.largest().wide() <= V::Real::TERM_LIMIT
}

/// Replaces the outputs whose shift is past the limit.
#[cold]
fn redo_carefully<V: Vector>(
    call: &Call<V>,
    task: &Task,
    row: usize,
    outputs: &mut [V::Real],
    saved: &mut [V::Real],
) {
    let (problem, channel) = (call.problem, task.channel(call, row));
    let mask = V::Real::of(f64::NEG_INFINITY * problem.options.temperature);
    let weights = channel * problem.inputs..(channel + 1) * problem.inputs;
    let all_masked = weights.into_iter().all(|at| call.arguments.bias.get::<V::Real>(at) == mask);

    for (element, output) in outputs.iter_mut().enumerate() {
        let at = element / V::TILE * 2 * V::TILE + element % V::TILE;
        let shift = saved[at];
        if shift.abs().wide() <= V::Real::TERM_LIMIT {
            continue;
        }
        let outcome = match task.block.lane(element) {
            // A finite shift says that the kernels met no NaN, which would win over the mask.
            Some(lane) if !(all_masked && shift.is_finite()) => {
                Careful { problem, side: lane.end }.forward(call.arguments, channel, lane)
            }
            _ => Outcome::infinite(mask),
        };
        (*output, saved[at], saved[at + V::TILE]) =
            (outcome.output, outcome.peak, outcome.negated_sum);
    }
}

/// Rounding can leave a lower bound just above its upper bound. Only a gap of that size is closed,
/// so that an input with its ends out of order still shows in the output.
fn restore_order<F: Real>(problem: &Problem, lower: &mut [F], upper: &[F]) {
    let absolute = F::of(1024.0 * F::epsilon().wide() * problem.options.temperature.abs());
    let relative = F::of(8.0) * F::epsilon();
    for (lower, &upper) in lower.iter_mut().zip(upper) {
        let gap = *lower - upper;
        let is_rounding =
            (gap > F::zero()) & (gap <= absolute + relative * upper.abs()) & upper.is_finite();
        *lower = if is_rounding { upper } else { *lower };
    }
}

/// Moves each bound outward by more than its rounding error; `docs/rounding.md` has the proof.
fn widen<F: Real>(problem: &Problem, bounds: &mut [F], direction: Direction) {
    let sign = if direction == Direction::Up { 1.0 } else { -1.0 };
    let roundoff = sign * Format::of(F::DTYPE).unit_roundoff();
    let depth = 1.0 + (problem.inputs.max(1) as f64).log2();
    let absolute = F::of(512.0 * roundoff * depth * problem.options.temperature.abs());
    let relative = F::of(16.0 * roundoff);
    for bound in bounds.iter_mut() {
        let widened = *bound + (absolute + relative * bound.abs());
        *bound = if bound.is_finite() { widened } else { *bound };
    }
    if problem.dtype != F::DTYPE {
        let format = Format::of(problem.dtype);
        bounds.iter_mut().for_each(|bound| *bound = F::of(format.round(bound.wide(), direction)));
    }
}
