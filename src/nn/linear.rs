//! Intervals through affine maps: candle-nn's `Linear` and `Conv2d`, and a fixed scale and shift.

use candle_core::conv::CudnnFwdAlgo;
use candle_core::{DType, Result, Tensor};
use candle_nn::{Conv2d, Linear, Module};

use super::{IntervalModule, Mode, rounding};
use crate::Interval;
use crate::error::refuse;
use crate::problem::Window;

pub(super) fn centre_and_radius(x: &Interval) -> Result<(Tensor, Tensor)> {
    let (lower, upper) = ((x.lower() * 0.5)?, (x.upper() * 0.5)?);
    Ok(((&upper + &lower)?, (upper - lower)?))
}

/// The parameters of an affine map whose outputs run along the weight's first axis.
pub(super) struct Parameters {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Parameters {
    /// Checks the dtype here, since outward rounding's conversions would hide a mismatch.
    pub fn new(weight: &Tensor, bias: Option<&Tensor>, x: &Interval) -> Result<Self> {
        let dtype = x.lower().dtype();
        if weight.dtype() != dtype {
            refuse!("x is {dtype:?}, expected the weight's dtype, {:?}", weight.dtype());
        }
        Ok(Self { weight: weight.clone(), bias: bias.cloned() })
    }

    pub fn map(&self, f: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self { weight: f(&self.weight)?, bias: self.bias.as_ref().map(f).transpose()? })
    }

    pub fn linear(&self, x: &Tensor) -> Result<Tensor> {
        Linear::new(self.weight.clone(), self.bias.clone()).forward(x)
    }

    /// The ends `apply(centre) ∓ |weight|·radius`, rounded to nearest.
    fn ends(
        &self,
        x: &Interval,
        apply: impl Fn(&Self, &Tensor) -> Result<Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let (centre, radius) = centre_and_radius(x)?;
        let centre = apply(self, &centre)?;
        let radius = apply(&Self { weight: self.weight.abs()?, bias: None }, &radius)?;
        Ok(((&centre - &radius)?, (centre + radius)?))
    }

    fn bound(
        &self,
        x: &Interval,
        mode: Mode,
        apply: impl Fn(&Self, &Tensor) -> Result<Tensor>,
    ) -> Result<Interval> {
        if mode != Mode::Outward {
            let (lower, upper) = self.ends(x, apply)?;
            return Interval::new(lower, upper);
        }
        let dtype = x.lower().dtype();
        let (wide, x) = (self.map(|p| p.to_dtype(DType::F64))?, rounding::in_f64(x)?);
        let (lower, upper) = wide.ends(&x, &apply)?;
        let magnitude = apply(&wide.map(|p| p.detach().abs())?, &rounding::magnitude(&x)?)?;
        let terms: usize = self.weight.dims().iter().skip(1).product();
        let error = rounding::sum_error(&magnitude, terms + 3)?;
        rounding::enclose(&(lower - &error)?, &(upper + error)?, dtype)
    }
}

impl IntervalModule for Linear {
    fn forward_interval(&self, x: &Interval, mode: Mode) -> Result<Interval> {
        Parameters::new(self.weight(), self.bias(), x)?.bound(x, mode, Parameters::linear)
    }
}

impl IntervalModule for Conv2d {
    fn forward_interval(&self, x: &Interval, mode: Mode) -> Result<Interval> {
        let mut config = *self.config();
        // candle's convolution panics on a window that does not fit.
        Window::new(x.lower().dims(), self.weight().dims(), &config)?;
        if mode == Mode::Outward {
            // The error bound is for sums of products, which FFT and Winograd algorithms are not.
            config.cudnn_fwd_algo = Some(CudnnFwdAlgo::ImplicitGemm);
        }
        Parameters::new(self.weight(), self.bias(), x)?.bound(x, mode, |parameters, x| {
            Conv2d::new(parameters.weight.clone(), parameters.bias.clone(), config).forward(x)
        })
    }
}

/// `y = scale·x + shift` with fixed scalars, for standardising a model's input.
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

    fn ends(&self, x: &Interval) -> Result<(Tensor, Tensor)> {
        let (lower, upper) = (self.forward(x.lower())?, self.forward(x.upper())?);
        Ok(if self.scale < 0. { (upper, lower) } else { (lower, upper) })
    }
}

impl Module for Affine {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.affine(self.scale, self.shift)
    }
}

impl IntervalModule for Affine {
    fn forward_interval(&self, x: &Interval, mode: Mode) -> Result<Interval> {
        if mode != Mode::Outward {
            let (lower, upper) = self.ends(x)?;
            return Interval::new(lower, upper);
        }
        let wide = rounding::in_f64(x)?;
        let (lower, upper) = self.ends(&wide)?;
        let magnitude = rounding::magnitude(&wide)?.affine(self.scale.abs(), self.shift.abs())?;
        let error = rounding::sum_error(&magnitude, 2)?;
        rounding::enclose(&(lower - &error)?, &(upper + error)?, x.lower().dtype())
    }
}
