//! Rebuilds each term's share, and adds it to the gradients of its input, weight and bias.

use std::ops::Range;

use num_traits::Zero;

use super::flows::{self, FlowRows, Path};
use super::lanes::{GROUP, add_sums};
use crate::cpu::block::Block;
use crate::cpu::call::{Call, term};
use crate::cpu::careful::{Careful, product};
use crate::cpu::real::Real;
use crate::cpu::simd::vectorised;
use crate::cpu::vector::{Vector, tile};
use crate::problem::Needs;

/// Rows that take turns on a channel of `x` and of its gradient while those are in L1.
pub(super) const BAND: usize = 4;
/// The most input channels in a task: their tiles must fit L2.
pub(super) const TASK_INPUTS: usize = 64;

/// Up to [`BAND`] output channels against a task's input channels, over one block.
pub(super) struct Band<'a, V: Vector> {
    pub call: &'a Call<'a, V>,
    pub block: &'a Block,
    pub first_channel: usize,
    pub inputs: &'a Range<usize>,
    pub flows: FlowRows<'a, V::Real>,
    /// `[input][tile]`.
    pub x: &'a [V::Real],
}

/// What a [`Band`] adds to.
pub(super) struct Totals<'a, F> {
    /// Laid out like [`Band::x`].
    pub x: &'a mut [F],
    /// `[row][weight or bias][input]`; empty if they are not needed.
    pub rows: &'a mut [f64],
    /// Working memory: `[row][weight or bias][input of a group]` vectors.
    pub lanes: &'a mut [F],
}

#[derive(Clone, Copy)]
pub(super) struct Row<F> {
    weights: [F; TASK_INPUTS],
    biases: [F; TASK_INPUTS],
    flips: [u8; TASK_INPUTS],
}

impl<F: Real> Default for Row<F> {
    fn default() -> Self {
        let zeros = [F::zero(); TASK_INPUTS];
        Self { weights: zeros, biases: zeros, flips: [0; TASK_INPUTS] }
    }
}

impl<V: Vector> Band<'_, V> {
    /// `rows` is working memory.
    pub fn accumulate(
        &self,
        needs: Needs,
        rows: &mut [Row<V::Real>; BAND],
        totals: &mut Totals<V::Real>,
    ) {
        let (call, len) = (self.call, self.inputs.len());
        for (k, row) in rows.iter_mut().enumerate().take(self.flows.paths.len()) {
            let start = (self.first_channel + k) * call.problem.inputs + self.inputs.start;
            vectorised(
                call.isa,
                #[inline(always)]
                || {
                    call.arguments.weight.read(start, &mut row.weights[..len]);
                    call.arguments.bias.read(start, &mut row.biases[..len]);
                    call.arguments.prefetch_row(start + BAND * call.problem.inputs, len);
                    call.flips(&row.weights, &mut row.flips);
                },
            );
            if self.flows.paths[k] != Path::Vector {
                self.careful_lanes(k, row, totals);
            }
        }

        let kernel = match (call.is_scaled(), needs.input, needs.weights) {
            (false, true, true) => Self::vector_lanes::<false, false, true, true>,
            (false, true, false) => Self::vector_lanes::<false, false, true, false>,
            (false, false, _) => Self::vector_lanes::<false, false, false, true>,
            (true, true, true) => Self::vector_lanes::<false, true, true, true>,
            (true, true, false) => Self::vector_lanes::<false, true, true, false>,
            (true, false, _) => Self::vector_lanes::<false, true, false, true>,
        };
        kernel(self, rows, totals);
        if self.flows.paths.contains(&Path::Guarded) {
            self.vector_lanes::<true, true, true, true>(rows, totals);
        }
    }

    /// Runs the rows of [`Path::Vector`], or with `GUARDED`, and afterwards, those of
    /// [`Path::Guarded`].
    fn vector_lanes<
        const GUARDED: bool,
        const SCALED: bool,
        const INPUT: bool,
        const WEIGHTS: bool,
    >(
        &self,
        rows: &mut [Row<V::Real>; BAND],
        totals: &mut Totals<V::Real>,
    ) {
        let (call, len, width) = (self.call, self.inputs.len(), self.block.tiles * V::TILE);
        let (isa, row_len, flows) = (call.isa, call.saved_row(), self.flows);
        vectorised(
            isa,
            #[inline(always)]
            || {
                for biases in rows.iter_mut().flat_map(|row| row.biases.chunks_exact_mut(V::LANES))
                {
                    call.finite_bias(V::load(isa, biases)).store(biases);
                }
                let (scale, lanes) = (V::splat(isa, call.scale), &mut *totals.lanes);
                for (i, (x, grad_x)) in
                    self.x.chunks_exact(width).zip(totals.x.chunks_exact_mut(width)).enumerate()
                {
                    for (k, (path, row)) in flows.paths.iter().zip(&*rows).enumerate() {
                        let mut sums = [V::constant(isa, 0.0); 2];
                        if *path == if GUARDED { Path::Guarded } else { Path::Vector } {
                            let weight = (
                                V::splat(isa, row.weights[i]),
                                V::splat(isa, row.biases[i]),
                                row.flips[i],
                            );
                            let flows = &flows.values[k * row_len..][..2 * width];
                            sums = one_weight::<V, GUARDED, SCALED, INPUT>(
                                isa, scale, weight, x, flows, grad_x,
                            );
                        }
                        if WEIGHTS {
                            sums[0].store(&mut lanes[(2 * k * GROUP + i % GROUP) * V::LANES..]);
                            sums[1]
                                .store(&mut lanes[((2 * k + 1) * GROUP + i % GROUP) * V::LANES..]);
                        }
                    }
                    if WEIGHTS && ((i + 1) % GROUP == 0 || i + 1 == len) {
                        let groups = lanes.chunks_exact(GROUP * V::LANES);
                        for (vectors, row) in groups.zip(totals.rows.chunks_exact_mut(len)) {
                            add_sums::<V>(isa, vectors, &mut row[i - i % GROUP..]);
                        }
                    }
                }
            },
        );
    }

    #[cold]
    fn careful_lanes(&self, k: usize, row: &Row<V::Real>, totals: &mut Totals<V::Real>) {
        let (call, len, width) = (self.call, self.inputs.len(), self.block.tiles * V::TILE);
        for element in 0..width {
            let at = k * call.saved_row() + element / V::TILE * 2 * V::TILE + element % V::TILE;
            let (peak, negated_sum) = (self.flows.saved[at], self.flows.saved[at + V::TILE]);
            if negated_sum >= V::Real::zero() {
                continue;
            }
            let Some(lane) = self.block.lane(element) else { continue };
            let careful = Careful { problem: call.problem, side: lane.end };
            let gain = self.flows.values[at + V::TILE].wide();
            for i in 0..len {
                let read = i * width + (element ^ (usize::from(row.flips[i]) * V::TILE / 2));
                let power =
                    careful.power(careful.term(row.weights[i], self.x[read], row.biases[i]), peak);
                let flow = if power == 0.0 { 0.0 } else { gain * power };
                totals.x[read] += V::Real::of(product(flow, row.weights[i].wide()));
                if !totals.rows.is_empty() {
                    totals.rows[2 * k * len + i] += product(flow, self.x[read].wide());
                    totals.rows[(2 * k + 1) * len + i] += flow;
                }
            }
        }
    }
}

/// The hot loop: one weight against a block's columns. Returns the lanes of the weight's gradient
/// and of the bias's.
#[inline(always)]
fn one_weight<V: Vector, const GUARDED: bool, const SCALED: bool, const INPUT: bool>(
    isa: V::Isa,
    scale: V,
    (weight, bias, flip): (V, V, u8),
    x: &[V::Real],
    flows: &[V::Real],
    grad_x: &mut [V::Real],
) -> [V; 2] {
    let (exp2, zero) = (flows::exp2(isa, GUARDED), V::constant(isa, 0.0));
    let (mut grad_weight, mut grad_bias) = (zero, zero);
    let columns = x.chunks_exact(V::TILE).zip(grad_x.chunks_exact_mut(V::TILE));
    for ((x, grad_x), flows) in columns.zip(flows.chunks_exact(2 * V::TILE)) {
        let flow = tile!(|j| {
            let term = term(weight, V::load(isa, &x[V::flipped_start(j, flip)..]), bias);
            let z = exp2.reduce::<SCALED>(term, scale, V::load(isa, &flows[j * V::LANES..]));
            let (polynomial, power) = exp2.factors::<true>(z);
            let gain = V::load(isa, &flows[V::TILE + j * V::LANES..]);
            if GUARDED { polynomial * power * gain } else { polynomial * (power * gain) }
        });
        tile!(|j| {
            let end = V::flipped_start(j, flip);
            let (mut flow, mut x) = (flow[j], V::load(isa, &x[end..]));
            if GUARDED {
                let offset = V::load(isa, &flows[j * V::LANES..]);
                (flow, x) = (offset.if_at_most(zero, zero, flow), offset.if_at_most(zero, zero, x));
            }
            if INPUT {
                flow.mul_add(weight, V::load(isa, &grad_x[end..])).store(&mut grad_x[end..]);
            }
            grad_weight = flow.mul_add(x, grad_weight);
            grad_bias = grad_bias + flow;
        });
    }
    [grad_weight, grad_bias]
}
