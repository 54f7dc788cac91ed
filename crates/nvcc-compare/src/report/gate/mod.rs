//! The limits. One that cannot be checked is an error, never a pass.

mod measured;
mod modelled;
mod question;
mod resources;
mod times;

use super::Report;

#[derive(Debug, Default)]
pub struct Limits {
    /// In percent.
    pub max_slowdown: Option<f64>,
    pub max_spread: Option<f64>,
    /// Bytes of spill stores.
    pub max_spills: Option<u32>,
    pub max_registers: Option<u32>,
    /// In percent of an SM's warps.
    pub min_occupancy: Option<f64>,
}

/// A sentence for each limit that a kernel breaks, and for each that could not be checked.
#[derive(Debug, Default)]
pub struct Verdict {
    pub too_slow: Vec<String>,
    pub over_limit: Vec<String>,
    pub unchecked: Vec<String>,
}

impl Limits {
    pub fn is_any(&self) -> bool {
        self.is_on_times()
            || self.max_spills.or(self.max_registers).is_some()
            || self.min_occupancy.is_some()
    }

    fn is_on_times(&self) -> bool {
        self.max_slowdown.or(self.max_spread).is_some()
    }
}

pub fn check(report: &Report, limits: &Limits) -> Verdict {
    let mut verdict = Verdict::default();
    if limits.is_any() {
        verdict.unchecked.extend(report.faults.iter().cloned());
        if report.kernels.is_empty() && report.profiles.is_empty() && report.timings.is_none() {
            verdict.unchecked.push("the report has no kernel".into());
        }
        resources::check(report, limits, &mut verdict);
    }
    if limits.is_on_times() {
        times::check(report, limits, &mut verdict);
    }
    let mut seen = std::collections::BTreeSet::new();
    verdict.unchecked.retain(|reason| seen.insert(reason.clone()));
    verdict
}
