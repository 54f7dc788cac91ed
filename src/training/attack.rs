//! Projected gradient descent.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::ModuleT;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::Interval;
use crate::error::refuse;
use crate::interval::host_values;
use crate::problem::unravel;

/// Projected gradient descent: searches a box for a point that a model misclassifies.
///
/// It lowers each sample's margin, `logit[label] − max(other logits)`. Step `k` of `n` moves every
/// coordinate against the gradient's sign by `(1 − k/n) / 4` of the box's width, then back into
/// the box. The model runs with `train` off.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_logsumexp_bound::{Interval, training::Pgd};
///
/// let identity = candle_nn::Linear::new(Tensor::eye(2, DType::F32, &Device::Cpu)?, None);
/// let x = Interval::around(&Tensor::new(&[[1f32, 0.]], &Device::Cpu)?, 0.75)?;
/// let worst = Pgd::default().attack(&identity, &x, &Tensor::new(&[0u32], &Device::Cpu)?)?;
/// assert_eq!(worst.to_vec2::<f32>()?, [[0.25, 0.75]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pgd {
    /// 40 by default.
    pub steps: usize,
    /// Decides the random start, alike on every device. 0 by default.
    pub seed: u64,
}

impl Default for Pgd {
    fn default() -> Self {
        Self { steps: 40, seed: 0 }
    }
}

impl Pgd {
    /// Sets [`steps`](#structfield.steps).
    #[must_use]
    pub fn steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    /// Sets [`seed`](#structfield.seed).
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// For each sample of the finite box `x`, the point with the lowest margin that the search
    /// met, starting from a random one. A NaN logit counts as the lowest margin of all.
    ///
    /// # Errors
    /// Unless `labels` are integers `[B]` and the model returns `[B, K]`. An infinite box, or a label
    /// outside `0..K`, is an error on the CPU. On a GPU, where looking would block, the first gives
    /// meaningless points and the second leaves its sample at the start.
    pub fn attack(
        &self,
        model: &(impl ModuleT + ?Sized),
        x: &Interval,
        labels: &Tensor,
    ) -> Result<Tensor> {
        let (lower, upper) = (x.lower().detach(), x.upper().detach());
        if lower.elem_count() == 0 {
            return self.attack_from(model, x, labels, &lower);
        }
        let mut rng = StdRng::seed_from_u64(self.seed);
        let shares: Vec<f32> = (0..lower.elem_count()).map(|_| rng.random()).collect();
        let shares = Tensor::from_vec(shares, lower.shape(), &Device::Cpu)?;
        let shares = shares.to_dtype(lower.dtype())?.to_device(lower.device())?;
        self.attack_from(model, x, labels, &(&lower + (shares * (upper - &lower)?)?)?)
    }

    /// As [`attack`](Self::attack), from the point of `x` nearest to `start`. It draws nothing on
    /// the host, so it can be part of a [captured step](super::CapturedStep).
    pub fn attack_from(
        &self,
        model: &(impl ModuleT + ?Sized),
        x: &Interval,
        labels: &Tensor,
        start: &Tensor,
    ) -> Result<Tensor> {
        let (lower, upper) = (x.lower().detach(), x.upper().detach());
        check_labels(&lower, labels)?;
        if (start.dtype(), start.dims()) != (lower.dtype(), lower.dims()) {
            refuse!(
                "start is {:?} {:?}, expected {:?} {:?} like x",
                start.dtype(),
                start.dims(),
                lower.dtype(),
                lower.dims()
            );
        }
        if lower.elem_count() == 0 {
            return Ok(lower);
        }
        let width = (&upper - &lower)?;
        check_bounded(&width)?;
        let mut each_sample = vec![1; lower.rank()];
        each_sample[0] = lower.dim(0)?;

        let visit = |point: &Tensor| -> Result<(Var, Tensor)> {
            let point = Var::from_tensor(&point.maximum(&lower)?.minimum(&upper)?)?;
            let margins = margins(&model.forward_t(&point, false)?, labels)?;
            Ok((point, margins))
        };
        let (mut point, mut margins) = visit(&start.detach())?;
        let (mut worst, mut lowest) = (point.as_detached_tensor(), margins.detach());
        for step in 0..self.steps {
            let Some(slope) = margins.backward()?.remove(&point) else { break };
            let length = (1.0 - step as f64 / self.steps as f64) / 4.0;
            let stride = (slope.detach().sign()? * (&width * length)?)?;
            (point, margins) = visit(&(point.as_detached_tensor() - stride)?)?;

            let is_lower = margins.detach().lt(&lowest)?;
            lowest = is_lower.where_cond(&margins.detach(), &lowest)?;
            let is_lower = is_lower.reshape(each_sample.as_slice())?.broadcast_as(lower.shape())?;
            worst = is_lower.where_cond(&point.as_detached_tensor(), &worst)?;
        }
        Ok(worst)
    }
}

fn check_bounded(width: &Tensor) -> Result<()> {
    if !width.device().is_cpu() {
        return Ok(());
    }
    if let Some(at) = host_values(width)?.iter().position(|width| width.is_infinite()) {
        refuse!(
            "x has an infinite width at {:?}, expected a finite box to attack",
            unravel(at, width.dims())
        );
    }
    Ok(())
}

pub(super) fn check_labels(x: &Tensor, labels: &Tensor) -> Result<()> {
    if x.rank() == 0 || labels.dims() != &x.dims()[..1] || !labels.dtype().is_int() {
        refuse!(
            "x is {:?} and labels are {:?} {:?}, expected [B, ...] and integers [B]",
            x.dims(),
            labels.dtype(),
            labels.dims()
        );
    }
    Ok(())
}

/// `[B]`: how far each label's logit lies above the best of the others, or −∞ in place of NaN.
pub(super) fn margins(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let samples = labels.dim(0)?;
    let classes = match *logits.dims() {
        [rows, classes @ (2..)] if rows == samples => classes,
        _ => refuse!(
            "the model's output is {:?}, expected logits [{samples}, K] with K of 2 or more",
            logits.dims()
        ),
    };
    let is_label = one_hot(labels, classes)?;
    let zeros = logits.zeros_like()?;
    // A row with no label divides 0 by 0.
    let own = is_label.where_cond(logits, &zeros)?.sum_keepdim(1)?;
    let own = (own / is_label.max_keepdim(1)?.to_dtype(logits.dtype())?)?;
    let leads = is_label.where_cond(&(&zeros + f64::INFINITY)?, &own.broadcast_sub(logits)?)?;
    leads.eq(&leads)?.where_cond(&leads, &(zeros - f64::INFINITY)?)?.min(1)
}

/// `[B, K]` of u8.
fn one_hot(labels: &Tensor, classes: usize) -> Result<Tensor> {
    let labels = match labels.dtype() {
        // candle has no CUDA kernel that converts these two.
        DType::I16 | DType::I32 => {
            labels.to_device(&Device::Cpu)?.to_dtype(DType::I64)?.to_device(labels.device())?
        }
        _ => labels.to_dtype(DType::I64)?,
    };
    if labels.device().is_cpu() {
        check_classes(&labels, classes)?;
    }
    let classes = Tensor::arange(0, classes as i64, labels.device())?;
    labels.unsqueeze(1)?.broadcast_eq(&classes.unsqueeze(0)?)
}

/// Reads `labels`, which are i64.
pub(super) fn check_classes(labels: &Tensor, classes: usize) -> Result<()> {
    let mut values = labels.to_vec1::<i64>()?.into_iter().enumerate();
    if let Some((at, label)) = values.find(|(_, label)| !(0..classes as i64).contains(label)) {
        refuse!("labels[{at}] is {label}, expected a class in 0..{classes}");
    }
    Ok(())
}
