//! Interval arithmetic that follows a [`Mode`], for writing layers.

use candle_core::scalar::{TensorOrScalar, TensorScalar};
use candle_core::{DType, Result, Tensor};

use super::precision::Precision;
use super::rounding::filled_like;
use super::{Affine, IntervalModule, Mode};
use crate::Interval;
use crate::error::refuse;
use crate::problem::check_compatible;

/// 0 in place of ±∞, for an end that is multiplied by 0.
pub(super) fn unless_infinite(x: &Tensor) -> Result<Tensor> {
    let infinite = x.detach().abs()?.eq(&filled_like(x, f64::INFINITY)?)?;
    infinite.where_cond(&x.zeros_like()?, x)
}

/// `x · factor` for tensors of one shape, where 0 · ∞ is 0.
pub(super) fn times(x: &Tensor, factor: &Tensor) -> Result<Tensor> {
    factor.eq(&factor.zeros_like()?)?.where_cond(&unless_infinite(x)?, x)? * factor
}

/// The smaller and the larger of each pair. candle's `minimum` and `maximum` drop NaN; here it
/// stays on one of the two.
pub(super) fn ordered(a: &Tensor, b: &Tensor) -> Result<(Tensor, Tensor)> {
    let swapped = a.gt(b)?;
    Ok((swapped.where_cond(b, a)?, swapped.where_cond(a, b)?))
}

/// Both ends of `x` and of `other`, widened and broadcast to one shape.
fn broadcast(
    precision: &Precision,
    x: &Interval,
    (name, other): (&str, [&Tensor; 2]),
) -> Result<[Tensor; 4]> {
    check_compatible((name, other[0]), ("x", x.lower()))?;
    let Ok(shape) = x.lower().shape().broadcast_shape_binary_op(other[0].shape(), "") else {
        refuse!(
            "{name} has shape {:?}, expected one that broadcasts with x's {:?}",
            other[0].dims(),
            x.lower().dims()
        );
    };
    let spread = |end: &Tensor| match end.shape() == &shape {
        true => precision.widen(end),
        false => precision.widen(end)?.broadcast_as(&shape),
    };
    Ok([spread(x.lower())?, spread(x.upper())?, spread(other[0])?, spread(other[1])?])
}

/// Each method takes the [`Mode`] that its layer was given, and keeps the
/// [contract](IntervalModule::forward_interval) of that mode. Operands broadcast.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_logsumexp_bound::Interval;
/// use candle_logsumexp_bound::nn::Mode;
///
/// let x = Interval::around(&Tensor::new(&[3f32], &Device::Cpu)?, 1.0)?; // 2 to 4
/// let y = x.scale(-0.5, Mode::Eval)?.add(&x, Mode::Eval)?.sub(&x, Mode::Eval)?;
/// assert_eq!((y.lower().to_vec1::<f32>()?, y.upper().to_vec1::<f32>()?), (vec![-4.], vec![1.]));
/// # Ok::<(), candle_core::Error>(())
/// ```
impl Interval {
    /// `[lower + other.lower, upper + other.upper]`.
    pub fn add(&self, other: &Self, mode: Mode) -> Result<Self> {
        let precision = Precision::of_interval(self, mode);
        let [a, b, c, d] = broadcast(&precision, self, ("other", [other.lower(), other.upper()]))?;
        if a.elem_count() == 0 {
            return precision.interval(&a, &b);
        }
        precision.interval(&(a + c)?, &(b + d)?)
    }

    /// `[lower − other.upper, upper − other.lower]`.
    pub fn sub(&self, other: &Self, mode: Mode) -> Result<Self> {
        if other.lower().elem_count() == 0 {
            return self.add(other, mode);
        }
        self.add(&Self::new(other.upper().neg()?, other.lower().neg()?)?, mode)
    }

    /// `factor · x`, for a finite number or a tensor. A negative factor swaps the ends.
    pub fn scale(&self, factor: impl TensorOrScalar, mode: Mode) -> Result<Self> {
        let factor = match factor.to_tensor_scalar()? {
            TensorScalar::Tensor(factor) => factor,
            TensorScalar::Scalar(factor) => {
                let factor = factor.to_dtype(DType::F64)?.to_scalar()?;
                return Affine::new(factor, 0.)?.forward_interval(self, mode);
            }
        };
        let precision = Precision::of_interval(self, mode);
        let [lower, upper, factor, _] = broadcast(&precision, self, ("factor", [&factor; 2]))?;
        if lower.elem_count() == 0 {
            return precision.interval(&lower, &upper);
        }
        let negative = factor.lt(&factor.zeros_like()?)?;
        let bound = |end, opposite| times(&negative.where_cond(opposite, end)?, &factor);
        precision.interval(&bound(&lower, &upper)?, &bound(&upper, &lower)?)
    }
}
