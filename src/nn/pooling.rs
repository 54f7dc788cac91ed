//! Max and average pooling. candle's `max_pool2d` has a wrong gradient and drops NaN.

use candle_core::{Result, Tensor};
use candle_nn::Module;

use super::precision::Precision;
use super::{IntervalModule, Mode, rounding};
use crate::Interval;
use crate::autograd::layers::pool;
use crate::error::refuse;
use crate::problem::check_size;
use crate::problem::layers::{Axis, Pooling};

const LARGEST_STEP: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug)]
struct Pool {
    kernel: usize,
    stride: usize,
    maximum: bool,
}

impl Pool {
    fn new(kernel: usize, stride: usize, maximum: bool) -> Result<Self> {
        if ![kernel, stride].iter().all(|step| (1..=LARGEST_STEP).contains(step)) {
            refuse!(
                "pooling: kernel is {kernel} and stride is {stride}, expected 1 to {LARGEST_STEP}"
            );
        }
        Ok(Self { kernel, stride, maximum })
    }

    /// Pools `values`, which is one or both ends of an input shaped like `x`.
    fn apply(&self, x: &Tensor, values: &Tensor) -> Result<Tensor> {
        let Self { kernel, stride, maximum } = *self;
        let sides = match *x.dims() {
            [_, _, height, width] if height.min(width) >= kernel => [height, width],
            _ => refuse!(
                "pooling: x is {:?}, expected [B, C, H, W] with sides of at least the kernel's {kernel}",
                x.dims()
            ),
        };
        check_size("x, with all its ends,", values.dims())?;
        let axis = |input| Axis {
            input,
            kernel,
            output: (input - kernel) / stride + 1,
            stride,
            ..Axis::UNIT
        };
        let planes = values.dim(0)? * values.dim(1)?;
        pool(Pooling { planes, axes: sides.map(axis), maximum }, values)
    }

    fn points(&self, x: &Tensor) -> Result<Tensor> {
        let precision = Precision::of_points(x)?;
        precision.narrow(&self.apply(x, &precision.widen(x)?)?)
    }

    /// An output never falls as an input rises, so each end is pooled alone.
    fn bounds(&self, x: &Interval, mode: Mode) -> Result<Interval> {
        // A maximum is exact.
        let precision = Precision::of_interval(x, if self.maximum { Mode::Eval } else { mode });
        let stacked = precision.stack(x)?;
        let y = self.apply(x.lower(), &stacked)?;
        if !precision.is_outward() || y.elem_count() == 0 {
            return precision.unstack(y);
        }
        let size = self.apply(x.lower(), &stacked.detach().abs()?)?;
        let error = Interval::from_stacked(rounding::sum_error(&size, self.kernel.pow(2))?)?;
        let y = Interval::from_stacked(y)?;
        precision.interval(&(y.lower() - error.lower())?, &(y.upper() + error.upper())?)
    }
}

/// The largest value in each `kernel × kernel` window of `[B, C, H, W]`, or NaN if it holds one.
///
/// There is no padding: a side becomes `(side − kernel) / stride + 1`, rounded down. The gradient
/// goes to a window's first largest value, as in PyTorch.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_logsumexp_bound::nn::MaxPool2d;
/// use candle_nn::Module;
///
/// let x = Tensor::new(&[[[[1f32, 2.], [6., 3.]]]], &Device::Cpu)?;
/// assert_eq!(MaxPool2d::new(2, 2)?.forward(&x)?.flatten_all()?.to_vec1::<f32>()?, [6.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct MaxPool2d(Pool);

/// The mean of each `kernel × kernel` window of `[B, C, H, W]`, with the shapes of [`MaxPool2d`].
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_logsumexp_bound::nn::AvgPool2d;
/// use candle_nn::Module;
///
/// let x = Tensor::new(&[[[[1f32, 2.], [6., 3.]]]], &Device::Cpu)?;
/// assert_eq!(AvgPool2d::new(2, 2)?.forward(&x)?.flatten_all()?.to_vec1::<f32>()?, [3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct AvgPool2d(Pool);

macro_rules! pooling_layer {
    ($layer:ty, maximum: $maximum:literal) => {
        impl $layer {
            /// Fails if either number is 0.
            pub fn new(kernel: usize, stride: usize) -> Result<Self> {
                Pool::new(kernel, stride, $maximum).map(Self)
            }
        }

        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                self.0.points(x)
            }
        }

        impl IntervalModule for $layer {
            fn forward_interval(&self, x: &Interval, mode: Mode) -> Result<Interval> {
                self.0.bounds(x, mode)
            }
        }
    };
}

pooling_layer!(MaxPool2d, maximum: true);
pooling_layer!(AvgPool2d, maximum: false);
