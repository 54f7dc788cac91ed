//! The op beside what a user would write instead, on the `small` shape. Run it by `scripts/peers`.
//!
//! Each peer gets the same inputs and a process of its own, so that its peak memory is its own.

#[path = "../common/agreement.rs"]
mod agreement;
mod chart;
#[path = "../common/composed.rs"]
mod composed;
#[path = "../common/memory.rs"]
mod memory;
#[path = "../common/shapes.rs"]
mod shapes;
mod workload;

use std::env;
use std::ffi::OsStr;
use std::hint::black_box;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use shapes::SMALL;

const PEERS: [&str; 5] =
    ["this crate", "jax.jit", "torch.compile", "PyTorch eager", "composed candle"];
const ARGUMENTS: [&str; 4] = ["lower", "upper", "weight", "bias"];
const SECONDS: f64 = 3.0;
const LEAST_RUNS: usize = 3;

#[derive(Deserialize, Serialize)]
struct Reading {
    seconds: f64,
    peak_bytes: f64,
}

/// What `peer.py` does, for the two peers in Rust.
fn serve(name: &str, mode: &str, inputs: &str, results: &str) -> Result<()> {
    let arguments = Tensor::read_npz_by_name(inputs, &ARGUMENTS)?.try_into().expect("four tensors");
    let arguments = if mode == "backward" { workload::track(arguments)? } else { arguments };
    let step = || workload::step(name != PEERS[0], &arguments);
    let named = step()?.into_iter().enumerate().map(|(k, result)| (format!("arr_{k}"), result));
    Tensor::write_npz(&named.collect::<Vec<_>>(), results)?;

    memory::reset_peak();
    let mut times = Vec::new();
    while times.len() < LEAST_RUNS || times.iter().sum::<f64>() < SECONDS {
        let start = Instant::now();
        black_box(step()?);
        times.push(start.elapsed().as_secs_f64());
    }
    let seconds = times.into_iter().fold(f64::INFINITY, f64::min);
    let peak_bytes = memory::peak_bytes().context("peak memory needs Linux")?;
    println!("{}", serde_json::to_string(&Reading { seconds, peak_bytes })?);
    Ok(())
}

fn run(name: &str, mode: &str, python: &OsStr, folder: &Path) -> Result<(Reading, Vec<Tensor>)> {
    eprintln!("{name}, {mode}");
    let (program, first) = match name {
        "this crate" | "composed candle" => (env::current_exe()?.into(), "serve"),
        _ => (python.to_owned(), "benches/peers/peer.py"),
    };
    let files = ["inputs.npz", "results.npz"].map(|file| folder.join(file));
    let output = Command::new(program)
        .args([first, name, mode])
        .args(&files)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{name} failed: {}", output.status);
    let mut results = Tensor::read_npz(&files[1])?;
    results.sort_by(|a, b| a.0.cmp(&b.0));
    Ok((
        serde_json::from_slice(&output.stdout)?,
        results.into_iter().map(|(_, result)| result).collect(),
    ))
}

fn compare(python: &OsStr) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let uniform = |dims| Tensor::rand(-1f32, 1., dims, &Device::Cpu);
    let (centre, weights) = (uniform(SMALL.x_dims())?, || uniform(SMALL.weight_dims()));
    let inputs = [(&centre - 0.1)?, (centre + 0.1)?, weights()?, weights()?];
    Tensor::write_npz(
        &ARGUMENTS.iter().zip(&inputs).collect::<Vec<_>>(),
        folder.path().join("inputs.npz"),
    )?;

    let (mut rows, mut expected) = (Vec::new(), [None, None]);
    for name in PEERS {
        let mut measure = |pass: usize| -> Result<Reading> {
            let (reading, results) =
                run(name, ["forward", "backward"][pass], python, folder.path())?;
            agreement::check(
                name,
                &results,
                expected[pass].get_or_insert_with(|| results.clone()),
            )?;
            Ok(reading)
        };
        rows.push((name, [measure(0)?, measure(1)?]));
    }

    println!(
        "| | forward | with backward | peak memory, forward | with backward |\n|---|--:|--:|--:|--:|"
    );
    for (name, readings) in &rows {
        let [forward, backward] = [0, 1].map(|pass| {
            let seconds = readings[pass].seconds;
            format!("{:.1} ms, {:.0}×", seconds * 1e3, seconds / rows[0].1[pass].seconds)
        });
        let [least, most] = readings.each_ref().map(|reading| reading.peak_bytes / 1e6);
        println!("| {name} | {forward} | {backward} | {least:.0} MB | {most:.0} MB |");
    }
    chart::draw("docs/img/peers.svg", &rows)
}

fn main() -> Result<()> {
    match (&env::args().collect::<Vec<_>>()[..], env::var_os("PEERS_PYTHON")) {
        ([_, verb, name, mode, inputs, results], _) if verb == "serve" => {
            serve(name, mode, inputs, results)
        }
        (_, Some(python)) => compare(&python),
        (_, None) => {
            eprintln!("skipped the peers: scripts/peers installs and runs them");
            Ok(())
        }
    }
}
