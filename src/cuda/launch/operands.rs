//! Describes the op's tensors to the kernels, which read most layouts in place.

use candle_core::{DType, Layout, Result, Tensor};

use super::arguments::{self, Input, MAX_RANK, Matrix, dtype_code};
use super::kernels::{COPY, THREADS};
use crate::cuda::driver::{Contents, Grid, Stream};
use crate::problem::{Operands, Problem, untracked};

/// Calls `launches` with the kernels' first argument, which is valid until it returns.
pub(super) fn with_problem(
    stream: &Stream,
    problem: &Problem,
    operands: &Operands,
    launches: impl FnOnce(arguments::Problem) -> Result<()>,
) -> Result<()> {
    let lower = addressable(stream, &operands.lower)?;
    let upper = match &operands.upper {
        Some(upper) => addressable(stream, upper)?,
        None => lower.clone(),
    };
    let all = [
        lower,
        upper,
        addressable(stream, &operands.weight)?,
        addressable(stream, &operands.bias)?,
    ];
    let storages = all.each_ref().map(|(tensor, _)| tensor.storage_and_layout());
    let borrows = stream.borrows();
    let [lower, upper, weight, bias] = std::array::from_fn(|k| {
        let data = borrows.read(&storages[k].0, storages[k].1);
        data.map(|data| Input { data, strides: all[k].1, unused: 0 })
    });
    let matrix = |Input { data, strides, .. }| Matrix { data, strides: [strides[0], strides[1]] };
    let bits = |value: f64| match problem.dtype {
        DType::F64 => value.to_bits(),
        _ => (value as f32).to_bits().into(),
    };
    launches(arguments::Problem {
        lower: lower?,
        upper: upper?,
        weight: matrix(weight?),
        bias: matrix(bias?),
        rows: problem.rows() as u32,
        positions: problem.positions as u32,
        groups: problem.groups as u32,
        inputs: problem.inputs as u32,
        outputs: problem.outputs as u32,
        ends: problem.ends as u32,
        dtype: dtype_code(problem.dtype),
        stable: problem.options.stable.into(),
        outward: problem.options.outward.into(),
        unused: 0,
        temperature: bits(problem.options.temperature),
        inverse_temperature: bits(1.0 / problem.options.temperature),
    })
}

/// The tensor, or a copy of it if need be, and its [`three_strides`].
fn addressable(stream: &Stream, tensor: &Tensor) -> Result<(Tensor, [u32; 3])> {
    match three_strides(tensor.layout()) {
        Some(strides) => Ok((tensor.clone(), strides)),
        None => addressable(stream, &contiguous_copy(stream, tensor)?),
    }
}

/// The strides of the first two axes and of all others as one, if they are one and every offset
/// fits 32 bits. A contiguous tensor always has them.
fn three_strides(layout: &Layout) -> Option<[u32; 3]> {
    if layout.shape().elem_count() == 0 {
        return Some([0; 3]);
    }
    let axes = || layout.dims().iter().zip(layout.stride());
    let last_offset: usize = axes().map(|(size, stride)| (size - 1) * stride).sum();
    u32::try_from(last_offset).ok()?;

    let mut spatial = axes().skip(2).filter(|(size, _)| **size > 1).rev();
    let (&size, &position_stride) = spatial.next().unwrap_or((&1, &0));
    spatial.try_fold(size * position_stride, |span, (size, &stride)| {
        (stride == span).then_some(size * span)
    })?;
    let stride = |axis: usize| if layout.dims()[axis] > 1 { layout.stride()[axis] } else { 0 };
    Some([stride(0), stride(1), position_stride].map(|stride| stride as u32))
}

/// Unlike `Tensor::contiguous`, this uploads nothing.
fn contiguous_copy(stream: &Stream, tensor: &Tensor) -> Result<Tensor> {
    let (dtype, count) = (tensor.dtype(), tensor.elem_count());
    let mut layout = arguments::Layout { strides: [0; MAX_RANK], sizes: [1; MAX_RANK] };
    let axes = tensor.dims().iter().zip(tensor.stride()).filter(|(size, _)| **size > 1);
    for (axis, (&size, &stride)) in axes.rev().enumerate() {
        (layout.sizes[axis], layout.strides[axis]) = (size as u32, stride as u64);
    }
    let mut copy = stream.allocate("a copy of an argument", dtype, count, Contents::Unwritten)?;
    {
        let (storage, source) = tensor.storage_and_layout();
        let borrows = stream.borrows();
        let (from, to) = (borrows.read(&storage, source)?, borrows.write(&mut copy)?);
        let arguments = (layout, count as u32, dtype.size_in_bytes() as u32, from, to);
        // SAFETY: the kernel reads the tensor's own layout, and writes `count` elements.
        unsafe { stream.launch(&COPY, Grid::covering(count, THREADS), arguments) }?;
    }
    Ok(untracked(copy, tensor.shape()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strides(dims: &[usize], strides: &[usize]) -> Option<[u32; 3]> {
        three_strides(&Layout::new(dims.into(), strides.into(), 0))
    }

    #[test]
    fn spatial_axes_merge_only_when_evenly_spaced() {
        assert_eq!(strides(&[2, 3, 4, 5], &[60, 1, 15, 3]), Some([60, 1, 3]));
        assert_eq!(strides(&[2, 3, 4, 1, 5], &[60, 20, 5, 77, 1]), Some([60, 20, 1]));
        assert_eq!(strides(&[2, 3, 4, 5], &[3, 1, 0, 0]), Some([3, 1, 0]));
        assert_eq!(strides(&[2, 3, 4, 5], &[72, 24, 6, 1]), None);
    }

    #[test]
    fn an_offset_past_32_bits_is_never_wrapped() {
        assert_eq!(strides(&[3, 2], &[1 << 31, 1]), None);
        assert_eq!(strides(&[1, 2], &[1 << 40, 1]), Some([0, 1, 0]));
    }
}
