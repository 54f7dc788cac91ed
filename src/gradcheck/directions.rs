//! Compares `(vᵀ·J)·u` from autograd with `vᵀ·(J·u)` from a central difference, for random `u` and `v`.

use candle_core::Result;

use super::report::{Expected, GradCheck, Worst};
use super::subject::{Noise, Subject};

/// A whole step in every element can be too long for a function that adds them up, and a step of
/// that length in all too short for one that does not. A right gradient agrees at one of the two
/// lengths, and a wrong one at neither.
pub(super) fn check(
    subject: &Subject,
    noise: &Noise,
    count: usize,
    worst: &mut Worst,
) -> Result<()> {
    for (argument, point) in
        subject.points.iter().enumerate().filter(|(_, point)| !point.is_empty())
    {
        let short = (point.len() as f64).sqrt().recip();
        let short_noise = subject.noise(short)?;
        for number in 0..count {
            let incoming = subject.random_signs(subject.values.len());
            let probe = Probe {
                subject,
                argument,
                direction: subject.random_signs(point.len()),
                gradient: subject.gradients(&incoming)?.swap_remove(argument),
                incoming,
            };
            let [long, short] = [probe.at(1.0, noise)?, probe.at(short, &short_noise)?];
            let (found, expected) =
                if long.1.error(long.0) < short.1.error(short.0) { long } else { short };
            worst.consider(found, expected, || GradCheck {
                argument,
                probe: Some(format!("the derivative along direction {number}")),
                ..GradCheck::default()
            });
        }
    }
    Ok(())
}

struct Probe<'a> {
    subject: &'a Subject<'a>,
    argument: usize,
    direction: Vec<f64>,
    incoming: Vec<f64>,
    gradient: Vec<f64>,
}

impl Probe<'_> {
    /// The derivative for a unit of distance, by autograd and by differences `length` steps each way.
    fn at(&self, length: f64, noise: &Noise) -> Result<(f64, Expected)> {
        let Self { subject, argument, direction, incoming, gradient } = self;
        let [above, below] = [length, -length].map(|by| subject.moved(*argument, direction, by));
        let finite = |gap: f64| if gap.is_finite() { gap } else { 0.0 };
        let span: Vec<f64> = above.iter().zip(&below).map(|(a, b)| finite(a - b)).collect();
        let high = subject.values_at(&[(*argument, above)])?;
        let low = subject.values_at(&[(*argument, below)])?;

        let distance = norm(span.iter().copied());
        let predicted = gradient.iter().zip(&span).map(|(slope, span)| slope * span / distance);
        let seen = (0..high.len()).map(|row| incoming[row] * (high[row] - low[row]) / distance);
        let value: f64 = seen.clone().sum();
        // A sum with random signs is about as large as its terms' norm, and may be far smaller.
        let scale = norm(predicted.clone()).max(norm(seen)).max(value.abs());
        let expected = Expected {
            value,
            size: scale.max(1.0),
            scale: if noise.moved.contains(&true) { scale } else { 0.0 },
            allowance: norm(noise.allowances.iter().copied()) / distance,
        };
        Ok((predicted.sum(), expected))
    }
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::hypot)
}
