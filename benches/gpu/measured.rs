//! The `wide` times in the format of `nvcc-compare --measured`, version 1.

use serde_json::{Value, json};

use crate::results::{PASSES, Results, Timing};
use crate::shapes::WIDE;
use crate::yardsticks::BASELINE;

pub fn file(results: &Results) -> Value {
    let time = |compiler: &str, code: &str, phase: &str, kernel: Option<&str>, timing: &Timing| {
        let release = compiler.split(' ').nth(1).unwrap_or(compiler);
        // The driver assembled it, so it must not be set beside that release's machine code.
        let toolchain =
            if code.contains("JIT") { format!("{release} JIT") } else { release.into() };
        json!({
            "toolchain": toolchain, "phase": phase, "kernel": kernel, "runs": timing.runs,
            "median_ms": timing.median_ms, "p10_ms": timing.p10_ms, "p90_ms": timing.p90_ms,
        })
    };
    let mut times = Vec::new();
    for wide in results.measurements.iter().filter(|of| of.case == "wide" && of.row.is_none()) {
        for ((phase, timing), kernels) in PASSES.iter().zip(&wide.passes).zip(&wide.kernels) {
            let longest = kernels.iter().max_by(|a, b| a.milliseconds.total_cmp(&b.milliseconds));
            let kernel = longest.map(|kernel| &*kernel.name);
            times.push(time(&wide.compiler, &wide.code, phase, kernel, timing));
        }
    }
    for of in results.yardsticks.iter().filter(|of| of.name == BASELINE) {
        let [phase, kernel] = [" ", "_"].map(|gap| [BASELINE, &of.pass].join(gap));
        times.push(time(&of.compiler, &of.code, &phase, Some(&kernel), &of.timing));
    }
    let card = &results.card;
    json!({
        "version": 1, "gpu": card.name, "arch": card.arch, "sms": card.sms,
        "clock_khz": (card.clock_mhz * 1e3).round() as u64,
        "shape": "wide", "terms": WIDE.terms(), "times": times,
    })
}
