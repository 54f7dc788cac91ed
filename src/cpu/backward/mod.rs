//! Backward. A term's *flow* is its share of its output times that output's incoming gradient. It is
//! the bias's gradient, and times `x` or the weight it is the other's.
//!
//! Which numbers are added, and in what order, depends on the shape alone and never on the threads.

mod band;
mod columns;
mod flow;
mod gains;
mod gradient;
mod horizontal;
mod planar;
mod rows;

use std::ops::Range;

use candle_core::Result;
use num_traits::Zero;

use super::call::Call;
use super::simd::vectorised;
use super::sink::Sink;
use super::source::Source;
use super::vector::Vector;
use crate::problem::{Gradients, Needs, Problem};
use gradient::Gradient;

/// The most weights in all slabs' parts together.
const MOST_PARTIAL_SUMS: usize = 1 << 19;

/// How many slabs of samples may each have their own part of the weights' gradients.
fn most_slabs(problem: &Problem) -> usize {
    (MOST_PARTIAL_SUMS / problem.weight_len()).max(1)
}

/// What every task of a backward pass reads and writes.
struct Pass<'a, V: Vector> {
    call: &'a Call<'a, V>,
    needs: Needs,
    /// See [`Call::saved_row`].
    saved: &'a [V::Real],
    grad: &'a Source<'a>,
    /// For each end of `x`.
    x_sinks: [Option<Sink<'a>>; 2],
    /// For the weight and the bias.
    row_sinks: [Option<Sink<'a>>; 2],
}

impl<V: Vector> Pass<'_, V> {
    /// Moves `images`, `[end][sample][element]`, into the input's gradients, from each sample's element
    /// `start` on. It leaves zeros.
    fn write_images(&self, samples: Range<usize>, start: usize, images: &mut [V::Real]) {
        let problem = self.call.problem;
        let sample_len = problem.input_len() / problem.batch;
        let len = images.len() / problem.ends / samples.len();
        vectorised(
            self.call.isa,
            #[inline(always)]
            || {
                for (end, sink) in self.x_sinks.iter().flatten().enumerate() {
                    for (k, sample) in samples.clone().enumerate() {
                        let run = &images[(end * samples.len() + k) * len..][..len];
                        sink.writer().write(sample * sample_len + start, run);
                    }
                }
            },
        );
        images.fill(V::Real::zero());
    }
}

pub(super) fn run<V: Vector>(
    call: &Call<V>,
    saved: &[V::Real],
    grad: &Source,
    needs: Needs,
) -> Result<Gradients> {
    let problem = call.problem;
    let has_terms = problem.output_len() > 0 && problem.inputs > 0;
    let (x_parts, row_parts) = match call.planes {
        _ if !has_terms => (1, 1),
        Some(_) => (1, planar::slabs(problem)),
        None if call.runs_along_rows() => (rows::slabs(problem), 1),
        None => (1, columns::slabs(call)),
    };
    let gradient =
        |needed: bool, len, parts| needed.then(|| Gradient::new(call, len, parts)).transpose();
    let mut gradients = [
        gradient(needs.input, problem.input_len(), x_parts)?,
        gradient(needs.input && problem.ends == 2, problem.input_len(), x_parts)?,
        gradient(needs.weights, problem.weight_len(), row_parts)?,
        gradient(needs.weights, problem.weight_len(), row_parts)?,
    ];
    if has_terms {
        let [lower, upper, weight, bias] =
            gradients.each_mut().map(|gradient| gradient.as_mut().map(Gradient::sink));
        let pass =
            Pass { call, needs, saved, grad, x_sinks: [lower, upper], row_sinks: [weight, bias] };
        match &call.planes {
            Some(planes) => planar::run(&pass, planes),
            None if call.runs_along_rows() => rows::run(&pass),
            None => columns::run(&pass),
        }?;
    }
    let [lower, upper, weight, bias] =
        gradients.map(|gradient| gradient.map(|gradient| gradient.finish(call)).transpose());
    Ok(Gradients { lower: lower?, upper: upper?, weight: weight?, bias: bias? })
}
