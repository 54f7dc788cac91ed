//! Asks, for each pair of builds that a limit covers, whether one is too slow.

use super::{Limits, Verdict};
use crate::analyse::timings::Estimate;
use crate::text::change;

/// A toolchain or a profile, with its reference.
pub type Column<'a> = (&'a str, Option<&'a str>);

/// One column against another, for one kernel.
pub enum Outcome {
    Within,
    /// The ratio of their times, and where in the kernel.
    Over(f64, String),
    Unchecked(String),
}

/// The reference, the column that is judged, and the largest ratio that passes.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub reference: &'a str,
    pub name: &'a str,
    pub allowed: f64,
}

pub fn ask(
    kernel: &str,
    columns: &[Column],
    limits: &Limits,
    answer: &dyn Fn(Question) -> Outcome,
    verdict: &mut Verdict,
) {
    if columns.len() < 2 {
        verdict
            .unchecked
            .push("a limit on times needs two or more toolchains, files or sets of flags".into());
    }
    for &(name, reference) in columns {
        let others = columns.iter().map(|&(other, _)| other).filter(|&other| other != name);
        for (flag, limit, references) in [
            ("--max-slowdown", limits.max_slowdown, Vec::from_iter(reference)),
            ("--max-spread", limits.max_spread, others.collect()),
        ] {
            let Some(limit) = limit else { continue };
            // The margin keeps rounding from failing a time that is exactly at the limit.
            let allowed = (1.0 + limit / 100.0) * (1.0 + 1e-12);
            let mut worst: Option<(f64, String)> = None;
            for reference in references {
                match answer(Question { reference, name, allowed }) {
                    Outcome::Over(ratio, place)
                        if worst.as_ref().is_none_or(|(most, _)| ratio > *most) =>
                    {
                        worst = Some((ratio, format!("{} on {reference}{place}", change(ratio))));
                    }
                    Outcome::Unchecked(reason) => {
                        verdict.unchecked.push(format!("{kernel}: {reason}"))
                    }
                    _ => {}
                }
            }
            verdict.too_slow.extend(
                worst.map(|(_, loss)| format!("{kernel}: {name} is {loss}, over {flag} {limit}")),
            );
        }
    }
}

impl Question<'_> {
    /// A NaN is never within a limit.
    pub fn judge(self, ratio: f64, place: impl FnOnce() -> String) -> Outcome {
        if ratio <= self.allowed { Outcome::Within } else { Outcome::Over(ratio, place()) }
    }

    pub fn judge_measured(self, before: Estimate, after: Estimate, place: &str) -> Outcome {
        let Self { reference, name, .. } = self;
        match self.judge(after.value / before.value, || place.into()) {
            Outcome::Over(ratio, _) if after.is_within_noise_of(&before) => {
                Outcome::Unchecked(format!(
                    "{name} is {} on {reference}{place}, which is within the noise; measure more \
                     runs",
                    change(ratio)
                ))
            }
            outcome => outcome,
        }
    }

    pub fn missing(self, reference_has_it: bool) -> Outcome {
        let lacking = if reference_has_it { self.name } else { self.reference };
        Outcome::Unchecked(format!("{lacking} has no such kernel; leave it out with --kernel"))
    }
}

/// The largest loss, else the first reason why there is no answer.
pub fn worst(outcomes: impl IntoIterator<Item = Outcome>) -> Outcome {
    outcomes.into_iter().fold(Outcome::Within, |worst, outcome| match (&worst, &outcome) {
        (Outcome::Over(most, _), Outcome::Over(ratio, _)) if ratio <= most => worst,
        (Outcome::Within, _) | (_, Outcome::Over(..)) => outcome,
        _ => worst,
    })
}
