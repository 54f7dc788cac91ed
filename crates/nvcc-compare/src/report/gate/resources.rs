//! `--max-spills`, `--max-registers` and `--min-occupancy`, which need no model and no reference.

use super::{Limits, Verdict};
use crate::read::profile::{OCCUPANCY, REGISTERS};
use crate::report::Report;
use crate::text::figure;

/// `None` for what is not known.
struct Usage {
    spills: Option<f64>,
    registers: Option<f64>,
    occupancy: Option<f64>,
}

pub fn check(report: &Report, limits: &Limits, verdict: &mut Verdict) {
    let judged: Vec<_> = report.toolchains.iter().filter(|toolchain| !toolchain.is_saved).collect();
    for kernel in &report.kernels {
        for figures in judged.iter().filter_map(|toolchain| kernel.under(&toolchain.name)) {
            let occupancy = figures.occupancy.as_ref().filter(|occupancy| occupancy.max_warps > 0);
            let usage = Usage {
                spills: Some(figures.spills.store_bytes.into()),
                registers: Some(figures.registers.into()),
                occupancy: occupancy.map(|o| 100.0 * f64::from(o.warps) / f64::from(o.max_warps)),
            };
            judge(&kernel.title(), &figures.toolchain, &usage, limits, verdict);
        }
    }
    for kernel in &report.profiles {
        for (index, name) in
            kernel.reports.iter().enumerate().filter(|&(index, _)| kernel.is_in(index))
        {
            let value = |metric| kernel.metric(metric)?.value(index);
            let usage =
                Usage { spills: None, registers: value(REGISTERS), occupancy: value(OCCUPANCY) };
            judge(&kernel.title(), name, &usage, limits, verdict);
        }
    }
}

fn judge(kernel: &str, name: &str, usage: &Usage, limits: &Limits, verdict: &mut Verdict) {
    for (flag, limit, value, what) in [
        ("--max-spills", limits.max_spills.map(f64::from), usage.spills, " bytes of spills"),
        ("--max-registers", limits.max_registers.map(f64::from), usage.registers, " registers"),
        ("--min-occupancy", limits.min_occupancy, usage.occupancy, "% occupancy"),
    ] {
        let (Some(limit), is_most) = (limit, flag.starts_with("--max")) else { continue };
        match value {
            None => {
                verdict.unchecked.push(format!("{name} gives no figure for {flag} on {kernel}"))
            }
            Some(value) if if is_most { value <= limit } else { value >= limit } => {}
            Some(value) => {
                let (value, side) = (figure(value), if is_most { "over" } else { "under" });
                verdict
                    .over_limit
                    .push(format!("{kernel}: {name} has {value}{what}, {side} {flag} {limit}"));
            }
        }
    }
}
