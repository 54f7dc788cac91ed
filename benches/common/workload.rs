//! The calls that the CPU benchmarks time.

#[path = "composed.rs"]
mod composed;

use candle_core::{Result, Tensor, Var};
use candle_logsumexp_bound::nn::{IntervalModule, LogSumExpConv2d, Mode};
use candle_logsumexp_bound::{Interval, Options, logsumexp, logsumexp_bound};
use candle_nn::Conv2dConfig;

/// `lower`, `upper`, `weight` and `bias`.
pub type Arguments = [Tensor; 4];

#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    Bounds,
    Point,
    /// The bounds of a 3×3 convolution that keeps its input's size.
    Convolution,
    /// The bounds at temperature 1, from candle's own ops.
    Composed,
}

pub fn track(arguments: Arguments) -> Result<Arguments> {
    let [lower, upper, weight, bias] =
        arguments.map(|tensor| Var::from_tensor(&tensor).map(Var::into_inner));
    Ok([lower?, upper?, weight?, bias?])
}

/// The outputs and, if the arguments are tracked, their gradients for the sum of the outputs.
pub fn step(op: Op, arguments: &Arguments, options: &Options) -> Result<Vec<Tensor>> {
    let [lower, upper, weight, bias] = arguments;
    let x = Interval::new(lower.clone(), upper.clone())?;
    let ends = |y: Interval| vec![y.lower().clone(), y.upper().clone()];
    let mut results = match op {
        Op::Point => vec![logsumexp(lower, weight, bias, options)?],
        Op::Composed => composed::bounds(arguments)?,
        Op::Bounds => ends(logsumexp_bound(&x, weight, bias, options)?),
        Op::Convolution => {
            let config = Conv2dConfig { padding: 1, ..Default::default() };
            let layer = LogSumExpConv2d::new(weight.clone(), bias.clone(), config, *options)?;
            ends(layer.forward_interval(&x, Mode::Train)?)
        }
    };
    if weight.track_op() {
        let mut loss = results[0].sum_all()?;
        if let Some(upper) = results.get(1) {
            loss = (loss + upper.sum_all()?)?;
        }
        let mut gradients = loss.backward()?;
        results.extend(arguments.iter().filter_map(|argument| gradients.remove(argument)));
    }
    Ok(results)
}
