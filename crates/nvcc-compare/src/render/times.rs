//! Times taken on a GPU, by `--run` or by a benchmark.

use std::collections::BTreeSet;

use super::block::Block;
use super::chart::Chart;
use super::overview::group;
use super::table::{NONE, Table};
use crate::analyse::figures::{CauseKind, Explanation, Kernel, LEVEL};
use crate::analyse::model::{SCHEDULERS_PER_SM, WARP_SIZE};
use crate::analyse::timings::{Time, Timed, Timings};
use crate::read::measured::{self, Measured};
use crate::report::Report;
use crate::text::{change, figure, list};

/// The model explains a measured difference if it finds at least this share of it.
const ACCOUNTED_FOR: f64 = 1.0 / 3.0;

pub fn runs(report: &Report, timings: &Timings) -> Vec<Block> {
    let mut blocks =
        vec![Block::Heading(format!("Measured on {} (sm_{})", timings.gpu.name, timings.gpu.arch))];
    let mut table = Table::new([
        "kernel",
        "build",
        "launches a run",
        "median",
        "p10 to p90",
        "change",
        "modelled",
    ]);
    let (mut groups, mut sentences) = (Vec::new(), Vec::new());
    let was_run = |name: &str| timings.kernels.iter().any(|timed| timed.under(name).is_some());
    let columns: Vec<_> = report.toolchains.iter().filter(|column| was_run(&column.name)).collect();
    for timed in &timings.kernels {
        let (unit, scale) = time_unit(timed);
        let (mut said, mut given) = (Vec::new(), Vec::new());
        for (index, column) in columns.iter().enumerate() {
            let mut row =
                vec![if index == 0 { timed.title() } else { String::new() }, column.name.clone()];
            let Some(time) = timed.under(&column.name) else {
                row.extend(["0", NONE, NONE, NONE, NONE].map(String::from));
                table.rows.push(row);
                continue;
            };
            let reference = column.reference.as_ref().and_then(|reference| timed.under(reference));
            let code = report.code_of(time);
            let modelled = code.and_then(|kernel| kernel.explanation(&column.name)?.ratio);
            let [median, p10, p90] =
                [time.median, time.p10, time.p90].map(|seconds| seconds / scale);
            row.extend([
                figure(time.launches),
                format!("{median:.3} {unit}"),
                format!("{p10:.3} to {p90:.3}"),
                reference.map_or(NONE.into(), |reference| change(time.median / reference.median)),
                reference.and(modelled).map_or(NONE.into(), change),
            ]);
            table.rows.push(row);
            said.extend(reference.map(|reference| verdict(reference, time, code, &mut given)));
        }
        sentences.extend(
            (!said.is_empty())
                .then(|| Block::Text(format!("{}: {}", timed.title(), said.join(" ")))),
        );
        let medians = columns.iter().map(|column| {
            (column.name.as_str(), timed.under(&column.name).map(|time| time.median / scale))
        });
        groups.push(group(timed.title(), medians, &format!(" {unit}")));
    }
    if !groups.is_empty() {
        let title = format!("Median time on {} (lower is better)", timings.gpu.name);
        blocks
            .extend([Block::Chart(Chart { title, groups, one_scale: false }), Block::Table(table)]);
    }
    blocks.extend(sentences);

    let times = timings.kernels.iter().flat_map(|timed| &timed.results);
    let launched: BTreeSet<_> =
        times.filter_map(|time| Some(report.code_of(time)?.title())).collect();
    let idle: Vec<_> = report
        .kernels
        .iter()
        .map(Kernel::title)
        .filter(|title| !launched.contains(title))
        .collect();
    blocks.extend(
        (!idle.is_empty())
            .then(|| Block::Note(format!("Never launched, so only modelled: {}.", list(idle)))),
    );
    blocks
}

fn time_unit(timed: &Timed) -> (&'static str, f64) {
    match timed.results.iter().map(|time| time.median).fold(0.0, f64::max) {
        1.0.. => ("s", 1.0),
        1e-3.. => ("ms", 1e-3),
        _ => ("µs", 1e-6),
    }
}

/// What was measured, and what the machine code has to say about it. `given` are the causes that
/// were last spelt out.
fn verdict(
    reference: &Time,
    time: &Time,
    code: Option<&Kernel>,
    given: &mut Vec<CauseKind>,
) -> String {
    let (name, other, ratio) =
        (&time.toolchain, &reference.toolchain, time.median / reference.median);
    let factor = ratio.max(1.0 / ratio);
    if time.estimate().is_within_noise_of(&reference.estimate()) {
        let standing = if factor < LEVEL { "is level with" } else { "cannot be told from" };
        return format!("{name} {standing} {other} ({}, within the noise).", change(ratio));
    }
    if factor < LEVEL {
        return format!("{name} is level with {other} ({}).", change(ratio));
    }
    let measured = format!(
        "{name} is {factor:.2}× {} than {other}.",
        if ratio > 1.0 { "slower" } else { "faster" }
    );
    let figures = code.and_then(|kernel| kernel.under(name).zip(kernel.under(other)));
    let explanation = code.and_then(|kernel| kernel.explanation(name));
    let reason = match figures.zip(explanation) {
        None => "Its machine code is not here to explain that.".into(),
        Some(((own, theirs), _)) if own.has_same_code(theirs) => {
            "The machine code is the same, so look at the data, the launch and the machine.".into()
        }
        Some((_, explanation))
            if !explanation.causes.is_empty()
                && explanation
                    .ratio
                    .is_none_or(|modelled| modelled.ln() / ratio.ln() >= ACCOUNTED_FOR) =>
        {
            causes(explanation, given)
        }
        Some(((own, _), _)) if own.waits_on_memory() => {
            "It waits on memory, so the model does not apply.".into()
        }
        Some(_) => "The model does not account for that.".into(),
    };
    format!("{measured} {reason}")
}

fn causes(explanation: &Explanation, given: &mut Vec<CauseKind>) -> String {
    let kinds: Vec<_> = explanation.causes.iter().map(|cause| cause.kind).collect();
    // Other kinds of cause differ in their details from build to build.
    let is_specific = matches!(
        kinds[..],
        [CauseKind::DenormalGuard | CauseKind::DoublePrecision | CauseKind::SharedPredicate]
    );
    if std::mem::replace(given, kinds) == *given && is_specific {
        return "The cause is the same.".into();
    }
    explanation.causes.iter().map(|cause| cause.text.as_str()).collect::<Vec<_>>().join(" ")
}

pub fn benchmark(report: &Report, measured: &Measured) -> Vec<Block> {
    let Measured { gpu, arch, shape, times, .. } = measured;
    if times.is_empty() {
        return vec![Block::Note(
            "Nothing was measured: the timings were made without a GPU.".into(),
        )];
    }
    let modelled = |time: &measured::Time| {
        let name = time.kernel.as_ref()?;
        let kernels = report.kernels.iter().filter(|kernel| kernel.unit != "pass");
        let mut results =
            kernels.flat_map(|kernel| kernel.results.iter().map(move |figures| (kernel, figures)));
        let (_, figures) = results.find(|(kernel, figures)| {
            figures.toolchain == time.toolchain && (kernel.name == *name || figures.symbol == *name)
        })?;
        let other_arch = Some(format!("sm_{}", figures.arch)).filter(|own| own != arch);
        Some(format!(
            "{:.2}{}",
            figures.cycles()?,
            other_arch.map_or(String::new(), |own| format!(" ({own})"))
        ))
    };
    let mut table = Table::new([
        "phase",
        "toolchain",
        "median, ms",
        "p10 to p90",
        "runs",
        "measured cycles",
        "modelled cycles",
    ]);
    table.rows.extend(times.iter().map(|time| {
        vec![
            time.phase.clone(),
            time.toolchain.clone(),
            format!("{:.3}", time.median_ms),
            format!("{:.3} to {:.3}", time.p10_ms, time.p90_ms),
            time.runs.to_string(),
            format!("{:.2}", cycles(measured, time)),
            modelled(time).unwrap_or(NONE.into()),
        ]
    }));
    vec![
        Block::Heading(format!("Measured on {gpu} ({arch}), shape {shape}")),
        Block::Chart(benchmark_chart(measured)),
        Block::Table(table),
        Block::Note(format!(
            "Measured cycles are the whole phase's, per unit of work, at {} MHz.",
            measured.clock_khz / 1000
        )),
    ]
}

fn benchmark_chart(measured: &Measured) -> Chart {
    let phase = |phase: &String| {
        let times = measured.times.iter().filter(|time| time.phase == *phase);
        group(
            phase.clone(),
            times.map(|time| (time.toolchain.as_str(), Some(time.median_ms))),
            " ms",
        )
    };
    let phases = BTreeSet::from_iter(measured.times.iter().map(|time| &time.phase));
    let title = format!("Median time on {} (lower is better)", measured.gpu);
    Chart { title, groups: phases.into_iter().map(phase).collect(), one_scale: false }
}

/// The median in the model's unit: scheduler cycles for one warp's unit of work.
fn cycles(measured: &Measured, time: &measured::Time) -> f64 {
    let lanes = f64::from(measured.sms) * f64::from(SCHEDULERS_PER_SM * WARP_SIZE);
    time.median_ms * measured.clock_khz as f64 * lanes / measured.terms as f64
}
