//! A fixed scale and shift.

use candle_core::{Result, Tensor};
use candle_nn::Module;

use super::arithmetic::unless_infinite;
use super::precision::Precision;
use super::{IntervalModule, Mode, rounding};
use crate::Interval;
use crate::error::refuse;

/// `y = scale·x + shift` with fixed scalars, for standardising a model's input.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_logsumexp_bound::Interval;
/// use candle_logsumexp_bound::nn::{Affine, IntervalModule, Mode};
///
/// let x = Interval::around(&Tensor::new(&[3f32], &Device::Cpu)?, 1.0)?;
/// let y = Affine::new(-2.0, 1.0)?.forward_interval(&x, Mode::Eval)?;
/// assert_eq!(y.lower().to_vec1::<f32>()?, [-7.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Affine {
    scale: f64,
    shift: f64,
}

impl Affine {
    /// Fails unless both numbers are finite.
    pub fn new(scale: f64, shift: f64) -> Result<Self> {
        if !(scale.is_finite() && shift.is_finite()) {
            refuse!("affine: scale is {scale} and shift is {shift}, expected both to be finite");
        }
        Ok(Self { scale, shift })
    }
}

impl Module for Affine {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if x.dtype().is_int() {
            return x.affine(self.scale, self.shift);
        }
        let precision = Precision::of_points(x)?;
        precision.narrow(&precision.widen(x)?.affine(self.scale, self.shift)?)
    }
}

impl IntervalModule for Affine {
    fn forward_interval(&self, x: &Interval, mode: Mode) -> Result<Interval> {
        if x.lower().elem_count() == 0 {
            return Ok(x.clone());
        }
        let precision = Precision::of_interval(x, mode);
        if self.scale > 0. && !precision.is_outward() {
            return x.map_ends(|end| self.forward(end));
        }
        let bound = |end: &Tensor, outward: f64| {
            let end = precision.widen(end)?;
            let end = if self.scale == 0. { unless_infinite(&end)? } else { end };
            let value = end.affine(self.scale, self.shift)?;
            if !precision.is_outward() {
                return Ok(value);
            }
            let size = end.detach().abs()?.affine(self.scale.abs(), self.shift.abs())?;
            value + (rounding::sum_error(&size, 2)? * outward)?
        };
        let ends = if self.scale < 0. { [x.upper(), x.lower()] } else { [x.lower(), x.upper()] };
        precision.interval(&bound(ends[0], -1.)?, &bound(ends[1], 1.)?)
    }
}
