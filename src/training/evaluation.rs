//! Accuracies and certified radii over a data set, a batch at a time.

use std::ops::AddAssign;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::ModuleT;

use super::Pgd;
use super::attack::{check_classes, check_labels, margins};
use crate::Interval;
use crate::error::refuse;
use crate::nn::Classifier;

/// Halvings of the search for a radius.
const BISECTIONS: usize = 16;

/// Counts of samples. With none `broken`, `certified ≤ attacked ≤ clean ≤ samples`.
///
/// ```
/// # use candle_logsumexp_bound::training::Accuracy;
/// let mut total = Accuracy::default();
/// total += Accuracy::default();
/// assert_eq!(total.samples, 0);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Accuracy {
    /// All of them.
    pub samples: usize,
    /// Those whose label has strictly the largest logit.
    pub clean: usize,
    /// Those of the clean ones that the attack did not turn.
    pub attacked: usize,
    /// Those with a certificate, rounded outward.
    pub certified: usize,
    /// Those certified but not among the attacked ones. Anything but 0 means an unsound layer, unless
    /// a margin is so small that the logits' own rounding hides it, as it can in f16 and bf16.
    pub broken: usize,
}

impl AddAssign for Accuracy {
    fn add_assign(&mut self, other: Self) {
        self.samples += other.samples;
        self.clean += other.clean;
        self.attacked += other.attacked;
        self.certified += other.certified;
        self.broken += other.broken;
    }
}

/// Evaluates a [`Classifier`] on ℓ∞ balls around its inputs, a batch at a time.
///
/// Every method takes inputs `[N, C, *spatial]` on the model's device, and `[N]` integer labels on
/// any device. It waits for the device, and refuses a label that is not one of the model's classes.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_logsumexp_bound::{nn, training::Evaluation};
///
/// let head = candle_nn::Linear::new(Tensor::eye(2, DType::F32, &Device::Cpu)?, None);
/// let model = nn::Classifier::new(nn::seq(), head)?;
/// let inputs = Tensor::new(&[[1f32, 0.], [0.6, 0.5], [0., 1.]], &Device::Cpu)?;
/// let labels = Tensor::new(&[0u32, 0, 0], &Device::Cpu)?;
///
/// let evaluation = Evaluation::default().range(0.0, 1.0);
/// let accuracy = evaluation.accuracy(&model, &inputs, &labels, 0.1)?;
/// assert_eq!((accuracy.clean, accuracy.attacked, accuracy.certified), (2, 1, 1));
/// assert_eq!(evaluation.certified(&model, &inputs, &labels, 0.1)?, [true, false, false]);
///
/// let radii = evaluation.radii(&model, &inputs, &labels, 1.0)?;
/// assert!(radii.iter().zip([0.5, 0.05, 0.]).all(|(found, real)| (real - found).abs() < 1e-4));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// How many samples go through the model at once. 256 by default.
    pub batch: usize,
    /// The least and the greatest valid input, to which each ball is cut. Unlimited by default.
    pub range: [f64; 2],
    /// Batch `n` is attacked with this seed plus `n`.
    pub attack: Pgd,
}

impl Default for Evaluation {
    fn default() -> Self {
        Self { batch: 256, range: [f64::NEG_INFINITY, f64::INFINITY], attack: Pgd::default() }
    }
}

impl Evaluation {
    /// Sets [`batch`](#structfield.batch).
    #[must_use]
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Sets [`range`](#structfield.range). An input outside it is an error.
    #[must_use]
    pub fn range(self, min: f64, max: f64) -> Self {
        Self { range: [min, max], ..self }
    }

    /// Sets [`attack`](#structfield.attack).
    #[must_use]
    pub fn attack(self, attack: Pgd) -> Self {
        Self { attack, ..self }
    }

    /// Clean, attacked and certified accuracy at the radius `epsilon`.
    pub fn accuracy(
        &self,
        model: &Classifier,
        inputs: &Tensor,
        labels: &Tensor,
        epsilon: f64,
    ) -> Result<Accuracy> {
        check_radius("epsilon", epsilon, inputs)?;
        let mut total = Accuracy::default();
        for (number, (inputs, labels)) in (0..).zip(self.batches(model, inputs, labels)?) {
            let is_right = |points: &Tensor| {
                let margins = margins(&model.forward_t(points, false)?.detach(), &labels)?;
                flags(&margins.gt(&margins.zeros_like()?)?)
            };
            let ball = self.cut(Interval::around(&inputs, epsilon)?)?;
            let attack = self.attack.seed(self.attack.seed.wrapping_add(number));
            let survived = is_right(&attack.attack(model, &ball, &labels)?)?;
            let certified = self.certify(model, &inputs, &labels, epsilon)?;
            for (sample, clean) in is_right(&inputs)?.into_iter().enumerate() {
                let (attacked, certified) = (clean && survived[sample], certified[sample]);
                total += Accuracy {
                    samples: 1,
                    clean: clean.into(),
                    attacked: attacked.into(),
                    certified: certified.into(),
                    broken: (certified && !attacked).into(),
                };
            }
        }
        Ok(total)
    }

    /// Whether each sample is certified at the radius `epsilon`, with no attack.
    pub fn certified(
        &self,
        model: &Classifier,
        inputs: &Tensor,
        labels: &Tensor,
        epsilon: f64,
    ) -> Result<Vec<bool>> {
        check_radius("epsilon", epsilon, inputs)?;
        let mut certified = Vec::new();
        for (inputs, labels) in self.batches(model, inputs, labels)? {
            certified.extend(self.certify(model, &inputs, &labels, epsilon)?);
        }
        Ok(certified)
    }

    /// Each sample's certified radius, up to `limit`. A bisection finds it from below, to within
    /// `limit / 2¹⁶` or the precision of the inputs' dtype. 0 means that no radius was certified.
    pub fn radii(
        &self,
        model: &Classifier,
        inputs: &Tensor,
        labels: &Tensor,
        limit: f64,
    ) -> Result<Vec<f64>> {
        check_radius("limit", limit, inputs)?;
        let mut radii = Vec::new();
        for (inputs, labels) in self.batches(model, inputs, labels)? {
            let mut each_sample = vec![1; inputs.rank()];
            each_sample[0] = inputs.dim(0)?;
            let at_limit = self.certify(model, &inputs, &labels, limit)?;
            let mut found: Vec<f64> =
                at_limit.iter().map(|&is| if is { limit } else { 0.0 }).collect();
            for halvings in 1..=BISECTIONS {
                let gap = limit / (1 << halvings) as f64;
                let tried = found.iter().map(|radius| (radius + gap).min(limit));
                // The radius that counts is the one that the inputs' dtype can hold.
                let tried = Tensor::from_iter(tried, &Device::Cpu)?.to_dtype(inputs.dtype())?;
                let on_device =
                    tried.reshape(each_sample.as_slice())?.to_device(inputs.device())?;
                let ball = self.cut(Interval::with_radii_outward(&inputs, &on_device)?)?;
                let certified = flags(&model.certified(&ball, &labels)?)?;
                let tried = tried.to_dtype(DType::F64)?.to_vec1::<f64>()?;
                for ((radius, tried), certified) in found.iter_mut().zip(tried).zip(certified) {
                    if certified {
                        *radius = tried.clamp(*radius, limit);
                    }
                }
            }
            radii.append(&mut found);
        }
        Ok(radii)
    }

    fn cut(&self, ball: Interval) -> Result<Interval> {
        ball.clamp(self.range[0], self.range[1])
    }

    fn certify(
        &self,
        model: &Classifier,
        inputs: &Tensor,
        labels: &Tensor,
        radius: f64,
    ) -> Result<Vec<bool>> {
        flags(&model.certified(&self.cut(Interval::around_outward(inputs, radius)?)?, labels)?)
    }

    /// Checks the whole data set, and cuts it into views.
    fn batches(
        &self,
        model: &Classifier,
        inputs: &Tensor,
        labels: &Tensor,
    ) -> Result<Vec<(Tensor, Tensor)>> {
        let [min, max] = self.range;
        if self.batch == 0 {
            refuse!("evaluation: batch is 0, expected 1 or more");
        }
        if min.is_nan() || max.is_nan() || min > max {
            refuse!("evaluation: the range is {min} to {max}, expected min ≤ max");
        }
        check_labels(inputs, labels)?;
        let samples = labels.elem_count();
        if samples == 0 {
            return Ok(Vec::new());
        }
        let labels = labels.to_device(&Device::Cpu)?.to_dtype(DType::I64)?;
        check_classes(&labels, model.head().weight().dim(0)?)?;
        let labels = labels.to_device(inputs.device())?;
        let batch = |first: usize| {
            let size = self.batch.min(samples - first);
            let inputs = inputs.detach().narrow(0, first, size)?;
            self.check_range(&inputs, first)?;
            Ok((inputs, labels.narrow(0, first, size)?))
        };
        (0..samples).step_by(self.batch).map(batch).collect()
    }

    /// Cutting the ball of an input outside the range would certify some other point.
    fn check_range(&self, inputs: &Tensor, first_sample: usize) -> Result<()> {
        let [min, max] = self.range;
        if inputs.elem_count() == 0 {
            return Ok(());
        }
        // Clamping rounds the limits outward, as it does for the balls.
        let cut = self.cut(Interval::new(inputs.clone(), inputs.clone())?)?;
        let outside = cut.lower().lt(inputs)?.maximum(&cut.lower().gt(inputs)?)?;
        let outside = flags(&outside.reshape((inputs.dim(0)?, ()))?.max(1)?)?;
        if let Some(at) = outside.iter().position(|&outside| outside) {
            refuse!(
                "evaluation: sample {} has a value outside the range, expected {min} to {max}",
                first_sample + at
            );
        }
        Ok(())
    }
}

fn check_radius(name: &str, radius: f64, inputs: &Tensor) -> Result<()> {
    let dtype = inputs.dtype();
    let width = Tensor::new(2.0 * radius, &Device::Cpu)?.to_dtype(dtype)?.to_dtype(DType::F64)?;
    if !(radius >= 0.0 && width.to_scalar::<f64>()?.is_finite()) {
        refuse!(
            "evaluation: {name} is {radius:?}, expected 0 or more, and twice it finite in {dtype:?}"
        );
    }
    Ok(())
}

fn flags(tensor: &Tensor) -> Result<Vec<bool>> {
    Ok(tensor.to_vec1::<u8>()?.into_iter().map(|flag| flag != 0).collect())
}
