//! A convolution's patches: gathering them from images, and summing their gradients back.

use candle_core::{Result, Tensor};

use super::arguments::{self, computed_in, dtype_code};
use super::kernels::{GATHER_PATCHES, SUM_PATCHES, THREADS, Twins};
use crate::Options;
use crate::cuda::driver::{Address, Contents, Grid, Stream};
use crate::problem::{Window, untracked};

/// `[N, C, H, W]` in any layout to `[N, C·KH·KW, OH, OW]`.
pub(crate) fn gather(images: &Tensor, window: &Window, options: &Options) -> Result<Tensor> {
    let (samples, channels, ..) = images.dims4()?;
    let ([rows, columns], [height, width]) = (window.kernel, window.output);
    let shape = [samples, channels * rows * columns, height, width];
    map(GATHER_PATCHES, images, shape, channels, window, options)
}

/// The adjoint of [`gather`], for contiguous `patches`.
pub(crate) fn sum(patches: &Tensor, window: &Window, options: &Options) -> Result<Tensor> {
    let (samples, taps, ..) = patches.dims4()?;
    let ([rows, columns], [height, width]) = (window.kernel, window.input);
    let channels = taps / (rows * columns);
    map(SUM_PATCHES, patches, [samples, channels, height, width], channels, window, options)
}

/// Runs a kernel with a thread for each element of its result.
fn map(
    kernels: Twins<(arguments::Window, Address, Address)>,
    source: &Tensor,
    shape: [usize; 4],
    channels: usize,
    window: &Window,
    options: &Options,
) -> Result<Tensor> {
    let stream = Stream::of(source, options.variant)?;
    let (dtype, count) = (source.dtype(), shape.iter().product());
    let mut result =
        stream.allocate("a convolution's patches", dtype, count, Contents::Unwritten)?;
    if count > 0 {
        let sides = |sides: [usize; 2]| sides.map(|side| side as u32);
        let window = arguments::Window {
            strides: std::array::from_fn(|axis| source.stride()[axis] as u64),
            image: sides(window.input),
            kernel: sides(window.kernel),
            output: sides(window.output),
            channels: channels as u32,
            stride: window.stride as u32,
            padding: window.padding as u32,
            dilation: window.dilation as u32,
            count: count as u32,
            dtype: dtype_code(dtype),
        };
        let (storage, layout) = source.storage_and_layout();
        let borrows = stream.borrows();
        let arguments = (window, borrows.read(&storage, layout)?, borrows.write(&mut result)?);
        let kernel = kernels.of(computed_in(dtype));
        // SAFETY: `window` describes both tensors.
        unsafe { stream.launch(&kernel, Grid::covering(count, THREADS), arguments) }?;
    }
    Ok(untracked(result, &shape))
}
