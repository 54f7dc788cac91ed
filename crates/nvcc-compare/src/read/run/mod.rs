//! Runs programs on a GPU, in turns, and records each launch through CUPTI.

mod cupti;
mod gpu;
mod trace;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

pub use gpu::Gpu;
pub use trace::Launch;

use super::build::Build;
use super::files::read_limited;
use super::progress::Progress;

/// `tracer.c` as a shared library. It is empty where that cannot be built.
static TRACER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tracer.so"));

/// How much of a failed program's standard error is quoted.
const QUOTED_LINES: usize = 3;

pub struct Runner {
    arguments: Vec<OsString>,
    timeout: Duration,
    cupti: PathBuf,
    scratch: TempDir,
}

/// All the runs of one build.
#[derive(Debug, Default)]
pub struct Runs {
    pub runs: Vec<Run>,
    /// Why it was not run again.
    pub failure: Option<String>,
}

#[derive(Debug, Default)]
pub struct Run {
    pub launches: Vec<Launch>,
    /// Standard output.
    pub output: Vec<u8>,
}

impl Runner {
    pub fn new(gpu: &Gpu, arguments: &[OsString], timeout: Duration) -> Result<Self> {
        ensure!(!TRACER.is_empty(), "--run works on Linux only");
        let (cupti, scratch) = (cupti::find(gpu.driver / 1000)?, tempfile::tempdir()?);
        fs::write(scratch.path().join("tracer.so"), TRACER)?;
        Ok(Self { arguments: arguments.into(), timeout, cupti, scratch })
    }

    /// Runs each build that has a program once a round. Each round starts with another build, so
    /// that none always meets a cold or a hot GPU.
    pub fn run_in_turns(&self, builds: &[Build], rounds: u32) -> Vec<Runs> {
        let mut all: Vec<_> = builds.iter().map(|_| Runs::default()).collect();
        let programs = builds.iter().enumerate();
        let mut order: Vec<_> =
            programs.filter_map(|(i, b)| Some((i, b.program.as_ref()?))).collect();
        let progress = Progress::new(order.len() * rounds as usize);
        for round in 1..=rounds {
            for &(index, program) in &order {
                let title = format!("running {}, {round} of {rounds}", builds[index].name);
                match progress.step(&title, || self.run(program)) {
                    Ok(run) => all[index].runs.push(run),
                    Err(error) => {
                        let failure = format!("Run {round} of {}: {error:#}.", builds[index].name);
                        all[index] = Runs { runs: Vec::new(), failure: Some(failure) };
                    }
                }
            }
            order.retain(|&(index, _)| all[index].failure.is_none());
            let first = order.len().min(1);
            order.rotate_left(first);
        }
        all
    }

    fn run(&self, program: &Path) -> Result<Run> {
        let folder = tempfile::tempdir_in(&self.scratch)?;
        let [output, errors, traces] =
            ["output", "errors", "traces"].map(|name| folder.path().join(name));
        fs::create_dir(&traces)?;
        let mut child = Command::new(std::path::absolute(program)?)
            .args(&self.arguments)
            .env("CUDA_INJECTION64_PATH", self.scratch.path().join("tracer.so"))
            .env("NVCC_COMPARE_CUPTI", &self.cupti)
            .env("NVCC_COMPARE_TRACE", &traces)
            .stdin(Stdio::null())
            .stdout(File::create(&output)?)
            .stderr(File::create(&errors)?)
            .spawn()
            .with_context(|| format!("cannot start {}", program.display()))?;
        let Some(status) = wait(&mut child, self.timeout)? else {
            bail!(
                "it hung, and was stopped after {} s (see --timeout)",
                self.timeout.as_secs_f64()
            );
        };
        if !status.success() {
            let said = [&errors, &output].map(|file| last_lines(file)).into_iter().flatten().next();
            bail!(
                "it failed with {status}{}",
                said.map_or(String::new(), |text| format!(", saying {text:?}"))
            );
        }
        Ok(Run {
            launches: trace::read(&traces)?,
            output: read_limited(&output).context("its output")?,
        })
    }
}

/// `None` if the child had to be killed.
fn wait(child: &mut Child, timeout: Duration) -> Result<Option<ExitStatus>> {
    let start = Instant::now();
    while start.elapsed() < timeout {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        sleep(Duration::from_millis(5));
    }
    child.kill()?;
    child.wait()?;
    Ok(None)
}

fn last_lines(file: &Path) -> Option<String> {
    let text = String::from_utf8_lossy(&read_limited(file).ok()?).into_owned();
    let lines: Vec<_> = text.trim().lines().collect();
    let last = lines[lines.len().saturating_sub(QUOTED_LINES)..].join(" ");
    (!last.is_empty()).then(|| last.chars().take(400).collect())
}
