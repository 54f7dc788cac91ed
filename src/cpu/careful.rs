//! The scalar path, for outputs that read an infinity, a NaN or a huge term.
//!
//! It saves the largest term where the vector kernels save a shift, and the sum negated, which is
//! how backward tells them apart. A sum of 0 means that the output passes no gradient.

use num_traits::Float;

use super::block::Lane;
use super::call::Arguments;
use super::real::Real;
use crate::problem::Problem;

/// Powers of two below this cannot change a sum that is at least 1.
const NEGLIGIBLE: f64 = -100.0;

/// One bound of one output.
#[derive(Clone, Copy)]
pub(super) struct Careful<'a> {
    pub problem: &'a Problem,
    /// 0 for the lower bound or a point, 1 for the upper bound.
    pub side: usize,
}

pub(super) struct Outcome<F> {
    pub output: F,
    pub peak: F,
    pub negated_sum: F,
}

impl<F: Real> Outcome<F> {
    /// An infinite output, which passes no gradient.
    pub fn infinite(output: F) -> Self {
        Self { output, peak: output, negated_sum: F::zero() }
    }
}

impl Careful<'_> {
    /// `weight · x + bias`, where 0 · ∞ is 0 and an infinite bias is the term.
    pub fn term<F: Real>(self, weight: F, x: F, bias: F) -> F {
        if weight.is_nan() || x.is_nan() {
            F::nan()
        } else if !bias.is_finite() || weight.is_zero() || x.is_zero() {
            bias
        } else if weight.is_finite() && x.is_finite() {
            self.without_inward_overflow(weight.mul_add(x, bias))
        } else {
            weight * x
        }
    }

    /// A finite number that overflowed must not carry an outward bound past the truth.
    fn without_inward_overflow<F: Real>(self, value: F) -> F {
        match (self.problem.options.outward, self.side) {
            (false, _) => value,
            (true, 0) => Float::min(value, F::max_value()),
            (true, _) => Float::max(value, F::min_value()),
        }
    }

    /// `2^((term − peak) / t)`.
    pub fn power<F: Real>(self, term: F, peak: F) -> f64 {
        // Halved, so that the difference of two finite numbers is finite.
        let half_gap = term.wide() / 2.0 - peak.wide() / 2.0;
        let exponent = half_gap / self.problem.options.temperature * 2.0;
        if exponent < NEGLIGIBLE { 0.0 } else { exponent.exp2() }
    }

    pub fn forward<F: Real>(self, arguments: &Arguments, channel: usize, lane: Lane) -> Outcome<F> {
        let Problem { inputs, outputs, positions, options, .. } = *self.problem;
        let first_channel = lane.sample * self.problem.channels_in() + channel / outputs * inputs;
        let terms = (0..inputs).map(|i| {
            let weight: F = arguments.weight.get(channel * inputs + i);
            let at = (first_channel + i) * positions + lane.position;
            let ends: [F; 2] = arguments.x.map(|end| end.get(at));
            let end = self.side ^ usize::from(weight <= F::zero());
            let x = if ends[1 - end].is_nan() { F::nan() } else { ends[end] };
            self.term(weight, x, arguments.bias.get(channel * inputs + i))
        });

        let sign = F::of(options.temperature.signum());
        let mut signed_peak = F::neg_infinity();
        for term in terms.clone() {
            if term.is_nan() {
                return Outcome { output: term, peak: term, negated_sum: term };
            }
            signed_peak = Float::max(signed_peak, term * sign);
        }
        let peak = signed_peak * sign;
        if peak.is_infinite() {
            return Outcome::infinite(peak);
        }
        let sum = compensated_sum(terms.map(|term| self.power(term, peak)));
        let output = F::of(options.temperature.mul_add(sum.log2(), peak.wide()));
        Outcome { output: self.without_inward_overflow(output), peak, negated_sum: F::of(-sum) }
    }
}

fn compensated_sum(values: impl Iterator<Item = f64>) -> f64 {
    let (mut total, mut carry) = (0.0, 0.0);
    for value in values {
        let part = value + carry;
        let next = total + part;
        (total, carry) = (next, part - (next - total));
    }
    total
}

/// A product in which 0 · ∞ is 0.
pub(super) fn product(a: f64, b: f64) -> f64 {
    if a.is_nan() || b.is_nan() || (a != 0.0 && b != 0.0) { a * b } else { 0.0 }
}
