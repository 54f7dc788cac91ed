//! The main backward kernel's loops: a few rows against a chunk of inputs, over one block.

use super::flow::Flows;
use super::horizontal::{GROUP, add_sums};
use crate::cpu::call::Call;
use crate::cpu::real::Real;
use crate::cpu::simd::vectorised;
use crate::cpu::vector::{StoredTile, Vector};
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
        // As many rows at once as leave the accumulators in registers.
        let kernel = if has_two_pass {
            Self::kernel::<1, true, true, true, true>
        } else if self.rows < BAND {
            Self::kernel::<1, false, true, true, true>
        } else if const { size_of::<V::Stored>() == 64 } {
            self.kernel_for::<4>(needs)
        } else if const { size_of::<V::Stored>() == 32 } {
            // AVX2 has only 16 registers.
            self.kernel_for::<1>(needs)
        } else {
            self.kernel_for::<2>(needs)
        };
        kernel(self, rows, totals);
    }

    fn kernel_for<const ROWS: usize>(&self, needs: Needs) -> Kernel<Self, V::Real> {
        match (self.call.is_scaled(), needs.input, needs.weights) {
            (false, true, true) => Self::kernel::<ROWS, false, false, true, true>,
            (false, true, false) => Self::kernel::<ROWS, false, false, true, false>,
            (false, false, _) => Self::kernel::<ROWS, false, false, false, true>,
            (true, true, true) => Self::kernel::<ROWS, false, true, true, true>,
            (true, true, false) => Self::kernel::<ROWS, false, true, true, false>,
            (true, false, _) => Self::kernel::<ROWS, false, true, false, true>,
        }
    }

    /// Takes `ROWS` rows at once. With `MIXED`, any tile may have taken two passes.
    fn kernel<
        const ROWS: usize,
        const MIXED: bool,
        const SCALED: bool,
        const INPUT: bool,
        const WEIGHTS: bool,
    >(
        &self,
        rows: &[Row<V::Real>],
        totals: &mut Totals<V::Real>,
    ) {
        let (call, isa) = (self.call, self.call.isa);
        vectorised(
            isa,
            #[inline(always)]
            || {
                let (len, tiles, row_tiles) =
                    (self.inputs.min(CHUNK), self.tiles, call.tiling.tiles);
                let lanes =
                    &mut V::vectors_mut(totals.lanes).as_chunks_mut::<GROUP>().0[..2 * BAND];
                let (x, grad_x) = (V::tiles(self.x), V::tiles_mut(totals.x));
                let saved = V::tiles(&self.saved[..rows.len() * call.saved_row()]).as_chunks().0;
                let gains = V::tiles(&self.gains[..rows.len() * row_tiles * V::TILE]);
                let mut outputs: [Outputs<V>; BAND] = [(&[], &[]); BAND];
                for (k, outputs) in outputs.iter_mut().enumerate().take(rows.len()) {
                    *outputs = (&saved[k * row_tiles..][..tiles], &gains[k * row_tiles..][..tiles]);
                }
                let flows = Flows::new(call);
                for i in 0..len {
                    let (x, grad_x) = (&x[i * tiles..][..tiles], &mut grad_x[i * tiles..][..tiles]);
                    for (number, rows) in rows.as_chunks::<ROWS>().0.iter().enumerate() {
                        let outputs = &outputs.as_chunks::<ROWS>().0[number];
                        let sums = one_input::<V, ROWS, MIXED, SCALED, INPUT>(
                            isa,
                            flows,
                            (rows, i),
                            outputs,
                            x,
                            grad_x,
                        );
                        for (k, sums) in sums.iter().enumerate().filter(|_| WEIGHTS) {
                            lanes[2 * (number * ROWS + k)][i % GROUP] = sums[0].stored();
                            lanes[2 * (number * ROWS + k) + 1][i % GROUP] = sums[1].stored();
                        }
                    }
                    if WEIGHTS && ((i + 1) % GROUP == 0 || i + 1 == len) {
                        for (vectors, row) in lanes.iter().zip(totals.rows.chunks_exact_mut(len)) {
                            add_sums::<V>(isa, vectors, &mut row[i - i % GROUP..]);
                        }
                    }
                }
            },
        );
    }
}

type Kernel<B, F> = fn(&B, &[Row<F>], &mut Totals<F>);

/// For each tile of a row, what forward saved, and the gains.
type Outputs<'a, V> = (&'a [[StoredTile<V>; 2]], &'a [StoredTile<V>]);

/// The hot loop: input `i` of a block's columns against `ROWS` weights. A vector of `x` and of its
/// gradient stays in registers, and each weight's sign picks the bound that read it. Returns the lanes
/// of each weight's gradient and of its bias's.
#[inline(always)]
fn one_input<
    V: Vector,
    const ROWS: usize,
    const MIXED: bool,
    const SCALED: bool,
    const INPUT: bool,
>(
    isa: V::Isa,
    flows: Flows<V>,
    (rows, i): (&[Row<V::Real>; ROWS], usize),
    outputs: &[Outputs<V>; ROWS],
    x: &[StoredTile<V>],
    grad_x: &mut [StoredTile<V>],
) -> [[V; 2]; ROWS] {
    let mut sums = [[V::constant(isa, 0.0); 2]; ROWS];
    let (mut outputs, mut parameters, mut flips) = (*outputs, sums, [0; ROWS]);
    for k in 0..ROWS {
        outputs[k] = (&outputs[k].0[..x.len()], &outputs[k].1[..x.len()]);
        parameters[k] =
            [V::splat(isa, rows[k].weights[i]), V::splat(isa, rows[k].finite_biases[i])];
        flips[k] = usize::from(rows[k].flips[i] & 1);
    }
    for end in 0..2 {
        for at in 0..x.len() {
            let x = [V::read(isa, &x[at][end][0]), V::read(isa, &x[at][end][1])];
            let mut totals = [V::read(isa, &grad_x[at][end][0]), V::read(isa, &grad_x[at][end][1])];
            for k in 0..ROWS {
                let (side, [weight, finite_bias]) = (end ^ flips[k], parameters[k]);
                let (saved, gains) = (&outputs[k].0[at], &outputs[k].1[at][side]);
                let is_two_pass = MIXED && Call::<V>::took_two_passes(bytemuck::cast_slice(saved));
                for j in 0..2 {
                    let (offset, gain) =
                        (V::read(isa, &saved[0][side][j]), V::read(isa, &gains[j]));
                    let flow = match is_two_pass {
                        true => flows.two_pass(
                            [weight, x[j], V::splat(isa, rows[k].biases[i])],
                            side,
                            offset,
                            gain,
                        ),
                        false => {
                            flows.single_pass::<SCALED>([weight, x[j], finite_bias], offset, gain)
                        }
                    };
                    totals[j] = flows.add::<MIXED>(totals[j], flow, weight);
                    sums[k] = [flows.add::<MIXED>(sums[k][0], flow, x[j]), sums[k][1] + flow];
                }
            }
            if INPUT {
                grad_x[at][end] = [totals[0].stored(), totals[1].stored()];
            }
        }
    }
    sums
}
