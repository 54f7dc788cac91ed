//! A convolution's patches: gathering them from images, and summing their gradients back.

use std::ops::{AddAssign, Range};

use candle_core::{DType, Device, Result, Storage, Tensor, WithDType};
use half::{bf16, f16};
use rayon::prelude::*;

use super::memory::zeros;
use super::source::row_major;
use crate::error::refuse;
use crate::problem::Window;

/// `[N, C, H, W]` in any layout to `[N, C·KH·KW, OH, OW]`.
pub(crate) fn gather(images: &Tensor, window: &Window) -> Result<Tensor> {
    match images.dtype() {
        DType::F16 => gather_as::<f16>(images, window),
        DType::BF16 => gather_as::<bf16>(images, window),
        DType::F64 => gather_as::<f64>(images, window),
        _ => gather_as::<f32>(images, window),
    }
}

/// The adjoint of [`gather`]: each pixel gets the sum of the taps that read it, in f32 for halves.
pub(crate) fn sum(patches: &Tensor, window: &Window) -> Result<Tensor> {
    match patches.dtype() {
        DType::F64 => sum_as::<f64>(patches, window),
        dtype => sum_as::<f32>(&patches.to_dtype(DType::F32)?, window)?.to_dtype(dtype),
    }
}

fn gather_as<T: WithDType>(images: &Tensor, window: &Window) -> Result<Tensor> {
    let (samples, channels, ..) = images.dims4()?;
    let ([rows, columns], [height, width]) = (window.kernel, window.output);
    let shape = [samples, channels * rows * columns, height, width];
    map_planes(images, samples * channels, shape, |image: &[T], patches| {
        for_each_run(window, |run, first_pixel| {
            let (taps, pixels) = (&mut patches[run], &image[first_pixel..]);
            if window.stride == 1 {
                taps.copy_from_slice(&pixels[..taps.len()]);
            } else {
                let pixels = pixels.iter().step_by(window.stride);
                taps.iter_mut().zip(pixels).for_each(|(tap, pixel)| *tap = *pixel);
            }
        });
    })
}

fn sum_as<T: WithDType + AddAssign>(patches: &Tensor, window: &Window) -> Result<Tensor> {
    let (samples, taps, ..) = patches.dims4()?;
    let ([rows, columns], [height, width]) = (window.kernel, window.input);
    let channels = taps / (rows * columns);
    map_planes(
        patches,
        samples * channels,
        [samples, channels, height, width],
        |patches: &[T], image| {
            for_each_run(window, |run, first_pixel| {
                let pixels = image[first_pixel..].iter_mut().step_by(window.stride);
                pixels.zip(&patches[run]).for_each(|(pixel, tap)| *pixel += *tap);
            });
        },
    )
}

/// Visits each row of one channel's patches, without the taps that fall in the padding. `visit`
/// gets the row's range and the pixel that its first tap reads. The others are a stride apart.
fn for_each_run(window: &Window, mut visit: impl FnMut(Range<usize>, usize)) {
    let Window { input, kernel, output, stride, padding, dilation } = *window;
    let inside = |axis: usize, tap: usize| {
        let reaching = |at: usize| at.saturating_sub(tap * dilation).div_ceil(stride);
        reaching(padding)..reaching(padding + input[axis]).min(output[axis])
    };
    let source = |at: usize, tap: usize| at * stride + tap * dilation - padding;
    for tap in 0..kernel[0] * kernel[1] {
        let (tap_y, tap_x) = (tap / kernel[1], tap % kernel[1]);
        let columns = inside(1, tap_x);
        for y in inside(0, tap_y).filter(|_| !columns.is_empty()) {
            let row = (tap * output[0] + y) * output[1];
            let first_pixel = source(y, tap_y) * input[1] + source(columns.start, tap_x);
            visit(row + columns.start..row + columns.end, first_pixel);
        }
    }
}

/// Cuts `source` and a zeroed result into `planes` equal parts, and fills each in parallel.
fn map_planes<T: WithDType>(
    source: &Tensor,
    planes: usize,
    shape: [usize; 4],
    fill: impl Fn(&[T], &mut [T]) + Sync,
) -> Result<Tensor> {
    let mut result = zeros("a convolution's patches", shape.iter().product())?;
    let (storage, _) = source.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else {
        refuse!("internal error: {source:?} is not on the CPU");
    };
    let values = row_major(source, storage.as_slice()?)?;
    if !values.is_empty() && !result.is_empty() {
        let (from_len, to_len) = (values.len() / planes, result.len() / planes);
        let parts = values.par_chunks(from_len).zip(result.par_chunks_mut(to_len));
        parts.for_each(|(from, to)| fill(from, to));
    }
    Tensor::from_vec(result, &shape, &Device::Cpu)
}
