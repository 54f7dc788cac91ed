//! Reports a checkpoint's clean, attacked and certified accuracy.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_logsumexp_bound::nn;
use candle_logsumexp_bound::training::{Accuracy, Evaluation, Pgd};
use candle_nn::ModuleT;

use crate::checkpoint::Checkpoint;
use crate::data::Images;
use crate::progress;

/// The curve has this many intervals up to ε, and as many beyond.
const CURVE_STEPS: usize = 4;

#[derive(Debug, PartialEq)]
pub struct Report {
    pub epsilon: f64,
    pub counts: Accuracy,
    /// Images certified at radii from 0 to twice `epsilon`.
    pub curve: Vec<(f64, usize)>,
}

impl Report {
    pub fn percent(&self, count: usize) -> f64 {
        100.0 * count as f64 / self.counts.samples as f64
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Accuracy { samples, clean, attacked, certified, broken, .. } = self.counts;
        let [clean, attacked, certified] = [clean, attacked, certified].map(|n| self.percent(n));
        writeln!(f, "on {samples} held-out images, at ε = {}:", self.epsilon)?;
        writeln!(f, "  clean      {clean:6.2}%")?;
        writeln!(f, "  attacked   {attacked:6.2}%  (PGD, {} steps)", Pgd::default().steps)?;
        write!(f, "  certified  {certified:6.2}%  (rounded outward; the attack broke {broken})")
    }
}

/// A saved network and held-out images, on a device.
pub struct Evaluator {
    model: nn::Classifier,
    /// Pixels and labels.
    batches: Vec<(Tensor, Tensor)>,
    evaluation: Evaluation,
}

impl Evaluator {
    pub fn new(saved: &Checkpoint, images: &Images, device: &Device) -> Result<Self> {
        let trained_on = &saved.settings.data;
        ensure!(
            images.shape == trained_on.shape() && images.classes() <= trained_on.classes,
            "the images are {:?} in {} classes, but the checkpoint is for {:?} in {}: check --data",
            images.shape,
            images.classes(),
            trained_on.shape(),
            trained_on.classes
        );
        let attack = Pgd::default().seed(saved.settings.seed);
        let evaluation = Evaluation::default().range(0.0, 1.0).attack(attack);
        let batches = images.batches(evaluation.batch, device)?;
        Ok(Self { model: saved.model(device)?, batches, evaluation })
    }

    pub fn report(&self, epsilon: f64) -> Result<Report> {
        let radii = (0..=2 * CURVE_STEPS).map(|step| epsilon * (step as f64 / CURVE_STEPS as f64));
        let curve = radii.map(|radius| (radius, 0)).collect();
        let mut report = Report { epsilon, counts: Accuracy::default(), curve };
        let bar = progress::bar("evaluating", self.batches.len());
        for (number, (pixels, labels)) in (0..).zip(&self.batches) {
            let attack = self.evaluation.attack;
            let evaluation = self.evaluation.attack(attack.seed(attack.seed.wrapping_add(number)));
            report.counts += evaluation.accuracy(&self.model, pixels, labels, epsilon)?;
            for (radius, total) in &mut report.curve {
                let certified = evaluation.certified(&self.model, pixels, labels, *radius)?;
                *total += certified.into_iter().filter(|&certified| certified).count();
            }
            bar.inc(1);
        }
        bar.finish_and_clear();
        Ok(report)
    }

    /// Saves each image with its label, logits and certificate, to check another implementation.
    pub fn export(&self, epsilon: f64, path: &Path) -> Result<()> {
        let mut columns: HashMap<_, Vec<_>> = HashMap::new();
        for (pixels, labels) in &self.batches {
            let certified = self.evaluation.certified(&self.model, pixels, labels, epsilon)?;
            for (name, tensor) in [
                ("pixels", pixels.clone()),
                ("labels", labels.clone()),
                ("logits", self.model.forward_t(pixels, false)?.detach()),
                (
                    "certified",
                    Tensor::from_iter(certified.into_iter().map(u8::from), &Device::Cpu)?,
                ),
            ] {
                columns.entry(name).or_default().push(tensor.to_device(&Device::Cpu)?);
            }
        }
        let mut tensors = HashMap::from([("epsilon", Tensor::new(epsilon, &Device::Cpu)?)]);
        for (name, batches) in columns {
            tensors.insert(name, Tensor::cat(&batches, 0)?);
        }
        let saved = candle_core::safetensors::save(&tensors, path);
        saved.with_context(|| format!("cannot save {}", path.display()))
    }
}
