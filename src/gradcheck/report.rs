//! The measure of error, and the worst finding.

use std::fmt;

use candle_core::Result;

use crate::error::refuse;

/// The number on which autograd and its yardstick disagree most.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GradCheck {
    /// Which argument, counted from 0.
    pub argument: usize,
    /// Which element of that argument; empty if the finding is not about one.
    pub index: Vec<usize>,
    /// Which element of the function's result; empty if the finding is not about one.
    pub output_index: Vec<usize>,
    /// The derivative by autograd, or what else the [`probe`](Self::probe) found.
    pub autograd: f64,
    /// The derivative by central differences, or what else the probe expected.
    pub numerical: f64,
    /// `|autograd − numerical| / max(1, |numerical|)`, or infinity if that is NaN. Where an output's
    /// derivatives by an argument are all under 1, it is instead relative to the largest of them,
    /// after allowing for the error of the differences, if that gives more.
    pub error: f64,
    /// What was tried, in words; `None` for an entry of the Jacobian.
    pub probe: Option<String>,
    /// How many layouts went unchecked because the function refused them, with an error or a panic.
    pub refused_layouts: usize,
}

impl GradCheck {
    /// Whether every error is at most `tolerance`. 1e-6 suits a smooth function in f64.
    pub fn passes(&self, tolerance: f64) -> bool {
        self.error.is_finite() && self.error <= tolerance
    }
}

impl fmt::Display for GradCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { argument, index, output_index, autograd, numerical, error, .. } = self;
        let Some(probe) = &self.probe else {
            return write!(
                f,
                "argument {argument} at {index:?}, output at {output_index:?}: autograd gives \
                 {autograd:?}, central differences give {numerical:?} (error {error:.1e})"
            );
        };
        write!(f, "argument {argument}")?;
        if !index.is_empty() {
            write!(f, " at {index:?}")?;
        }
        if !output_index.is_empty() {
            write!(f, ", output at {output_index:?}")?;
        }
        write!(f, ": {probe} is {autograd:?}, expected {numerical:?} (error {error:.1e})")
    }
}

/// A number, and what an error in it is measured against.
#[derive(Clone, Copy, Default)]
pub(super) struct Expected {
    pub value: f64,
    /// At least 1. The whole difference counts against it, so no allowance can hide a large fault.
    pub size: f64,
    /// The size of this number and its neighbours, however small; 0 if that is unknown.
    pub scale: f64,
    /// How far `value` itself may be off.
    pub allowance: f64,
}

impl Expected {
    pub fn error(self, found: f64) -> f64 {
        let gap = (found - self.value).abs();
        let coarse = gap / self.size;
        let fine = if self.scale > 0.0 { (gap - self.allowance) / self.scale } else { 0.0 };
        if coarse.is_nan() { f64::INFINITY } else { coarse.max(fine) }
    }
}

#[derive(Default)]
pub(super) struct Worst(Option<GradCheck>);

impl Worst {
    /// `place` says where the number is. A later finding must be clearly worse to win, since the
    /// entries of the Jacobian come first and say the most.
    pub fn consider(&mut self, found: f64, expected: Expected, place: impl FnOnce() -> GradCheck) {
        let error = expected.error(found);
        if self.0.as_ref().is_none_or(|worst| error > worst.error * (1.0 + 1e-6)) {
            self.0 =
                Some(GradCheck { autograd: found, numerical: expected.value, error, ..place() });
        }
    }

    pub fn into_report(self) -> Result<GradCheck> {
        match self.0 {
            Some(worst) => Ok(worst),
            None => refuse!("the arguments or the result are empty, expected a gradient to check"),
        }
    }
}

/// The largest finite magnitude, or 0.
pub(super) fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().filter(|value| value.is_finite()).map(f64::abs).fold(0.0, f64::max)
}
