//! Describes the op's tensors to the kernels, which read most layouts of `x` in place.

use candle_core::{Layout, Result, Storage, Tensor};

use super::arguments::{self, Divisor};
use super::kernels::{COPY, THREADS};
use crate::cuda::driver::{Borrows, Contents, Grid, Stream, dtype_code};
use crate::problem::{Operands, Problem, Window, untracked};

/// The kernels' first argument, which is valid for as long as `borrows` lives.
///
/// The ends of `x` must share their [`image_strides`], and the weight and the bias must be
/// contiguous. Whatever is not, is copied.
pub(super) fn describe(
    stream: &Stream,
    borrows: &Borrows,
    problem: &Problem,
    operands: &Operands,
) -> Result<arguments::Problem> {
    let mut ends =
        [&operands.lower, operands.upper.as_ref().unwrap_or(&operands.lower)].map(Tensor::clone);
    let strides_of = |x: &Tensor| image_strides(x.layout(), problem.window.is_some());
    let [sample_stride, channel_stride, y_stride, x_stride] = loop {
        match ends.each_ref().map(strides_of) {
            [Some(lower), Some(upper)] if lower == upper => break lower,
            _ if problem.ends == 1 => ends = std::array::repeat(contiguous(stream, &ends[0])?),
            _ => ends = [contiguous(stream, &ends[0])?, contiguous(stream, &ends[1])?],
        }
    };
    let window = problem.window.unwrap_or(Window {
        input: [1, problem.positions],
        kernel: [1, 1],
        output: [1, problem.positions],
        stride: 1,
        padding: 0,
        dilation: 1,
    });
    let [padded_height, padded_width] = window.padded();
    let temperature = problem.options.temperature;
    Ok(arguments::Problem {
        lower: borrows.read_tensor(&ends[0])?,
        upper: borrows.read_tensor(&ends[1])?,
        weight: borrows.read_tensor(&contiguous(stream, &operands.weight)?)?,
        bias: borrows.read_tensor(&contiguous(stream, &operands.bias)?)?,
        temperature,
        inverse_temperature: 1.0 / temperature,
        temperature_f32: temperature as f32,
        inverse_temperature_f32: (1.0 / temperature) as f32,
        sample_stride,
        channel_stride,
        y_stride,
        x_stride,
        rows: problem.rows() as u32,
        groups: problem.groups as u32,
        channels: (problem.inputs / window.taps()) as u32,
        inputs: problem.inputs as u32,
        outputs: problem.outputs as u32,
        positions: Divisor::new(problem.positions),
        window: arguments::Window {
            height: window.input[0] as u32,
            width: window.input[1] as u32,
            output_height: window.output[0] as u32,
            padding: window.padding as u32,
            dilation: window.dilation as u32,
            stride: Divisor::new(window.stride),
            output_width: Divisor::new(window.output[1]),
            kernel_width: Divisor::new(window.kernel[1]),
            taps: Divisor::new(window.taps()),
            padded_width: Divisor::new(padded_width),
            padded_pixels: Divisor::new((padded_height * padded_width).min(i32::MAX as usize)),
        },
        ends: problem.ends as u32,
        dtype: dtype_code(problem.dtype),
        outward: problem.options.outward.into(),
    })
}

/// The strides of samples, channels, lines and pixels, if every offset fits 32 bits. Without a
/// window, the spatial axes must be evenly spaced, to serve as one line. A contiguous tensor always
/// has these strides, and an axis of length 1 has the stride 0.
fn image_strides(layout: &Layout, has_window: bool) -> Option<[u32; 4]> {
    if layout.shape().elem_count() == 0 {
        return Some([0; 4]);
    }
    let axes = || layout.dims().iter().zip(layout.stride());
    let last_offset: usize = axes().map(|(size, stride)| (size - 1) * stride).sum();
    u32::try_from(last_offset).ok()?;

    let stride =
        |axis: usize| if layout.dims()[axis] > 1 { layout.stride()[axis] as u32 } else { 0 };
    if has_window {
        return Some(std::array::from_fn(stride));
    }
    let mut spatial = axes().skip(2).filter(|(size, _)| **size > 1).rev();
    let (&size, &position_stride) = spatial.next().unwrap_or((&1, &0));
    spatial.try_fold(size * position_stride, |span, (size, &stride)| {
        (stride == span).then_some(size * span)
    })?;
    Some([stride(0), stride(1), 0, position_stride as u32])
}

/// Unlike `Tensor::contiguous`, this uploads nothing.
pub(super) fn contiguous(stream: &Stream, tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_contiguous() || tensor.elem_count() == 0 {
        return Ok(tensor.clone());
    }
    Ok(untracked(row_major_copy(stream, tensor)?, tensor.shape()))
}

pub(super) fn row_major_copy(stream: &Stream, tensor: &Tensor) -> Result<Storage> {
    let (dtype, count) = (tensor.dtype(), tensor.elem_count());
    let mut layout = arguments::Layout::default();
    layout.sizes.fill(1);
    let axes = tensor.dims().iter().zip(tensor.stride()).filter(|(size, _)| **size > 1);
    for (axis, (&size, &stride)) in axes.rev().enumerate() {
        (layout.sizes[axis], layout.strides[axis]) = (size as u32, stride as u64);
    }
    let mut copy = stream.allocate("a copy of an argument", dtype, count, Contents::Unwritten)?;
    {
        let borrows = stream.borrows();
        let (from, to) = (borrows.read_tensor(tensor)?, borrows.write(&mut copy)?);
        let arguments = (layout, count as u32, dtype.size_in_bytes() as u32, from, to);
        // SAFETY: the kernel reads the tensor's own layout, and writes `count` elements.
        unsafe { stream.launch(&COPY, Grid::covering(count, THREADS), arguments) }?;
    }
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strides(dims: &[usize], strides: &[usize], has_window: bool) -> Option<[u32; 4]> {
        image_strides(&Layout::new(dims.into(), strides.into(), 0), has_window)
    }

    #[test]
    fn spatial_axes_merge_only_when_evenly_spaced() {
        assert_eq!(strides(&[2, 3, 4, 5], &[60, 1, 15, 3], false), Some([60, 1, 0, 3]));
        assert_eq!(strides(&[2, 3, 4, 1, 5], &[60, 20, 5, 77, 1], false), Some([60, 20, 0, 1]));
        assert_eq!(strides(&[2, 3, 4, 5], &[3, 1, 0, 0], false), Some([3, 1, 0, 0]));
        assert_eq!(strides(&[2, 3, 4, 5], &[72, 24, 6, 1], false), None);
        assert_eq!(strides(&[2, 3, 4, 5], &[72, 24, 6, 1], true), Some([72, 24, 6, 1]));
    }

    #[test]
    fn an_offset_past_32_bits_is_never_wrapped() {
        assert_eq!(strides(&[3, 2], &[1 << 31, 1], false), None);
        assert_eq!(strides(&[1, 2], &[1 << 40, 1], false), Some([0, 1, 0, 0]));
    }
}
