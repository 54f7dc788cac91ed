//! The call that the two peers in Rust are timed on.

use candle_core::{Result, Tensor, Var};
use candle_logsumexp_bound::Options;

use crate::composed;
use crate::shapes::SMALL;

/// `lower`, `upper`, `weight` and `bias`.
pub type Arguments = [Tensor; 4];

pub fn track(arguments: Arguments) -> Result<Arguments> {
    let [lower, upper, weight, bias] =
        arguments.map(|tensor| Var::from_tensor(&tensor).map(Var::into_inner));
    Ok([lower?, upper?, weight?, bias?])
}

/// The bounds and, if the arguments are tracked, their gradients for the sum of the bounds.
pub fn step(is_composed: bool, arguments: &Arguments) -> Result<Vec<Tensor>> {
    let mut results = match is_composed {
        true => composed::bounds(arguments)?,
        false => SMALL.call(arguments, false, &Options::default())?,
    };
    if arguments[0].track_op() {
        let mut gradients = (results[0].sum_all()? + results[1].sum_all()?)?.backward()?;
        results.extend(arguments.iter().filter_map(|argument| gradients.remove(argument)));
    }
    Ok(results)
}
