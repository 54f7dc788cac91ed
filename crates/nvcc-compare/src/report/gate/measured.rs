//! Answers from times: those of `--run`, of profiles, and of a benchmark.

use std::collections::BTreeSet;

use super::question::{Column, Outcome, Question, worst};
use crate::analyse::profiles::ProfiledKernel;
use crate::analyse::timings::{Estimate, Timed};
use crate::read::measured::Measured;

/// The launches of one size under one column.
#[derive(Clone)]
struct Cost {
    each: Estimate,
    /// In each run.
    totals: Vec<f64>,
}

pub fn runs(sizes: &[Timed], question: Question) -> Outcome {
    let cost = |timed: &Timed, name| {
        timed
            .under(name)
            .map(|time| Cost { each: time.estimate(), totals: time.run_totals.clone() })
    };
    let rows = sizes.iter().map(|timed| {
        (timed.launch.as_str(), [question.reference, question.name].map(|name| cost(timed, name)))
    });
    launches(&rows.collect::<Vec<_>>(), true, question)
}

pub fn profiled(sizes: &[ProfiledKernel], question: Question) -> Outcome {
    let mut rows = Vec::new();
    for kernel in sizes {
        let mut costs = [None, None];
        for (cost, name) in costs.iter_mut().zip([question.reference, question.name]) {
            let index = kernel.reports.iter().position(|report| report == name);
            let Some(index) = index.filter(|&index| kernel.is_in(index)) else { continue };
            let Some(time) =
                kernel.time().and_then(|time| time.value(index)).filter(|&time| time > 0.0)
            else {
                return Outcome::Unchecked(format!("{name} has no Duration for it"));
            };
            let count = kernel.launches.get(index).map_or(1.0, |&count| count as f64);
            *cost = Some(Cost { each: Estimate::exact(time), totals: vec![time * count] });
        }
        rows.push((kernel.launch.as_str(), costs));
    }
    // A profile may hold only some of the launches, so totals are a last resort.
    let is_changed = sizes.iter().any(|kernel| kernel.is_resized)
        || rows.iter().any(|(_, [a, b])| a.is_some() != b.is_some());
    launches(&rows, is_changed, question)
}

/// Judges each size on its own, then, if `with_total`, all the launches together.
fn launches(rows: &[(&str, [Option<Cost>; 2])], with_total: bool, question: Question) -> Outcome {
    let total = |side: usize| {
        let costs = || rows.iter().filter_map(|(_, costs)| costs[side].as_ref());
        let runs = costs().map(|cost| cost.totals.len()).min()?;
        Some(Estimate::from_runs(&Vec::from_iter(
            (0..runs).map(|run| costs().map(|cost| cost.totals[run]).sum()),
        )))
    };
    let (before, after) = match (total(0), total(1)) {
        (None, None) => return Outcome::Within,
        (Some(before), Some(after)) => (before, after),
        (before, _) => return question.missing(before.is_some()),
    };
    let has_new_sizes = rows.iter().any(|(_, [old, new])| old.is_none() && new.is_some());
    let each = worst(rows.iter().map(|(size, costs)| match costs {
        [Some(old), Some(new)] => {
            let place = if rows.len() > 1 { format!(" at {size}") } else { String::new() };
            question.judge_measured(old.each, new.each, &place)
        }
        [Some(old), None]
            if !has_new_sizes
                && 1.0 + Estimate::from_runs(&old.totals).value / before.value
                    > question.allowed =>
        {
            Outcome::Unchecked(format!("{} has no launch of {size}", question.name))
        }
        _ => Outcome::Within,
    }));
    match each {
        Outcome::Over(..) => each,
        _ if with_total => {
            worst([each, question.judge_measured(before, after, " over all its launches")])
        }
        _ => each,
    }
}

/// A benchmark's toolchains. The reference is the first of the report's that it has, else its
/// first.
pub fn benchmark_columns<'a>(measured: &'a Measured, report: &[Column<'a>]) -> Vec<Column<'a>> {
    let own = || measured.times.iter().map(|time| time.toolchain.as_str());
    let shared =
        report.iter().map(|&(name, _)| name).filter(|name| own().any(|other| other == *name));
    let reference = shared.chain(own()).next();
    BTreeSet::from_iter(own())
        .into_iter()
        .map(|name| (name, reference.filter(|&first| first != name)))
        .collect()
}

pub fn phases(measured: &Measured, phase: &str, question: Question) -> Outcome {
    let estimate = |name: &str| {
        let time =
            measured.times.iter().find(|time| time.phase == phase && time.toolchain == name)?;
        Some(Estimate { value: time.median_ms, low: time.p10_ms, high: time.p90_ms })
    };
    match (estimate(question.reference), estimate(question.name)) {
        (None, None) => Outcome::Within,
        (Some(before), Some(after)) => question.judge_measured(before, after, ""),
        (before, _) => question.missing(before.is_some()),
    }
}
