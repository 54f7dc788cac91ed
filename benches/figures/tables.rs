//! The manual's tables, as Markdown.

use anyhow::{Context, Result};

use crate::chart::three_digits;
use crate::results::{Measurement, PASSES, Results};

type Row = Vec<String>;

/// Each table's name on the page, and its text.
pub fn all(results: &Results) -> Result<Vec<(&'static str, String)>> {
    let first = results.measurements.first().context("the results hold no measurement")?;
    let card = format!(
        "**Measured** on an {}. The op's kernels are those of {} ({}), unless a table names others.\n",
        results.card, first.compiler, first.code
    );
    Ok(vec![
        ("card", card),
        ("shapes", shapes(results, "shapes")),
        ("between", shapes(results, "between")),
        ("options", ratios(results, "options")?),
        ("data", ratios(results, "data")?),
        ("scaling", ratios(results, "scaling")?),
        ("peers", peers(results)?),
        ("compilers", compilers(results)),
        ("yardsticks", yardsticks(results)?),
        ("kernels", kernels(results)),
    ])
}

/// The measurements of a set, under the newest compiler.
pub fn of_set<'a>(results: &'a Results, set: &str) -> Vec<&'a Measurement> {
    let is_wanted = |of: &&Measurement| {
        of.set == set && of.row.is_none() && of.compiler == results.measurements[0].compiler
    };
    results.measurements.iter().filter(is_wanted).collect()
}

/// The first `texts` columns are aligned left, and the others right.
fn markdown(header: &[&str], texts: usize, rows: impl IntoIterator<Item = Row>) -> String {
    let rule = (0..header.len()).map(|column| if column < texts { "---|" } else { "--:|" });
    let mut text = format!("| {} |\n|{}\n", header.join(" | "), rule.collect::<String>());
    for row in rows {
        let cells: Vec<_> = row.iter().map(|cell| cell.replace('|', "\\|")).collect();
        text += &format!("| {} |\n", cells.join(" | "));
    }
    text
}

fn case(measurement: &Measurement) -> String {
    let is_throttled = measurement.passes.iter().any(|timing| timing.throttled);
    format!("`{}`{}", measurement.case, if is_throttled { " (throttled)" } else { "" })
}

fn times(ratio: f64) -> String {
    format!("{}×", if ratio < 1.0 { format!("{ratio:.2}") } else { three_digits(ratio) })
}

fn megabytes(bytes: u64) -> String {
    three_digits(bytes as f64 / 1e6)
}

fn shapes(results: &Results, set: &str) -> String {
    let row = |of: &Measurement| {
        let sizes = if of.case == of.shape { String::new() } else { format!(": {}", of.shape) };
        let mut row = vec![case(of) + &sizes];
        for pass in 0..2 {
            row.push(three_digits(of.passes[pass].median_ms));
            row.push(times(results.card.multiple_of_floor(of, pass)));
        }
        row.extend([three_digits(of.step_ms), megabytes(of.peak_bytes[0])]);
        row
    };
    let header =
        ["shape", "forward, ms", "floor", "backward, ms", "floor", "step, ms", "memory, MB"];
    markdown(&header, 1, of_set(results, set).into_iter().map(row))
}

fn ratios(results: &Results, set: &str) -> Result<String> {
    let mut rows = Vec::new();
    for of in of_set(results, set).into_iter().filter(|of| of.against.is_some()) {
        let base = results.base_of(of).with_context(|| format!("{} has no base", of.case))?;
        let mut row = vec![case(of), case(base)];
        for (timing, base) in of.passes.iter().zip(&base.passes) {
            row.extend([three_digits(timing.median_ms), times(timing.median_ms / base.median_ms)]);
        }
        row.push(times(of.peak_bytes[0] as f64 / base.peak_bytes[0] as f64));
        rows.push(row);
    }
    let header = ["case", "against", "forward, ms", "ratio", "backward, ms", "ratio", "memory"];
    Ok(markdown(&header, 2, rows))
}

fn peers(results: &Results) -> Result<String> {
    let mut rows = Vec::new();
    for peer in &results.peers {
        let ours = results.peers.iter().find(|of| of.case == peer.case && of.name == "this crate");
        let ours = ours.with_context(|| format!("the peers on {} lack this crate", peer.case))?;
        let mut row = vec![format!("`{}`", peer.case), format!("{} ({})", peer.name, peer.version)];
        for (time, ours) in peer.milliseconds.into_iter().zip(ours.milliseconds) {
            row.extend([three_digits(time), times(time / ours)]);
        }
        row.extend(peer.peak_bytes.map(megabytes));
        rows.push(row);
    }
    let header = [
        "shape",
        "implementation",
        "forward, ms",
        "ratio",
        "with backward, ms",
        "ratio",
        "forward, MB",
        "with backward, MB",
    ];
    Ok(markdown(&header, 2, rows))
}

fn compilers(results: &Results) -> String {
    let under_each = |case: &str| -> Vec<&Measurement> {
        results.measurements.iter().rev().filter(|of| of.case == case && of.row.is_none()).collect()
    };
    let columns = under_each(&results.measurements[0].case);
    let mut rows = Vec::new();
    for newest in of_set(results, "shapes") {
        let each = under_each(&newest.case);
        for (pass, name) in PASSES.iter().enumerate().filter(|_| each.len() == columns.len()) {
            let mut medians: Vec<f64> = each.iter().map(|of| of.passes[pass].median_ms).collect();
            let mut row = vec![case(newest), name.to_string()];
            row.extend(medians.iter().copied().map(three_digits));
            medians.sort_by(f64::total_cmp);
            row.push(format!("{:.1}%", 100.0 * (medians[medians.len() - 1] / medians[0] - 1.0)));
            rows.push(row);
        }
    }
    let names: Vec<_> = columns.iter().map(|of| format!("{}, {}", of.compiler, of.code)).collect();
    let names = names.iter().map(String::as_str);
    let header: Vec<_> = ["shape", "pass, ms"].into_iter().chain(names).chain(["spread"]).collect();
    markdown(&header, 2, rows)
}

/// One scheduler's cycles for one warp's term.
fn cycles(results: &Results, milliseconds: f64, terms: u64) -> String {
    let lanes = 128.0 * f64::from(results.card.sms);
    three_digits(milliseconds * results.card.clock_mhz * 1e3 * lanes / terms as f64)
}

fn yardsticks(results: &Results) -> Result<String> {
    let wide = results.measurements.iter().find(|of| of.case == "wide").context("no `wide`")?;
    let mut yardsticks: Vec<_> = results.yardsticks.iter().collect();
    // The baseline's compilers agree, so its newest stands for all.
    yardsticks.retain(|of| of.name != "baseline" || of.compiler == wide.compiler);
    yardsticks.sort_by_key(|of| &of.name);
    let mut rows = Vec::new();
    for of in yardsticks {
        let (time, ours) = (of.timing.median_ms, wide.passes[usize::from(of.pass == PASSES[1])]);
        rows.push(vec![
            of.name.clone(),
            of.pass.clone(),
            format!("{}, {}", of.compiler, of.code),
            three_digits(time),
            cycles(results, time, wide.terms),
            times(time / ours.median_ms),
        ]);
    }
    Ok(markdown(&["kernel", "pass", "compiler", "ms", "cycles a term", "against ours"], 3, rows))
}

fn kernels(results: &Results) -> String {
    let mut rows = Vec::new();
    for of in of_set(results, "shapes").into_iter().filter(|of| of.case == "wide") {
        for (pass, kernels) in PASSES.iter().zip(&of.kernels) {
            rows.extend(kernels.iter().map(|kernel| {
                vec![
                    pass.to_string(),
                    format!("`{}`", kernel.name),
                    kernel.launches.to_string(),
                    three_digits(kernel.milliseconds),
                    cycles(results, kernel.milliseconds, of.terms),
                ]
            }));
        }
    }
    markdown(&["pass", "kernel", "launches", "ms", "cycles a term"], 2, rows)
}
