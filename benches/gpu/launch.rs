//! Launches a kernel from outside the library on some tensors.

use candle_core::cuda_backend::WrapErr;
use candle_core::{Result, Storage, Tensor, bail};
use cudarc::driver::{CudaFunction, DevicePtr, LaunchConfig, PushKernelArg};

/// The kernel's arguments are the addresses of `before`, then `sizes`, then those of `after`.
///
/// # Safety
/// The kernel takes those arguments, as `float*` and `int`, and stays within the tensors.
pub unsafe fn launch(
    kernel: &CudaFunction,
    [grid_dim, block_dim]: [(u32, u32, u32); 2],
    (before, sizes, after): (&[Tensor], &[usize], &[Tensor]),
) -> Result<()> {
    let stream = before[0].device().as_cuda_device()?.cuda_stream();
    let address = |tensor: &Tensor| {
        let (storage, layout) = tensor.storage_and_layout();
        let (Storage::Cuda(storage), true) = (&*storage, layout.is_contiguous()) else {
            bail!("a tensor is {tensor:?}, expected a contiguous one on CUDA");
        };
        let floats = storage.as_cuda_slice::<f32>()?.slice(layout.start_offset()..);
        Ok(floats.device_ptr(&stream).0)
    };
    let addresses = |tensors: &[Tensor]| tensors.iter().map(address).collect::<Result<Vec<_>>>();
    let (before, after) = (addresses(before)?, addresses(after)?);
    let sizes: Vec<i32> = sizes.iter().map(|&size| size as i32).collect();
    let mut launch = stream.launch_builder(kernel);
    before.iter().fold(&mut launch, |launch, address| launch.arg(address));
    sizes.iter().fold(&mut launch, |launch, size| launch.arg(size));
    after.iter().fold(&mut launch, |launch, address| launch.arg(address));
    // SAFETY: the caller vouches for the arguments, and the tensors share this stream.
    unsafe { launch.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }
        .w()
        .map(drop)
}
