//! Trains a classifier on interval bounds, then certifies and attacks it. See `docs/training.md`.

mod architecture;
mod augment;
mod charts;
mod checkpoint;
mod cli;
mod data;
mod evaluate;
mod folder;
mod model;
mod progress;
mod settings;
#[cfg(test)]
mod tests;
mod timing;
mod trainer;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use candle_core::Device;
use candle_logsumexp_bound::training::keep_freed_memory;
use clap::Parser;

use checkpoint::Checkpoint;
use cli::Cli;
use data::Dataset;
use evaluate::Evaluator;
use folder::Folder;
use settings::Settings;
use trainer::Trainer;

/// A save copies the model to the host, so short epochs do not each get one.
const SAVE_EVERY: Duration = Duration::from_secs(10);

fn main() -> ExitCode {
    match run(&Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: &Cli) -> Result<()> {
    let device = cli.device.open()?;
    let saved = cli.evaluate.as_deref().map(Checkpoint::read).transpose()?;
    let validation = saved.as_ref().map_or(cli.validation, |saved| saved.settings.validation);
    let data = Dataset::load(cli.data.as_deref(), validation);
    let data = if saved.is_some() {
        data.context("--evaluate needs the run's own --data")?
    } else {
        data?
    };
    println!("{data}");

    candle_core::cuda::set_gemm_reduced_precision_f32(cli.tf32);
    if cli.time {
        return timing::report(&cli.settings(&data), &data.train, &device);
    }
    keep_freed_memory(&device)?;
    let (checkpoint, folder) = match saved {
        Some(saved) => {
            (saved, cli.out.clone().map(|out| Folder::open(out, cli.export)).transpose()?)
        }
        None => {
            let settings = cli.settings(&data);
            let own_folder = || PathBuf::from(format!("runs/{:08x}", settings.fingerprint()));
            let path = cli.out.clone().unwrap_or_else(own_folder);
            let trainer = Trainer::new(settings.clone(), &data.train, &device, !cli.no_capture)?;
            let folder = Folder::open(path, cli.export)?;
            (train(trainer, &settings, &folder)?, Some(folder))
        }
    };
    // The attack must see the network that is certified, not a rounded one.
    candle_core::cuda::set_gemm_reduced_precision_f32(false);
    evaluate(cli, &checkpoint, &data, &device, folder.as_ref())
}

/// Goes on from the checkpoint in `folder`, if there is one.
fn train(mut trainer: Trainer, settings: &Settings, folder: &Folder) -> Result<Checkpoint> {
    let path = folder.checkpoint();
    if path.exists() {
        let context = || format!("cannot resume {}: pass another --out", path.display());
        trainer.restore(&Checkpoint::read(&path)?).with_context(context)?;
        println!("resuming after epoch {} of {}", trainer.history().len(), settings.epochs);
    }

    let bar = progress::bar("training", trainer.total_steps());
    bar.set_position(trainer.steps_taken() as u64);
    bar.reset_eta();
    let mut saved_at = Instant::now();
    while trainer.history().len() < settings.epochs {
        let epoch = trainer.run_epoch(|| bar.inc(1))?;
        let (number, epochs) = (trainer.history().len(), settings.epochs);
        progress::report(&bar, format!("epoch {number}/{epochs}: {epoch}"), number, epochs);
        if number == epochs || saved_at.elapsed() >= SAVE_EVERY {
            trainer.checkpoint()?.write(&path)?;
            saved_at = Instant::now();
        }
    }
    bar.finish_and_clear();
    let seconds: f64 = trainer.history().iter().map(|epoch| epoch.seconds).sum();
    println!("trained {} in {seconds:.1} s: {}", settings.layers, path.display());
    trainer.checkpoint()
}

fn evaluate(
    cli: &Cli,
    checkpoint: &Checkpoint,
    data: &Dataset,
    device: &Device,
    folder: Option<&Folder>,
) -> Result<()> {
    let epsilon = cli.epsilon.unwrap_or(checkpoint.settings.epsilon);
    let evaluator = Evaluator::new(checkpoint, &data.held_out, device)?;
    let report = evaluator.report(epsilon)?;
    println!("{report}");
    if let Some(folder) = folder {
        charts::draw(folder, &checkpoint.history, &report)?;
        println!("charts: {}", folder.file("{accuracy,training}.svg").display());
        if cli.export {
            evaluator.export(epsilon, &folder.file(folder::PREDICTIONS))?;
        }
    }
    anyhow::ensure!(
        report.counts.broken == 0,
        "the attack broke a certificate: please report this"
    );
    Ok(())
}
