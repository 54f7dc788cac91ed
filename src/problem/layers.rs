//! The dimensions of the fused passes behind `nn`'s layers.
//!
//! Their tensors are contiguous, f32 or f64, and of under 2³¹ elements. `x` is *stacked*: with
//! 2 `ends` its first axis holds every sample's lower end and then every sample's upper end, and
//! with 1 it holds points.
//!
//! A `slack` above 0 asks for outward rounding, in f64: each end moves outward by that multiple of
//! the sizes of its addends, plus the least normal number. `docs/layers.md` derives it.

use candle_core::Tensor;

use super::Window;

/// Added to a size that is weighted by a `slack`, to cover underflow. It is far above the
/// subnormals, on which some processors multiply slowly.
pub(crate) const SIZE_FLOOR: f64 = 1e-150;

/// `y = (x − mean) · weight / √(variance + eps) + bias` on each channel of `[parts · B, C, P]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Normalisation {
    pub batch: usize,
    pub channels: usize,
    pub positions: usize,
    pub ends: usize,
    /// `ends`, or one more for points that follow the ends and use their statistics.
    pub parts: usize,
    /// `Some` to take the statistics from the batch's centres, and move the running ones.
    pub momentum: Option<f64>,
    pub eps: f64,
    pub slack: f64,
    /// Whether a ReLU follows.
    pub relu: bool,
}

impl Normalisation {
    /// Forward also gives this many rows of `C` statistics: the mean and the reciprocal deviation
    /// that it used, then the running mean and variance after this batch.
    pub const STATISTICS: usize = 4;

    /// The elements of one part.
    pub fn part_len(&self) -> usize {
        self.batch * self.channels * self.positions
    }
}

/// Each is `[C]`. One that is absent has no effect.
#[derive(Clone, Debug)]
pub(crate) struct ChannelParameters {
    pub mean: Tensor,
    pub variance: Option<Tensor>,
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
}

/// One axis of a sliding window: tap `k` of output `o` reads `o·stride + k·dilation − padding`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    pub input: usize,
    pub kernel: usize,
    pub output: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Axis {
    /// An axis that a layer does not have.
    pub const UNIT: Self =
        Self { input: 1, kernel: 1, output: 1, stride: 1, padding: 0, dilation: 1 };

    /// The rows and the columns.
    pub fn of(window: &Window) -> [Self; 2] {
        let Window { input, kernel, output, stride, padding, dilation } = *window;
        [0, 1].map(|axis| Self {
            input: input[axis],
            kernel: kernel[axis],
            output: output[axis],
            stride,
            padding,
            dilation,
        })
    }

    /// The input that a tap of an output reads; `None` in the padding.
    pub fn source(&self, output: usize, tap: usize) -> Option<usize> {
        let padded = output * self.stride + tap * self.dilation;
        padded.checked_sub(self.padding).filter(|&input| input < self.input)
    }
}

/// An ordinary convolution, as matrix products on patches. A dense layer has two unit axes.
///
/// With 2 `ends` there are two products: `weight · centre` and `|weight| · radius`. The batch is
/// taken a chunk at a time, and a chunk is cut into slabs, each with a product of its own. That
/// splits the weight gradient's long sum, which would otherwise occupy few of a GPU's processors.
///
/// | matrices | shape |
/// |---|---|
/// | weights | `[ends, groups, slabs, outputs, terms]` |
/// | patches | `[ends, groups, slabs, terms, columns]`, zero for samples past the batch |
/// | products | `[ends, groups, slabs, outputs, columns]` |
#[derive(Clone, Copy, Debug)]
pub(crate) struct Convolution {
    pub batch: usize,
    pub groups: usize,
    /// Input channels in each group.
    pub inputs: usize,
    /// Output channels in each group.
    pub outputs: usize,
    pub axes: [Axis; 2],
    pub ends: usize,
    pub slack: f64,
}

impl Convolution {
    pub fn taps(&self) -> usize {
        self.axes[0].kernel * self.axes[1].kernel
    }

    /// The products in one output's sum.
    pub fn terms(&self) -> usize {
        self.inputs * self.taps()
    }

    /// Of one input channel.
    pub fn pixels(&self) -> usize {
        self.axes[0].input * self.axes[1].input
    }

    /// Of one output channel.
    pub fn positions(&self) -> usize {
        self.axes[0].output * self.axes[1].output
    }
}

/// The samples of a [`Convolution`] that are multiplied at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunk {
    pub first_sample: usize,
    pub slabs: usize,
    pub slab_samples: usize,
}

impl Chunk {
    /// With any past the end of the batch.
    pub fn samples(&self) -> usize {
        self.slabs * self.slab_samples
    }
}

/// The maximum or the mean of each window of `planes` images, without padding or dilation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pooling {
    pub planes: usize,
    pub axes: [Axis; 2],
    pub maximum: bool,
}

/// The largest `logit[k] − logit[label]` over each sample of `x`, `[ends · B, F]`, as `[B, K]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Margins {
    pub batch: usize,
    pub classes: usize,
    pub features: usize,
    pub ends: usize,
    pub slack: f64,
}

/// The operands of [`Margins`].
#[derive(Clone, Debug)]
pub(crate) struct Head {
    pub x: Tensor,
    /// `[K, F]`.
    pub weight: Tensor,
    /// `[K]`.
    pub bias: Option<Tensor>,
    /// `[B]`, of any integer dtype and any stride.
    pub labels: Tensor,
}

/// A mask whose elements are each 0 or `scale`.
///
/// Element `i` of draw `n` is 0 if the high half of `mix(mix(seed + mix(n)) + i)` is under
/// `threshold`, where `mix(k)` is output `k` of SplitMix64. So every device draws the same mask.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mask {
    pub seed: u64,
    pub threshold: u32,
    pub scale: f64,
}
