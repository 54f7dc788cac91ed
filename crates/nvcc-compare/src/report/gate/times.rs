//! `--max-slowdown` and `--max-spread`: on measured times where a kernel has some, else on the
//! model.

use std::collections::BTreeSet;

use super::measured::{benchmark_columns, phases, profiled, runs};
use super::modelled::modelled;
use super::question::{Column, Outcome, Question, ask};
use super::{Limits, Verdict};
use crate::analyse::timings::Time;
use crate::report::Report;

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
