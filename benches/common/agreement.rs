//! Checks a result before it is timed.

use candle_core::{DType, Device, Result, Tensor, bail};

/// An entry this large is a mask, and does not set the scale for the others.
const HUGE: f64 = 1e30;
const PEER_TOLERANCE: f64 = 1e-3;

/// The check for another implementation, whose order of additions is its own.
pub fn check(who: &str, actual: &[Tensor], expected: &[Tensor]) -> Result<()> {
    if actual.len() != expected.len() {
        bail!("{who} gave {} tensors, expected {}", actual.len(), expected.len());
    }
    actual.iter().zip(expected).enumerate().try_for_each(|(number, (actual, expected))| {
        if is_plainly_within(actual, expected, PEER_TOLERANCE)? {
            return Ok(());
        }
        within(&format!("{who}, result {number}"), actual, expected, PEER_TOLERANCE, false)
    })
}

/// A quick test on `expected`'s device, which spares a large tensor that passes its download.
fn is_plainly_within(actual: &Tensor, expected: &Tensor, tolerance: f64) -> Result<bool> {
    if actual.elem_count() != expected.elem_count() {
        return Ok(false);
    }
    let expected = expected.detach();
    let actual = actual.detach().to_device(expected.device())?.reshape(expected.shape())?;
    let scale =
        expected.abs()?.max_keepdim(0)?.max_all()?.to_dtype(DType::F64)?.to_scalar::<f64>()?;
    let is_close = (actual - expected)?.abs()?.le(tolerance * scale)?;
    Ok(scale < HUGE && is_close.min_keepdim(0)?.min_all()?.to_scalar::<u8>()? == 1)
}

/// `tolerance` is relative to the largest expected entry. NaN passes only with `allow_nan`, and then
/// only where it is expected.
pub fn within(
    what: &str,
    actual: &Tensor,
    expected: &Tensor,
    tolerance: f64,
    allow_nan: bool,
) -> Result<()> {
    let values = |tensor: &Tensor| {
        tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()
    };
    let (actual, expected) = (values(actual)?, values(expected)?);
    let sizes = expected.iter().map(|value| value.abs());
    let scale = sizes.filter(|&size| size < HUGE).fold(0.0, f64::max);
    let is_close = |&(&actual, &expected): &(&f64, &f64)| match expected.is_finite() {
        true => (actual - expected).abs() <= tolerance * scale.max(expected.abs()),
        false => allow_nan && actual.is_nan() && expected.is_nan(),
    };
    let close = actual.iter().zip(&expected).take_while(is_close).count();
    if close < actual.len().max(expected.len()) {
        let (actual, expected) = (actual.get(close), expected.get(close));
        bail!("{what}: entry {close} is {actual:?}, expected {expected:?}");
    }
    Ok(())
}
