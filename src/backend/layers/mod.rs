//! Allocates the results of the layers' fused passes, and sends each pass to its device.

pub(crate) mod convolution;

use candle_core::{Device, Result, Storage, Tensor};

use crate::problem::layers::{ChannelParameters, Head, Margins, Mask, Normalisation, Pooling};
use crate::problem::untracked;

/// Calls a pass on the device of its first argument, and in that argument's dtype.
macro_rules! pass {
    ($module:ident::$name:ident($first:expr, $($argument:expr),+)) => {{
        use crate::cpu::layers::$module as on_cpu;
        let first: &Tensor = $first;
        match (first.device(), first.dtype()) {
            (Device::Cpu, candle_core::DType::F64) => on_cpu::$name::<f64>(first, $($argument),+),
            (Device::Cpu, _) => on_cpu::$name::<f32>(first, $($argument),+),
            #[cfg(feature = "cuda")]
            (Device::Cuda(_), _) => crate::cuda::layers::$module::$name(first, $($argument),+),
            (other, _) => crate::backend::unsupported(other),
        }
    }};
}
use pass;

pub(crate) fn has_kernels(device: &Device) -> bool {
    device.is_cpu() || (device.is_cuda() && cfg!(feature = "cuda"))
}

/// Memory for a pass's result. The CPU's passes rely on it being zeros; a GPU's write all of it.
fn allocate(like: &Tensor, len: usize) -> Result<Storage> {
    let what = "a layer's result";
    match like.device() {
        Device::Cpu => crate::cpu::allocate(what, like.dtype(), len).map(Storage::Cpu),
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => crate::cuda::layers::allocate(what, like, len),
        other => super::unsupported(other),
    }
}

/// The tensor of shape `dims` that `fill` writes.
fn filled(
    like: &Tensor,
    dims: &[usize],
    fill: impl FnOnce(&mut Storage) -> Result<()>,
) -> Result<Tensor> {
    let mut storage = allocate(like, dims.iter().product())?;
    fill(&mut storage)?;
    Ok(untracked(storage, dims))
}

/// The output, and the [statistics](Normalisation::STATISTICS) end to end.
pub(crate) fn normalise(
    p: &Normalisation,
    x: &Tensor,
    parameters: &ChannelParameters,
) -> Result<(Storage, Tensor)> {
    let mut y = allocate(x, x.elem_count())?;
    let statistics = filled(x, &[Normalisation::STATISTICS * p.channels], |statistics| {
        pass!(normalisation::forward(x, p, parameters, &mut y, statistics))
    })?;
    Ok((y, statistics))
}

/// The gradients of `x`, the weight and the bias.
pub(crate) fn normalise_backward(
    p: &Normalisation,
    x: &Tensor,
    parameters: &ChannelParameters,
    statistics: &Tensor,
    grad: &Tensor,
) -> Result<[Tensor; 3]> {
    let mut grad_x = allocate(x, x.elem_count())?;
    let both = filled(x, &[2, p.channels], |both| {
        pass!(normalisation::backward(x, p, parameters, [statistics, grad], [&mut grad_x, both]))
    })?;
    Ok([untracked(grad_x, x.shape()), both.get(0)?, both.get(1)?])
}

pub(crate) fn pool(p: &Pooling, x: &Tensor) -> Result<Storage> {
    let mut y = allocate(x, p.planes * p.axes[0].output * p.axes[1].output)?;
    pass!(pooling::forward(x, p, &mut y))?;
    Ok(y)
}

pub(crate) fn pool_backward(p: &Pooling, x: &Tensor, grad: &Tensor) -> Result<Tensor> {
    filled(x, x.dims(), |grad_x| pass!(pooling::backward(x, p, grad, grad_x)))
}

pub(crate) fn margins(p: &Margins, head: &Head) -> Result<Storage> {
    let mut margins = allocate(&head.x, p.batch * p.classes)?;
    pass!(margins::forward(&head.x, p, head, &mut margins))?;
    Ok(margins)
}

pub(crate) fn margins_input_gradient(p: &Margins, head: &Head, grad: &Tensor) -> Result<Tensor> {
    filled(grad, head.x.dims(), |grad_x| pass!(margins::input_gradient(grad, p, head, grad_x)))
}

/// The gradients of the weight and the bias.
pub(crate) fn margins_parameter_gradients(
    p: &Margins,
    head: &Head,
    grad: &Tensor,
) -> Result<[Tensor; 2]> {
    let weights = p.classes * p.features;
    let both = filled(grad, &[weights + p.classes], |both| {
        pass!(margins::parameter_gradients(grad, p, head, both))
    })?;
    Ok([
        both.narrow(0, 0, weights)?.reshape(head.weight.shape())?,
        both.narrow(0, weights, p.classes)?,
    ])
}

/// The loss, and for each row its largest margin and the log of its sum relative to that.
pub(crate) fn loss(margins: &Tensor, q: &Tensor) -> Result<(Storage, Tensor)> {
    let mut loss = allocate(margins, 1)?;
    let rows = filled(margins, &[margins.dim(0)?, 2], |rows| {
        pass!(loss::forward(margins, q, &mut loss, rows))
    })?;
    Ok((loss, rows))
}

pub(crate) fn loss_backward(
    margins: &Tensor,
    q: &Tensor,
    rows: &Tensor,
    grad: &Tensor,
) -> Result<Tensor> {
    filled(margins, margins.dims(), |result| pass!(loss::backward(margins, q, rows, grad, result)))
}

/// A mask with the shape and the dtype of `like`. `draws` is the u32 `[1]` that numbers it.
pub(crate) fn mask(p: &Mask, like: &Tensor, draws: &Tensor) -> Result<Tensor> {
    filled(like, like.dims(), |mask| pass!(dropout::mask(like, p, draws, mask)))
}
