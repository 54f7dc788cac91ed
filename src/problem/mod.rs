//! A checked call, and the types that pass between the ops and the back ends.

pub(crate) mod adam;
mod check;
pub(crate) mod layers;
mod locks;
mod pass;
mod window;

use candle_core::{DType, Result, Shape};
use candle_nn::Conv2dConfig;

use crate::Options;
use crate::error::refuse;
use check::check_temperature;
pub(crate) use check::{check_alike, check_compatible, check_float, check_size, unravel};
pub(crate) use locks::{Locks, share_storage};
pub(crate) use pass::{Forward, Gradients, Needs, Operands, untracked};
pub(crate) use window::Window;

/// The dimensions and options of a checked call.
///
/// With a [`window`](Self::window) it is a convolution, described as the dense op on its patches,
/// which need not exist in memory. `x` is then the images, `[B, CI, H, W]`, and `weight` and `bias`
/// are `[CO, CI/G·KH·KW]`. Input `(c·KH + ky)·KW + kx` of a group is tap `(ky, kx)` of its channel `c`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Problem {
    pub batch: usize,
    pub groups: usize,
    /// The terms of one sum: the input channels in each group, times the taps of any window.
    pub inputs: usize,
    /// Output channels in each group.
    pub outputs: usize,
    /// The product of the output's spatial axes.
    pub positions: usize,
    /// 2 for bounds, 1 for points.
    pub ends: usize,
    pub dtype: DType,
    pub options: Options,
    pub window: Option<Window>,
}

impl Problem {
    pub fn new(operands: &Operands, options: &Options) -> Result<Self> {
        let Operands { lower: x, weight, .. } = operands;
        check_operands(operands, options)?;
        let [batch, channels_in, spatial @ ..] = x.dims() else {
            refuse!("x has shape {:?}, expected [B, CI, *spatial]", x.dims());
        };
        let &[channels_out, inputs] = weight.dims() else {
            refuse!("weight has shape {:?}, expected [CO, CI / groups]", weight.dims());
        };
        let groups = options.groups;
        if groups == 0 || channels_in % groups != 0 || channels_out % groups != 0 {
            refuse!(
                "groups is {groups}, expected a positive divisor of both \
                 CI = {channels_in} and CO = {channels_out}"
            );
        }
        if inputs != channels_in / groups {
            refuse!(
                "weight has shape {:?}, expected [{channels_out}, {}] for x of shape {:?} \
                 with groups = {groups}",
                weight.dims(),
                channels_in / groups,
                x.dims()
            );
        }
        Self::with_dims(operands, options, [*batch, channels_out, inputs], spatial, None)
    }

    /// A convolution with `config`'s groups. Here `weight` and `bias` are still
    /// `[CO, CI/G, KH, KW]`; the back ends take them flattened.
    pub fn convolution(
        operands: &Operands,
        config: &Conv2dConfig,
        options: &Options,
    ) -> Result<Self> {
        check_operands(operands, options)?;
        let (x, weight) = (operands.lower.dims(), operands.weight.dims());
        let window = Window::new(x, weight, config)?;
        check_size("one sample's patches", &[&x[1..2], &window.kernel, &window.output].concat())?;
        let dims = [x[0], weight[0], weight[1] * window.taps()];
        Self::with_dims(
            operands,
            &options.groups(config.groups),
            dims,
            &window.output,
            Some(window),
        )
    }

    fn with_dims(
        operands: &Operands,
        options: &Options,
        [batch, channels_out, inputs]: [usize; 3],
        spatial: &[usize],
        window: Option<Window>,
    ) -> Result<Self> {
        check_size("x", operands.lower.dims())?;
        check_size("weight", operands.weight.dims())?;
        check_size("the output", &[&[batch, channels_out], spatial].concat())?;
        let outward = options.outward && operands.upper.is_some();
        Ok(Self {
            batch,
            groups: options.groups,
            inputs,
            outputs: channels_out / options.groups,
            positions: spatial.iter().product(),
            ends: 1 + usize::from(operands.upper.is_some()),
            dtype: operands.lower.dtype(),
            options: options.outward(outward).stable(options.stable || outward),
            window,
        })
    }

    /// `CI`: the channels of `x`, which for a convolution are those of the images.
    pub fn channels_in(&self) -> usize {
        self.groups * self.inputs / self.window.map_or(1, |window| window.taps())
    }

    /// `CO`.
    pub fn channels_out(&self) -> usize {
        self.groups * self.outputs
    }

    /// The samples times the positions.
    pub fn rows(&self) -> usize {
        self.batch * self.positions
    }

    /// The elements of one end of `x`.
    pub fn input_len(&self) -> usize {
        let pixels = self.window.map_or(self.positions, |window| window.pixels());
        self.batch * self.channels_in() * pixels
    }

    /// The elements of one bound of the output.
    pub fn output_len(&self) -> usize {
        self.rows() * self.channels_out()
    }

    /// The elements of `weight`, and of `bias`.
    pub fn weight_len(&self) -> usize {
        self.channels_out() * self.inputs
    }

    /// How kernels and profiler ranges name the op.
    #[cfg(feature = "cuda")]
    pub fn op_name(&self) -> &'static str {
        if self.ends == 2 { "bound" } else { "point" }
    }

    /// `[ends · B, CO, *spatial]`: both bounds in one tensor, the lower first.
    pub fn output_shape(&self, operands: &Operands) -> Shape {
        let mut dims = operands.lower.dims().to_vec();
        dims[0] *= self.ends;
        dims[1] = self.channels_out();
        if let Some(window) = self.window {
            dims[2..].copy_from_slice(&window.output);
        }
        dims.into()
    }
}

fn check_operands(operands: &Operands, options: &Options) -> Result<()> {
    let Operands { lower: x, upper, weight, bias } = operands;
    check_float("x", x)?;
    if let Some(upper) = upper {
        check_alike(("upper", upper), ("lower", x))?;
    }
    check_compatible(("weight", weight), ("x", x))?;
    check_alike(("bias", bias), ("weight", weight))?;
    check_temperature(options.temperature, x.dtype())
}
