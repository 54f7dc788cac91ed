//! The op beside what a user would write instead. `benches/peers/gpu_peer.py` has the other half.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use serde::Deserialize;
use tempfile::TempDir;

use crate::case::{Arguments, Case, step};
use crate::contender::Contender;
use crate::measure::Instruments;
use crate::results::Peer;
use crate::{agreement, composed};

/// On `wide` the terms take 54 GB for each bound, which only the fused kernels do without.
const PYTHON_PEERS: [(&str, &[&str]); 2] =
    [("medium", &["Triton", "torch.compile", "jax.jit", "PyTorch eager"]), ("wide", &["Triton"])];
const SCRIPTS: [(&str, &str); 3] = [
    ("gpu_peer.py", include_str!("../peers/gpu_peer.py")),
    ("formula.py", include_str!("../peers/formula.py")),
    ("triton_kernels.py", include_str!("../peers/triton_kernels.py")),
];

/// One peer on one case, in a process of its own.
struct Process {
    case: &'static str,
    name: &'static str,
    child: Child,
    lines: BufReader<ChildStdout>,
}

#[derive(Deserialize)]
struct Reading {
    version: String,
    milliseconds: [f64; 2],
    peak_bytes: [u64; 2],
}

pub struct Peers {
    processes: Vec<Process>,
    folder: TempDir,
}

impl Process {
    fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        let read = self.lines.read_line(&mut line)?;
        ensure!(read > 0, "{} stopped on {}: {}", self.name, self.case, self.child.wait()?);
        Ok(line)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Peers {
    /// Starts every Python peer, to compile side by side.
    pub fn start(python: &Path) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        for (name, source) in SCRIPTS {
            fs::write(folder.path().join(name), source)?;
        }
        let mut processes = Vec::new();
        for (case, names) in PYTHON_PEERS {
            let shape = case.parse::<Case>()?.shape;
            for &name in names {
                let mut child = Command::new(python)
                    .arg(folder.path().join(SCRIPTS[0].0))
                    .arg(name)
                    .args([shape.batch, shape.inputs, shape.outputs].map(|size| size.to_string()))
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .spawn()
                    .with_context(|| format!("--peers is {}, expected Python", python.display()))?;
                let lines = BufReader::new(child.stdout.take().expect("a pipe"));
                processes.push(Process { case, name, child, lines });
            }
        }
        Ok(Self { processes, folder })
    }

    /// Waits until each is idle. One that has failed is reported when its turn comes.
    pub fn wait_until_compiled(&mut self) {
        self.processes.iter_mut().for_each(|process| drop(process.read_line()));
    }

    /// Gives each peer the GPU in turn, and passes its outcome to `report`.
    pub fn time(
        mut self,
        ours: &Contender,
        device: &Device,
        instruments: &Instruments,
        mut report: impl FnMut(Result<Peer>),
    ) -> Result<()> {
        for (name, _) in PYTHON_PEERS {
            let case: Case = name.parse()?;
            let plain = case.arguments(device)?;
            let tracked = case.track(plain.clone())?;
            let options = ours.options(case.options);
            let op = |arguments: &Arguments| case.shape.call(arguments, false, &options);
            let expected = step(op(&tracked)?, &tracked)?;
            let peer = |name: &str, Reading { version, milliseconds, peak_bytes }| {
                let (case, name) = (case.name.clone(), name.into());
                Peer { case, name, version, milliseconds, peak_bytes }
            };
            let in_candle = |version, forward: &Forward| {
                time_in_candle(version, forward, [&plain, &tracked], &expected, instruments)
            };
            let version = format!("{}, {}", ours.variant, ours.code);
            report(in_candle(version, &op).map(|reading| peer("this crate", reading)));

            let [inputs, results] = ["inputs", "results"].map(|file| self.folder.path().join(file));
            write_floats(&inputs, &plain)?;
            instruments.pool.trim()?;
            for mut process in self.processes.extract_if(.., |process| process.case == name) {
                let reading = time_in_python(&mut process, &results, &expected);
                report(reading.map(|reading| peer(process.name, reading)));
            }
            if name == "medium" {
                let reading = in_candle("0.11".into(), &composed::bounds);
                report(reading.map(|reading| peer("composed candle", reading)));
            }
        }
        Ok(())
    }
}

type Forward<'a> = dyn Fn(&Arguments) -> candle_core::Result<Vec<Tensor>> + 'a;

fn time_in_candle(
    version: String,
    forward: &Forward,
    [plain, tracked]: [&Arguments; 2],
    expected: &[Tensor],
    Instruments { timer, pool, .. }: &Instruments,
) -> Result<Reading> {
    agreement::check(&version, &step(forward(tracked)?, tracked)?, expected)?;
    let alone = || forward(plain).map(drop);
    let with_backward = || step(forward(tracked)?, tracked).map(drop);
    let held = plain.iter().map(|argument| 4 * argument.elem_count() as u64).sum::<u64>();
    Ok(Reading {
        version,
        peak_bytes: [held + pool.peak_of(alone)?, held + pool.peak_of(with_backward)?],
        milliseconds: [timer.wall_ms(&alone)?, timer.wall_ms(&with_backward)?],
    })
}

fn time_in_python(process: &mut Process, results: &Path, expected: &[Tensor]) -> Result<Reading> {
    // If it has stopped, reading says how.
    writeln!(process.child.stdin.take().expect("a pipe"), "go").ok();
    let reading = serde_json::from_str(&process.read_line()?)?;
    let bytes = fs::read(results)?;
    let floats = Tensor::from_raw_buffer(&bytes, DType::F32, &[bytes.len() / 4], &Device::Cpu)?;
    let (mut actual, mut start) = (Vec::new(), 0);
    for len in expected.iter().map(Tensor::elem_count) {
        actual.push(floats.narrow(0, start, len)?);
        start += len;
    }
    agreement::check(process.name, &actual, expected)?;
    Ok(reading)
}

fn write_floats(path: &Path, tensors: &[Tensor]) -> Result<()> {
    let mut file = File::create(path)?;
    for tensor in tensors {
        file.write_all(bytemuck::cast_slice(&tensor.flatten_all()?.to_vec1::<f32>()?))?;
    }
    Ok(())
}
