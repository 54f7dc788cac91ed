//! Checks of single arguments, with errors that name them.

use candle_core::{DType, Result, Tensor};

use crate::error::refuse;

/// The most elements in an argument, or in one bound of the output.
const MAX_ELEMENTS: usize = i32::MAX as usize;

/// A tensor, and what the caller knows it as.
pub(crate) type Named<'a> = (&'a str, &'a Tensor);

pub(crate) fn check_float(name: &str, tensor: &Tensor) -> Result<()> {
    match tensor.dtype() {
        DType::F16 | DType::BF16 | DType::F32 | DType::F64 => Ok(()),
        other => refuse!("{name} has dtype {}, expected f16, bf16, f32 or f64", other.as_str()),
    }
}

/// The same dtype and device.
pub(crate) fn check_compatible((name, tensor): Named, (model_name, model): Named) -> Result<()> {
    if tensor.dtype() != model.dtype() {
        refuse!(
            "{name} has dtype {}, expected {} like {model_name}",
            tensor.dtype().as_str(),
            model.dtype().as_str()
        );
    }
    if !tensor.device().same_device(model.device()) {
        refuse!(
            "{name} is on device {:?}, expected {:?} like {model_name}",
            tensor.device(),
            model.device()
        );
    }
    Ok(())
}

/// The same shape, dtype and device.
pub(crate) fn check_alike((name, tensor): Named, (model_name, model): Named) -> Result<()> {
    if tensor.dims() != model.dims() {
        refuse!(
            "{name} has shape {:?}, expected {:?} like {model_name}",
            tensor.dims(),
            model.dims()
        );
    }
    check_compatible((name, tensor), (model_name, model))
}

/// Empty axes count as 1, so that no product of some of the axes can overflow either.
pub(crate) fn check_size(name: &str, dims: &[usize]) -> Result<()> {
    let elements = dims.iter().fold(1usize, |product, &dim| product.saturating_mul(dim.max(1)));
    if elements > MAX_ELEMENTS {
        refuse!(
            "{name} has shape {dims:?}, which is too large: expected at most {MAX_ELEMENTS} \
             elements; split the batch or the channels"
        );
    }
    Ok(())
}

/// `t` and `1 / t` must both be normal numbers of the type that the kernels compute in.
pub(super) fn check_temperature(temperature: f64, dtype: DType) -> Result<()> {
    let least = match dtype {
        DType::F64 => f64::MIN_POSITIVE,
        _ => f64::from(f32::MIN_POSITIVE),
    };
    if !(least..=1.0 / least).contains(&temperature.abs()) {
        refuse!(
            "temperature is {temperature:?}, expected a magnitude from {least:.2e} to {:.2e} for {}",
            1.0 / least,
            dtype.as_str()
        );
    }
    Ok(())
}

/// The index of the element at row-major `offset`.
pub(crate) fn unravel(mut offset: usize, dims: &[usize]) -> Vec<usize> {
    let mut index = vec![0; dims.len()];
    for (coordinate, dim) in index.iter_mut().zip(dims).rev() {
        (*coordinate, offset) = (offset % dim, offset / dim);
    }
    index
}
