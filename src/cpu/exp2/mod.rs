//! The vector exponential and logarithm.

#[cfg(test)]
mod tests;

use super::real::Real;
use super::vector::Vector;

/// `2^(j/16)` for each `j`, to the nearest f32.
const SIXTEENTHS: [f32; 16] = [
    1.0,
    1.0442738,
    1.0905077,
    1.1387886,
    1.1892071,
    1.2418578,
    1.2968396,
    1.3542555,
    std::f32::consts::SQRT_2,
    1.4768261,
    1.5422108,
    1.6104903,
    1.6817928,
    1.7562522,
    1.8340081,
    1.9152066,
];
/// What [`Vector::power_with_table`] must add to make those, as bits.
const TABLE: [u32; 16] = {
    let (mut table, mut j) = ([0; 16], 0);
    while j < 16 {
        table[j] = SIXTEENTHS[j].to_bits().wrapping_sub(1f32.to_bits() + ((j as u32) << 19));
        j += 1;
    }
    table
};
/// Minimax for `2^f` on `|f| ≤ 1/32`, exact at 0; the relative error stays under 7e-7.
const AFTER_TABLE: &[f64] = &[1.0, 0.693_187_8, 0.240_234_3];

/// Computes `2^(z − shift)` for a whole-number `shift`, as the product of two factors.
///
/// Adding a large constant rounds `z` to an integer. The shift is folded into that constant, so it
/// costs no instruction and adds no rounding error. `|z|` and `|shift|` must be under
/// `8 · TERM_LIMIT`, and the result must not overflow.
///
/// A vector of 16 lanes can hold a table. It rounds `z` to a sixteenth, and so trades two
/// multiply-adds for a permute and an integer add, which more pipes can do.
#[derive(Clone, Copy)]
pub(super) struct Exp2<V: Vector> {
    isa: V::Isa,
    /// Results under about `2^(cutoff − EXPONENT_BIAS + 1)` become 0 before they can be subnormal,
    /// which some processors are slow at.
    cutoff: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Reduced<V> {
    /// About `z − shift`, plus the [`Exp2::offset`] of 0.
    pub rounded: V,
    fraction: V,
}

impl<V: Vector> Exp2<V> {
    pub const HAS_TABLE: bool = V::LANES == TABLE.len();
    const ROUNDER: f64 = V::Real::ROUNDER / if Self::HAS_TABLE { 16.0 } else { 1.0 };

    #[inline(always)]
    pub fn new(isa: V::Isa, cutoff: u32) -> Self {
        Self { isa, cutoff }
    }

    /// Backward's, for which a share under 2^−62 is 0. That leaves a gradient room before it is
    /// subnormal.
    #[inline(always)]
    pub fn for_shares(isa: V::Isa) -> Self {
        Self::new(isa, 64)
    }

    /// Without a table, the polynomial is scaled by `2^lift` and the other factor by `2^−lift`, so
    /// that the second's exponent field reaches 0 at the cutoff. With one, a mask does that.
    #[inline(always)]
    fn lift(self) -> u32 {
        if Self::HAS_TABLE { 0 } else { self.cutoff }
    }

    /// The form of `shift` that [`reduce`](Self::reduce) takes.
    #[inline(always)]
    pub fn offset(self, shift: V) -> V {
        let bias = V::Real::EXPONENT_BIAS - f64::from(self.lift());
        V::constant(self.isa, Self::ROUNDER + bias) - shift
    }

    /// Takes `z = term · scale` apart, or without `SCALED` just `term`. The product is never
    /// rounded, and costs no instruction.
    #[inline(always)]
    pub fn reduce<const SCALED: bool>(self, term: V, scale: V, offset: V) -> Reduced<V> {
        let rounded = if SCALED { term.fused(scale, offset) } else { term + offset };
        if Self::HAS_TABLE
            && !SCALED
            && let Some(fraction) = term.sixteenths_remainder()
        {
            return Reduced { rounded, fraction };
        }
        let negated = offset - rounded;
        Reduced {
            rounded,
            fraction: if SCALED { term.fused(scale, negated) } else { term + negated },
        }
    }

    /// Without `UNDERFLOWS`, no result may be small enough to become 0, which saves an instruction.
    #[inline(always)]
    fn factors<const UNDERFLOWS: bool>(self, Reduced { rounded, fraction }: Reduced<V>) -> (V, V) {
        let coefficients = if Self::HAS_TABLE { AFTER_TABLE } else { V::Real::EXP2 };
        let lift = (1u128 << self.lift()) as f64;
        let degree = coefficients.len() - 1;
        let mut polynomial = V::constant(self.isa, coefficients[degree] * lift);
        for coefficient in coefficients[..degree].iter().rev() {
            polynomial = polynomial.mul_add(fraction, V::constant(self.isa, coefficient * lift));
        }
        (polynomial, self.power::<UNDERFLOWS>(rounded))
    }

    #[inline(always)]
    fn power<const UNDERFLOWS: bool>(self, rounded: V) -> V {
        if !Self::HAS_TABLE {
            let floor = V::constant(self.isa, Self::ROUNDER);
            return if UNDERFLOWS { rounded.max_with_positive(floor) } else { rounded }
                .power_of_two();
        }
        rounded.power_with_table(V::load(self.isa, bytemuck::cast_slice(&TABLE)))
    }

    /// `kept`, or `dropped` where the factors are garbage because the result is under the cutoff.
    #[inline(always)]
    fn masked<const UNDERFLOWS: bool>(self, z: Reduced<V>, kept: V, dropped: V) -> V {
        let least = V::constant(self.isa, Self::ROUNDER + f64::from(self.cutoff + 1));
        if Self::HAS_TABLE && UNDERFLOWS {
            z.rounded.if_at_least(least, kept, dropped)
        } else {
            kept
        }
    }

    /// `sum + 2^(z − shift)`.
    #[inline(always)]
    pub fn add_to<const UNDERFLOWS: bool>(self, sum: V, z: Reduced<V>) -> V {
        let (polynomial, power) = self.factors::<UNDERFLOWS>(z);
        self.masked::<UNDERFLOWS>(z, polynomial.mul_add(power, sum), sum)
    }

    /// `2^(z − shift)`.
    #[inline(always)]
    pub fn of(self, z: Reduced<V>) -> V {
        let (polynomial, power) = self.factors::<true>(z);
        self.masked::<true>(z, polynomial * power, V::constant(self.isa, 0.0))
    }

    /// `factor · 2^(z − shift)`, in the order with the least latency that cannot overflow.
    #[inline(always)]
    pub fn times(self, factor: V, z: Reduced<V>) -> V {
        if !Self::HAS_TABLE {
            return self.of(z) * factor;
        }
        let (polynomial, power) = self.factors::<true>(z);
        polynomial * self.masked::<true>(z, power * factor, V::constant(self.isa, 0.0))
    }
}

/// `log2` on `[1, 2)`, by the series of `2·atanh((m − 1) / (m + 1))`. Exact at 1.
#[inline(always)]
pub(super) fn log2_mantissa<V: Vector>(isa: V::Isa, mantissa: V) -> V {
    let one = V::constant(isa, 1.0);
    let ratio = (mantissa - one) / (mantissa + one);
    let mut series = V::constant(isa, 0.0);
    for k in (0..V::Real::LOG2_TERMS).rev() {
        let coefficient = 2.0 * std::f64::consts::LOG2_E / (2 * k + 1) as f64;
        series = series.mul_add(ratio * ratio, V::constant(isa, coefficient));
    }
    series * ratio
}
