//! Joining layers: one after another, and from feature maps to vectors.

use std::fmt;

use candle_core::{Result, Tensor};
use candle_nn::{Module, ModuleT};

use super::{IntervalModule, Mode};
use crate::Interval;

/// Layers applied in order, to points or to intervals.
#[derive(Default)]
pub struct Sequential {
    layers: Vec<Box<dyn IntervalModule + Send + Sync>>,
}

/// An empty [`Sequential`], which passes its input through.
pub fn seq() -> Sequential {
    Sequential::default()
}

impl Sequential {
    /// Appends a layer.
    #[must_use]
    pub fn push(mut self, layer: impl IntervalModule + Send + Sync + 'static) -> Self {
        self.layers.push(Box::new(layer));
        self
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequential({} layers)", self.layers.len())
    }
}

impl ModuleT for Sequential {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.layers.iter().try_fold(x.clone(), |x, layer| layer.forward_t(&x, train))
    }
}

impl IntervalModule for Sequential {
    fn forward_interval(&self, x: &Interval, mode: Mode) -> Result<Interval> {
        self.layers.iter().try_fold(x.clone(), |x, layer| layer.forward_interval(&x, mode))
    }
}

/// Merges every axis after the batch's: `[B, C, *spatial]` becomes `[B, features]`.
#[derive(Clone, Copy, Debug)]
pub struct Flatten;

impl Module for Flatten {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.flatten_from(1)
    }
}

impl IntervalModule for Flatten {
    fn forward_interval(&self, x: &Interval, _: Mode) -> Result<Interval> {
        x.map_ends(|end| self.forward(end))
    }
}
