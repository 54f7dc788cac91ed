//! The bounds at temperature 1, from candle's own ops.

use std::f64::consts::LN_2;

use candle_core::{Result, Tensor};

/// What a careful user would write: centre and radius, with all scaling done on the small tensors.
pub fn bounds([lower, upper, weight, bias]: &[Tensor; 4]) -> Result<Vec<Tensor>> {
    let centre = ((lower + upper)? * (LN_2 / 2.0))?.unsqueeze(1)?;
    let radius = ((upper - lower)? * (LN_2 / 2.0))?.unsqueeze(1)?;
    let middle = centre.broadcast_mul(weight)?.broadcast_add(&(bias * LN_2)?)?;
    let spread = radius.broadcast_mul(&weight.abs()?)?;
    [(&middle - &spread)?, (&middle + &spread)?]
        .iter()
        .map(|terms| terms.log_sum_exp(2)? / LN_2)
        .collect()
}
