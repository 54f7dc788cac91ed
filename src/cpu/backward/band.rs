//! The main backward kernel's loops: a few rows against a chunk of inputs, over one block.

use super::flow::Flows;
use super::horizontal::{GROUP, add_sums};
use crate::cpu::call::Call;
use crate::cpu::real::Real;
use crate::cpu::simd::vectorised;
use crate::cpu::vector::{StoredTile, Vector, tile};
use crate::problem::Needs;

/// Rows that take turns on a channel of `x` and of its gradient while those are in L1.
pub(super) const BAND: usize = 4;
/// The most inputs at once: their tiles must fit L2.
pub(super) const CHUNK: usize = 64;

pub(super) struct Band<'a, V: Vector> {
    pub call: &'a Call<'a, V>,
    pub tiles: usize,
    /// Where the first row's chunk starts in the weights.
    pub start: usize,
    pub rows: usize,
    pub inputs: usize,
    /// From the first row on.
    pub saved: &'a [V::Real],
    pub gains: &'a [V::Real],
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
    weights: [F; CHUNK],
    biases: [F; CHUNK],
    finite_biases: [F; CHUNK],
    flips: [u8; CHUNK],
}

impl<F: Real> Default for Row<F> {
    fn default() -> Self {
        let zeros = [F::zero(); CHUNK];
        Self { weights: zeros, biases: zeros, finite_biases: zeros, flips: [0; CHUNK] }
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
        let (call, len, rows) = (self.call, self.inputs, &mut rows[..self.rows]);
        let mut has_two_pass = false;
        vectorised(
            call.isa,
            #[inline(always)]
            || {
                for (k, row) in rows.iter_mut().enumerate() {
                    let start = self.start + k * call.problem.inputs;
                    call.arguments.weight.read(start, &mut row.weights[..len]);
                    call.arguments.bias.read(start, &mut row.biases[..len]);
                    call.arguments.prefetch_row(start + BAND * call.problem.inputs, len);
                    call.flips(&row.weights, &mut row.flips);
                    for at in (0..CHUNK).step_by(V::LANES) {
                        let bias = call.finite_bias(V::load(call.isa, &row.biases[at..]));
                        bias.store(&mut row.finite_biases[at..]);
                    }
                    let saved = self.saved[k * call.saved_row()..].chunks_exact(2 * V::TILE);
                    has_two_pass |= saved.take(self.tiles).any(Call::<V>::took_two_passes);
                }
            },
        );
        let kernel = match (call.is_scaled(), needs.input, needs.weights) {
            _ if has_two_pass => Self::kernel::<true, true, true, true>,
            (false, true, true) => Self::kernel::<false, false, true, true>,
            (false, true, false) => Self::kernel::<false, false, true, false>,
            (false, false, _) => Self::kernel::<false, false, false, true>,
            (true, true, true) => Self::kernel::<false, true, true, true>,
            (true, true, false) => Self::kernel::<false, true, true, false>,
            (true, false, _) => Self::kernel::<false, true, false, true>,
        };
        kernel(self, rows, totals);
    }

    /// With `MIXED`, any tile may have taken two passes.
    fn kernel<const MIXED: bool, const SCALED: bool, const INPUT: bool, const WEIGHTS: bool>(
        &self,
        rows: &[Row<V::Real>],
        totals: &mut Totals<V::Real>,
    ) {
        let (call, len, tiles) = (self.call, self.inputs.min(CHUNK), self.tiles);
        let (isa, row_tiles) = (call.isa, call.tiling.tiles);
        vectorised(
            isa,
            #[inline(always)]
            || {
                let (flows, lanes) =
                    (Flows::new(call), &mut V::vectors_mut(totals.lanes)[..2 * BAND * GROUP]);
                let (x, grad_x) = (V::tiles(self.x), V::tiles_mut(totals.x));
                let saved = V::tiles(&self.saved[..rows.len() * call.saved_row()]).as_chunks().0;
                let gains = V::tiles(&self.gains[..rows.len() * row_tiles * V::TILE]);
                for i in 0..len {
                    let (x, grad_x) = (&x[i * tiles..][..tiles], &mut grad_x[i * tiles..][..tiles]);
                    for (k, row) in rows.iter().enumerate() {
                        let (saved, gains) =
                            (&saved[k * row_tiles..][..tiles], &gains[k * row_tiles..][..tiles]);
                        let sums = one_weight::<V, MIXED, SCALED, INPUT>(
                            isa,
                            flows,
                            (row, i),
                            (saved, gains),
                            x,
                            grad_x,
                        );
                        if WEIGHTS {
                            lanes[2 * k * GROUP + i % GROUP] = sums[0].stored();
                            lanes[(2 * k + 1) * GROUP + i % GROUP] = sums[1].stored();
                        }
                    }
                    if WEIGHTS && ((i + 1) % GROUP == 0 || i + 1 == len) {
                        let groups = lanes.as_chunks().0.iter();
                        for (vectors, row) in groups.zip(totals.rows.chunks_exact_mut(len)) {
                            add_sums::<V>(isa, vectors, &mut row[i - i % GROUP..]);
                        }
                    }
                }
            },
        );
    }
}

/// The hot loop: one weight against a block's columns. Returns the lanes of the weight's gradient
/// and of the bias's.
#[inline(always)]
fn one_weight<V: Vector, const MIXED: bool, const SCALED: bool, const INPUT: bool>(
    isa: V::Isa,
    flows: Flows<V>,
    (row, i): (&Row<V::Real>, usize),
    (saved, gains): (&[[StoredTile<V>; 2]], &[StoredTile<V>]),
    x: &[StoredTile<V>],
    grad_x: &mut [StoredTile<V>],
) -> [V; 2] {
    let (weight, flip) = (V::splat(isa, row.weights[i]), row.flips[i]);
    let (bias, finite_bias) = (V::splat(isa, row.biases[i]), V::splat(isa, row.finite_biases[i]));
    // Two chains, since one would wait on its own latency.
    let (mut grad_weight, mut grad_bias) = ([V::constant(isa, 0.0); 2], V::constant(isa, 0.0));
    for at in 0..x.len() {
        let x = V::read_tile(isa, &x[at], flip);
        let (offsets, gains) =
            (V::read_tile(isa, &saved[at][0], 0), V::read_tile(isa, &gains[at], 0));
        let flow = if MIXED && Call::<V>::took_two_passes(bytemuck::cast_slice(&saved[at])) {
            tile!(|j| flows.two_pass([weight, x[j], bias], j / 2, offsets[j], gains[j]))
        } else {
            tile!(|j| flows.single_pass::<SCALED>(
                [weight, x[j], finite_bias],
                offsets[j],
                gains[j]
            ))
        };
        tile!(|j| {
            if INPUT {
                let total = &mut grad_x[at][usize::from(flip & 1) ^ (j / 2)][j % 2];
                *total = flows.add::<MIXED>(V::read(isa, total), flow[j], weight).stored();
            }
            grad_weight[j % 2] = flows.add::<MIXED>(grad_weight[j % 2], flow[j], x[j]);
            grad_bias = grad_bias + flow[j];
        });
    }
    [grad_weight[0] + grad_weight[1], grad_bias]
}
