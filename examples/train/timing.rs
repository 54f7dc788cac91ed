//! `--time`: what a step costs, captured or not, and what waiting for it adds.

use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::Device;
use candle_logsumexp_bound::training::keep_freed_memory;

use crate::data::Images;
use crate::settings::Settings;
use crate::trainer::Trainer;

/// Enough for the first run, the recording and its first check.
const WARM_UP_STEPS: usize = 4;
const LAP: Duration = Duration::from_millis(20);
const LAPS: usize = 5;

/// What the host does after each step.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Nothing,
    ReadLoss,
    Synchronise,
}

pub fn report(settings: &Settings, images: &Images, device: &Device) -> Result<()> {
    println!("ms a step of {}, the median of {LAPS} laps:", settings.layers);
    println!("  freed memory  step        no wait  reading the loss  synchronising");
    // The pool's setting cannot be undone, so the default is timed first.
    for memory in ["handed back", "kept"] {
        for capture in [false, true] {
            let mut trainer = Trainer::new(settings.clone(), images, device, capture)?;
            if trainer.is_captured() == capture {
                let waits = [Wait::Nothing, Wait::ReadLoss, Wait::Synchronise];
                let [none, read, sync] = waits.map(|wait| time(&mut trainer, device, wait));
                let step = if capture { "captured" } else { "uncaptured" };
                println!("  {memory:12}  {step:10}  {:7.3}  {:16.3}  {:13.3}", none?, read?, sync?);
            }
        }
        if !device.is_cuda() {
            break;
        }
        keep_freed_memory(device)?;
    }
    Ok(())
}

fn time(trainer: &mut Trainer, device: &Device, wait: Wait) -> Result<f64> {
    let plan = trainer.plan()?;
    let mut lap = |steps: usize| {
        let start = Instant::now();
        for step in 0..steps {
            let result = trainer.step(&plan, step % trainer.steps_per_epoch())?;
            if wait == Wait::Synchronise {
                device.synchronize()?;
            } else if wait == Wait::ReadLoss || step + 1 == steps {
                result.get(0)?.to_scalar::<f32>()?;
            }
        }
        anyhow::Ok(start.elapsed().as_secs_f64() / steps as f64)
    };
    lap(WARM_UP_STEPS)?;
    let steps = (LAP.as_secs_f64() / lap(WARM_UP_STEPS)?).ceil() as usize;
    let mut laps = (0..LAPS).map(|_| lap(steps)).collect::<Result<Vec<_>>>()?;
    laps.sort_by(f64::total_cmp);
    Ok(1e3 * laps[LAPS / 2])
}
