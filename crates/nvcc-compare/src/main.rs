//! Shows which CUDA compiler, flag or edit makes a kernel slower, and why.
//!
//! Data goes one way, and each layer imports only those before it: `read`, `analyse`, `report`,
//! `render`. The files beside this one join the layers, and are the only ones that know `Cli`.

mod analyse;
mod cli;
mod compare;
#[cfg(test)]
mod fuzz;
mod output;
mod read;
mod render;
mod report;
mod text;

use std::process::ExitCode;

use anyhow::Result;

use cli::Cli;
use report::gate;

const OVER_LIMIT: u8 = 1;
const ERROR: u8 = 2;

fn main() -> ExitCode {
    cuda_toolchains::serve_nvrtc();
    ExitCode::from(run(&Cli::from_arguments()).unwrap_or_else(|error| {
        complain("error", &[format!("{error:#}")]);
        ERROR
    }))
}

fn run(cli: &Cli) -> Result<u8> {
    output::check_destinations(cli)?;
    let report = compare::report(cli)?;
    output::write(&report, cli)?;

    let limits = cli.limits();
    let verdict = gate::check(&report, &limits);
    complain("too slow", &verdict.too_slow);
    complain("over a limit", &verdict.over_limit);
    complain("error: cannot check the limit", &verdict.unchecked);
    let has_failed_run = cli.run && !report.faults.is_empty();
    if has_failed_run && !limits.is_any() {
        complain("error", &report.faults);
    }
    Ok(if has_failed_run || !verdict.unchecked.is_empty() {
        ERROR
    } else if verdict.too_slow.is_empty() && verdict.over_limit.is_empty() {
        0
    } else {
        OVER_LIMIT
    })
}

fn complain(heading: &str, lines: &[String]) {
    for line in lines {
        eprintln!("{heading}: {}", text::printable(line));
    }
}
