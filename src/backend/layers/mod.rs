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

/// The `len` elements that `fill` writes.
fn written(
    like: &Tensor,
    len: usize,
    fill: impl FnOnce(&mut Storage) -> Result<()>,
) -> Result<Storage> {
    let mut storage = allocate(like, len)?;
    fill(&mut storage)?;
    Ok(storage)
}

/// The same, as a tensor of shape `dims`.
fn filled(
    like: &Tensor,
    dims: &[usize],
    fill: impl FnOnce(&mut Storage) -> Result<()>,
) -> Result<Tensor> {
    Ok(untracked(written(like, dims.iter().product(), fill)?, dims))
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
) -> Result<[Storage; 3]> {
    let mut gradients =
        [allocate(x, x.elem_count())?, allocate(x, p.channels)?, allocate(x, p.channels)?];
    pass!(normalisation::backward(x, p, parameters, [statistics, grad], &mut gradients))?;
    Ok(gradients)
}

pub(crate) fn pool(p: &Pooling, x: &Tensor) -> Result<Storage> {
    written(x, p.planes * p.axes[0].output * p.axes[1].output, |y| pass!(pooling::forward(x, p, y)))
}

pub(crate) fn pool_backward(p: &Pooling, x: &Tensor, grad: &Tensor) -> Result<Storage> {
    written(x, x.elem_count(), |grad_x| pass!(pooling::backward(x, p, grad, grad_x)))
}

pub(crate) fn margins(p: &Margins, head: &Head) -> Result<Storage> {
    written(&head.x, p.batch * p.classes, |y| pass!(margins::forward(&head.x, p, head, y)))
}

pub(crate) fn margins_input_gradient(p: &Margins, head: &Head, grad: &Tensor) -> Result<Storage> {
    written(grad, head.x.elem_count(), |grad_x| {
        pass!(margins::input_gradient(grad, p, head, grad_x))
    })
}

/// The gradients of the weight and the bias.
pub(crate) fn margins_parameter_gradients(
    p: &Margins,
    head: &Head,
    grad: &Tensor,
) -> Result<[Storage; 2]> {
    let mut gradients = [allocate(grad, p.classes * p.features)?, allocate(grad, p.classes)?];
    pass!(margins::parameter_gradients(grad, p, head, &mut gradients))?;
    Ok(gradients)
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
) -> Result<Storage> {
    written(margins, margins.elem_count(), |result| {
        pass!(loss::backward(margins, q, rows, grad, result))
    })
}

/// A mask with the shape and the dtype of `like`. `draws` is the u32 `[1]` that numbers it.
pub(crate) fn mask(p: &Mask, like: &Tensor, draws: &Tensor) -> Result<Tensor> {
    filled(like, like.dims(), |mask| pass!(dropout::mask(like, p, draws, mask)))
}
