//! `--max-slowdown` and `--max-spread`: on measured times where a kernel has some, else on the model.

use std::collections::BTreeSet;

use super::{Limits, Verdict};
use crate::analyse::figures::{Kernel, Part};
use crate::analyse::model::Machine;
use crate::analyse::profiles::ProfiledKernel;
use crate::analyse::timings::{Estimate, Time, Timed};
use crate::read::measured::Measured;
use crate::report::Report;
use crate::text::change;

/// A toolchain or a profile, with its reference.
type Column<'a> = (&'a str, Option<&'a str>);

/// One column against another, for one kernel.
enum Outcome {
    Within,
    /// The ratio of their times, and where in the kernel.
    Over(f64, String),
    Unchecked(String),
}

/// The reference, the column that is judged, and the largest ratio that passes.
#[derive(Clone, Copy)]
struct Question<'a> {
    reference: &'a str,
    name: &'a str,
    allowed: f64,
}

/// The launches of one size under one column.
#[derive(Clone)]
struct Cost {
    each: Estimate,
    /// In each run.
    totals: Vec<f64>,
}

pub fn check(report: &Report, limits: &Limits, verdict: &mut Verdict) {
    let columns =
        report.toolchains.iter().map(|column| (column.name.as_str(), column.reference.as_deref()));
    let columns: Vec<Column> = columns.collect();
    let mut judge = |kernel: &str, columns: &[Column], answer: &dyn Fn(Question) -> Outcome| {
        ask(kernel, columns, limits, answer, verdict);
    };

    let timed = report.timings.as_ref().map_or(&[][..], |timings| &timings.kernels);
    let was_run = |name: &str| timed.iter().any(|timed| timed.under(name).is_some());
    let both_ran = |question: Question| was_run(question.reference) && was_run(question.name);
    for sizes in timed.chunk_by(|a, b| a.name == b.name) {
        judge(&sizes[0].name, &columns, &|question| {
            if both_ran(question) { runs(sizes, question) } else { Outcome::Within }
        });
    }
    let benchmark = report.measured.as_ref();
    let was_measured = |name: &str| {
        benchmark.is_some_and(|all| all.times.iter().any(|time| time.toolchain == name))
    };
    let both_measured =
        |question: Question| was_measured(question.reference) && was_measured(question.name);
    if let Some(measured) = benchmark {
        let columns = benchmark_columns(measured, &columns);
        let names = BTreeSet::from_iter(measured.times.iter().map(|time| &time.phase));
        for phase in names.into_iter().filter(|_| columns.len() > 1) {
            judge(phase, &columns, &|question| phases(measured, phase, question));
        }
    }

    for kernel in &report.kernels {
        let is_of_kernel =
            |time: &Time| report.code_of(time).is_some_and(|code| std::ptr::eq(code, kernel));
        let was_launched = timed.iter().flat_map(|timed| &timed.results).any(is_of_kernel);
        let mut named =
            benchmark.iter().flat_map(|all| &all.times).filter_map(|time| time.kernel.as_ref());
        let is_benchmarked = named.any(|name| {
            *name == kernel.name || kernel.results.iter().any(|figures| figures.symbol == *name)
        });
        judge(&kernel.title(), &columns, &|question| {
            let has_times =
                was_launched && both_ran(question) || is_benchmarked && both_measured(question);
            if has_times { Outcome::Within } else { modelled(kernel, question) }
        });
    }
    for sizes in report.profiles.chunk_by(|a, b| a.name == b.name) {
        let reports = &sizes[0].reports;
        let columns = reports
            .iter()
            .enumerate()
            .map(|(index, name)| (name.as_str(), (index > 0).then(|| reports[0].as_str())));
        judge(&sizes[0].name, &columns.collect::<Vec<_>>(), &|question| profiled(sizes, question));
    }
}

fn ask(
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
    fn judge(self, ratio: f64, place: impl FnOnce() -> String) -> Outcome {
        if ratio <= self.allowed { Outcome::Within } else { Outcome::Over(ratio, place()) }
    }

    fn judge_measured(self, before: Estimate, after: Estimate, place: &str) -> Outcome {
        let Self { reference, name, .. } = self;
        match self.judge(after.value / before.value, || place.into()) {
            Outcome::Over(ratio, _) if after.is_within_noise_of(&before) => {
                Outcome::Unchecked(format!(
                    "{name} is {} on {reference}{place}, which is within the noise; measure more runs",
                    change(ratio)
                ))
            }
            outcome => outcome,
        }
    }

    fn missing(self, reference_has_it: bool) -> Outcome {
        let lacking = if reference_has_it { self.name } else { self.reference };
        Outcome::Unchecked(format!("{lacking} has no such kernel; leave it out with --kernel"))
    }
}

/// The largest loss, else the first reason why there is no answer.
fn worst(outcomes: impl IntoIterator<Item = Outcome>) -> Outcome {
    outcomes.into_iter().fold(Outcome::Within, |worst, outcome| match (&worst, &outcome) {
        (Outcome::Over(most, _), Outcome::Over(ratio, _)) if ratio <= most => worst,
        (Outcome::Within, _) | (_, Outcome::Over(..)) => outcome,
        _ => worst,
    })
}

fn modelled(kernel: &Kernel, question: Question) -> Outcome {
    let Question { reference, name, allowed } = question;
    let (before, after) = match (kernel.under(reference), kernel.under(name)) {
        (None, None) => return Outcome::Within,
        (Some(before), Some(after)) => (before, after),
        (before, _) => return question.missing(before.is_some()),
    };
    if before.has_same_code(after) {
        return Outcome::Within;
    }
    let Some((old, new)) = before.cycles().zip(after.cycles()) else {
        let (arch, modelled) =
            (if before.model.is_none() { before } else { after }.arch, Machine::MODELLED);
        return Outcome::Unchecked(format!(
            "it has no cycles on sm_{arch}, since the model covers blocks that fit on {modelled}; time it with --run"
        ));
    };
    if before.same_code_as.is_some() != after.same_code_as.is_some() {
        return Outcome::Unchecked(
            "the saved report has no machine code to model; save it again with this release".into(),
        );
    }
    if before.same_code_as.is_none() {
        // A report from the first release, which has the hot loop alone.
        return question.judge(new / old, String::new);
    }
    worst(kernel.parts.iter().map(|part: &Part| {
        if part.addition(reference, name).is_some_and(|added| added > allowed) {
            return Outcome::Unchecked(format!(
                "{name} has a loop that matches none in {reference}; time it with --run"
            ));
        }
        let place = || if part.is_hot { String::new() } else { format!(" in {}", part.name) };
        part.slowdown(reference, name).map_or(Outcome::Within, |ratio| question.judge(ratio, place))
    }))
}

fn runs(sizes: &[Timed], question: Question) -> Outcome {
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

fn profiled(sizes: &[ProfiledKernel], question: Question) -> Outcome {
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

/// A benchmark's toolchains. The reference is the first of the report's that it has, else its first.
fn benchmark_columns<'a>(measured: &'a Measured, report: &[Column<'a>]) -> Vec<Column<'a>> {
    let own = || measured.times.iter().map(|time| time.toolchain.as_str());
    let shared =
        report.iter().map(|&(name, _)| name).filter(|name| own().any(|other| other == *name));
    let reference = shared.chain(own()).next();
    BTreeSet::from_iter(own())
        .into_iter()
        .map(|name| (name, reference.filter(|&first| first != name)))
        .collect()
}

fn phases(measured: &Measured, phase: &str, question: Question) -> Outcome {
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
