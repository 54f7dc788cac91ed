//! The lines that the benchmark prints as it goes.

use crate::results::{Card, Kernel, Measurement, PASSES, Peer, Results, Yardstick};

pub fn header(card: &Card) {
    println!("{card}");
    println!(
        "{:<38}{:>11}{:>7}{:>12}{:>7}{:>10}{:>9}  ran as",
        "case", "forward ms", "floors", "backward ms", "floors", "step ms", "peak MB"
    );
}

pub fn measurement(results: &Results, measurement: &Measurement) {
    let Measurement { case, compiler, code, row, passes, step_ms, peak_bytes, .. } = measurement;
    let [forward, backward] = passes.map(|timing| timing.median_ms);
    let floors = [0, 1].map(|pass| results.card.multiple_of_floor(measurement, pass));
    let mut notes = vec![format!("{compiler}, {code}")];
    notes.extend(row.iter().map(|row| format!("row {row}")));
    if let Some(base) = results.base_of(measurement) {
        let ratios = [0, 1].map(|pass| passes[pass].median_ms / base.passes[pass].median_ms);
        notes.push(format!("{:.2}× and {:.2}× {}", ratios[0], ratios[1], base.case));
    }
    notes.extend(passes.iter().any(|timing| timing.throttled).then(|| "throttled".into()));
    println!(
        "{case:<38}{forward:>11.4}{:>7.2}{backward:>12.4}{:>7.2}{step_ms:>10.3}{:>9.0}  {}",
        floors[0],
        floors[1],
        peak_bytes[0] as f64 / 1e6,
        notes.join("; ")
    );
    for (pass, kernels) in PASSES.iter().zip(&measurement.kernels) {
        for Kernel { name, launches, milliseconds, blocks, threads, registers } in kernels {
            let grid = format!(", {blocks} blocks of {threads}, {registers} registers");
            let grid = if *blocks == 0 { "" } else { &grid };
            println!("    {pass:<9}{:>10.1} µs  {launches} × {name}{grid}", milliseconds * 1e3);
        }
    }
}

pub fn peer(Peer { case, name, version, milliseconds, peak_bytes }: &Peer) {
    let [least, most] = peak_bytes.map(|bytes| bytes as f64 / 1e6);
    println!(
        "{case}, {name} ({version}): forward {:.3} ms and {least:.0} MB, with backward {:.3} ms \
         and {most:.0} MB",
        milliseconds[0], milliseconds[1]
    );
}

pub fn yardstick(Yardstick { name, pass, compiler, code, timing }: &Yardstick) {
    println!("wide, {name} ({compiler}, {code}): {pass} {:.3} ms", timing.median_ms);
}
