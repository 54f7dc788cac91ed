//! Times each pass's own launches, and the whole step through candle, after checking the results
//! against the CPU's. `docs/gpu-performance.md` has the method.
//!
//! `cargo test` and the emulator get a few tiny cases, and the emulator no times.

#[path = "../common/agreement.rs"]
mod agreement;
mod baseline;
mod case;
mod check;
mod cli;
#[path = "../common/composed.rs"]
mod composed;
mod contender;
mod launch;
mod measure;
mod measured;
mod peers;
mod pool;
mod print;
mod published;
mod results;
mod rows;
mod sets;
#[path = "../common/shapes.rs"]
mod shapes;
mod timer;
mod trace;
mod yardsticks;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use candle_core::Device;
use clap::Parser;
use cuda_emulator_control::Emulator;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;

use cli::Cli;
use contender::Contender;
use measure::{Instruments, measure};
use peers::Peers;
use results::{Card, Results};
use sets::Entry;
use yardsticks::Expected;

/// A run in progress. A part that fails is reported, and the others still run.
struct Session {
    cli: Cli,
    device: Device,
    contenders: Vec<Contender>,
    instruments: Option<Instruments>,
    results: Results,
    failures: usize,
}

fn unmeasured_card(device: &Device) -> Result<Card> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let gpu = stream.context();
    let (major, minor) = gpu.compute_capability()?;
    Ok(Card {
        name: gpu.name()?,
        arch: format!("sm_{major}{minor}"),
        sms: gpu.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32,
        clock_mhz: 0.0,
        copy_bytes_per_second: 0.0,
    })
}

fn instruments(cli: &Cli, device: &Device) -> Result<Instruments> {
    let pool = pool::Pool::new(device)?;
    let budget = Duration::from_millis(cli.budget_ms);
    let timer = timer::Timer::new(device, unmeasured_card(device)?, budget)?;
    let tracer = cli.kernels.then(trace::Tracer::load).and_then(|tracer| {
        tracer.inspect_err(|error| eprintln!("skipped --kernels: {error:#}")).ok()
    });
    Ok(Instruments { timer, pool, tracer })
}

/// Prints an error and counts it.
fn passed<T>(outcome: Result<T>, failures: &mut usize) -> Option<T> {
    let report = |error: &anyhow::Error| {
        println!("FAILED {error:#}");
        *failures += 1;
    };
    outcome.inspect_err(report).ok()
}

impl Session {
    fn new(cli: Cli, device: Device, contenders: Vec<Contender>) -> Result<Self> {
        let is_real = Emulator::find().is_none();
        let instruments = is_real.then(|| instruments(&cli, &device)).transpose()?;
        let card = match &instruments {
            Some(instruments) => instruments.timer.card.clone(),
            None => unmeasured_card(&device)?,
        };
        if is_real && !cli.only_peers {
            print::header(&card);
        }
        let (measurements, peers, yardsticks) = Default::default();
        let mut results =
            Results { version: results::VERSION, card, measurements, peers, yardsticks };
        let earlier = cli.out.join("results.json");
        if cli.only_peers && earlier.exists() {
            let read = || anyhow::Ok(serde_json::from_slice::<Results>(&fs::read(&earlier)?)?);
            let earlier = read().with_context(|| earlier.display().to_string())?;
            let (theirs, ours) = (&earlier.card.name, &results.card.name);
            ensure!(theirs == ours, "--out holds the results of {theirs}, expected {ours}");
            results = Results { peers: Vec::new(), ..earlier };
        }
        Ok(Self { cli, device, contenders, instruments, results, failures: 0 })
    }

    fn time_case(&mut self, entry: &Entry) -> Result<()> {
        let compared = &self.cli.compare;
        let is_compared = compared.is_empty() || compared.contains(&entry.case.name);
        let contenders = if is_compared { &self.contenders[..] } else { &self.contenders[..1] };
        let contenders: Vec<_> =
            contenders.iter().flat_map(|of| of.with_rows(&self.cli.row, &entry.case)).collect();
        let run = || measure(entry, &contenders, &self.device, self.instruments.as_ref());
        let measurements = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| bail!("a panic"));
        let measurements = measurements.with_context(|| entry.case.name.clone());
        for measurement in passed(measurements, &mut self.failures).unwrap_or_default() {
            print::measurement(&self.results, &measurement);
            self.results.measurements.push(measurement);
        }
        self.save()
    }

    fn time_yardsticks(&mut self, is_trial: bool) -> Result<()> {
        let case = if is_trial { sets::TRIAL[0] } else { "wide" };
        let expected = Expected::new(&case.parse()?, &self.device)?;
        let timer = self.instruments.as_ref().map(|instruments| &instruments.timer);
        let mut outcomes = Vec::new();
        if is_trial || self.cli.baseline {
            let timer = timer.filter(|_| !is_trial);
            outcomes.push(yardsticks::baseline(&expected, &self.contenders, timer));
        }
        if let Some(path) = &self.cli.published {
            let mut folder = path.clone();
            if !path.is_dir() {
                folder = self.cli.out.join("published");
                published::compile(path, self.results.card.arch.parse()?, &folder)?;
            }
            outcomes.push(yardsticks::published(&expected, &folder, timer));
        }
        for outcome in outcomes {
            let yardsticks = passed(outcome, &mut self.failures).unwrap_or_default();
            yardsticks.iter().for_each(print::yardstick);
            self.results.yardsticks.extend(yardsticks);
        }
        self.save()
    }

    fn time_peers(&mut self, peers: Peers) -> Result<()> {
        let instruments = self.instruments.as_ref().context("the peers need a real GPU")?;
        peers.time(&self.contenders[0], &self.device, instruments, |outcome| {
            let peer = passed(outcome, &mut self.failures);
            self.results.peers.extend(peer.inspect(print::peer));
        })?;
        self.save()
    }

    /// Called after each part, so that a run that is cut short leaves what it had.
    fn save(&self) -> Result<()> {
        let out = &self.cli.out;
        let write = |name, text: String| {
            let written = fs::create_dir_all(out).and_then(|()| fs::write(out.join(name), text));
            written.with_context(|| format!("--out {}", out.display()))
        };
        write("results.json", serde_json::to_string(&self.results)?)?;
        write("measured.json", measured::file(&self.results).to_string())
    }
}

fn main() -> Result<()> {
    cuda_toolchains::serve_nvrtc();
    let cli = Cli::parse();
    if let (Some(arch), Some(source)) = (cli.compile_for, &cli.published) {
        return published::compile(source, arch, &cli.out);
    }
    let is_emulated = Emulator::find().is_some();
    let is_trial = is_emulated || !cli.bench;
    let entries = cli.entries(is_trial)?;
    let mut peers = cli.peers.as_deref().map(Peers::start).transpose()?;
    let device = Device::new_cuda(0)?;
    let releases = if is_trial && cli.variant.is_empty() { &["all".into()] } else { &*cli.variant };
    let contenders = Contender::variants(&device, releases, cli.via_ptx)?;
    if cli.wait {
        io::copy(&mut io::stdin(), &mut io::sink())?;
    }
    peers.iter_mut().for_each(Peers::wait_until_compiled);

    let mut session = Session::new(cli, device, contenders)?;
    entries.iter().try_for_each(|entry| session.time_case(entry))?;
    if is_trial || session.cli.baseline || session.cli.published.is_some() {
        session.time_yardsticks(is_trial)?;
    }
    peers.map(|peers| session.time_peers(peers)).transpose()?;

    ensure!(session.failures == 0, "{} failed", session.failures);
    let note = if is_emulated { "; the emulator has no GPU times" } else { "" };
    println!("all results agree{note}");
    println!("saved results.json and measured.json in {}", session.cli.out.display());
    Ok(())
}
