//! Launches `kernels/baseline.cu`, the yardstick, which the library never runs.

use candle_core::cuda_backend::WrapErr;
use candle_core::{Context, Error, Result, Tensor};
use candle_logsumexp_bound::cuda::Variant;
use cudarc::driver::CudaFunction;
use cudarc::nvrtc::Ptx;

use super::launch::launch;

const THREADS: u32 = 256;

/// The bounds of contiguous f32 matrices, and the gradients of their sum.
pub struct Baseline {
    kernels: [CudaFunction; 2],
    /// `lower`, `upper`, `weight`, `bias`, `y` and its gradient, then the first four's gradients.
    tensors: Vec<Tensor>,
    /// `B`, `CI` and `CO`.
    sizes: [usize; 3],
}

impl Baseline {
    pub fn new(variant: Variant, arguments: &[Tensor; 4]) -> Result<Self> {
        let [x, _, weight, _] = arguments;
        let code = variant.code_on(x.device()).map_err(Error::wrap)?;
        let variant = variant.for_arch(code.arch).context("the variant has its own code")?;
        let image = match code.jit {
            true => variant.ptx("baseline").map(Ptx::from_src),
            false => variant.cubin("baseline").map(|cubin| Ptx::from_binary(cubin.into())),
        };
        let stream = x.device().as_cuda_device()?.cuda_stream();
        let module = stream.context().load_module(image.context("no baseline was built")?).w()?;
        let kernel = |name| module.load_function(name).w();

        let ((batch, inputs), outputs) = (x.dims2()?, weight.dim(0)?);
        let y = Tensor::zeros((2, batch, outputs), x.dtype(), x.device())?;
        let mut tensors = [&arguments[..], &[y.clone(), y.ones_like()?]].concat();
        for argument in arguments {
            tensors.push(argument.zeros_like()?);
        }
        let kernels = [kernel("baseline_forward")?, kernel("baseline_backward")?];
        Ok(Self { kernels, tensors, sizes: [batch, inputs, outputs] })
    }

    pub fn forward(&self) -> Result<()> {
        self.launch(&self.kernels[0], &self.tensors[..5], self.sizes[0] * self.sizes[2])
    }

    pub fn backward(&self) -> Result<()> {
        self.tensors[8..].iter().try_for_each(Tensor::zero_set)?;
        self.launch(&self.kernels[1], &self.tensors, self.sizes[0] * self.sizes[1])
    }

    /// The two bounds, then the four gradients.
    pub fn results(&self) -> Result<Vec<Tensor>> {
        let y = &self.tensors[4];
        Ok([&[y.get(0)?, y.get(1)?], &self.tensors[6..]].concat())
    }

    fn launch(&self, kernel: &CudaFunction, tensors: &[Tensor], threads: usize) -> Result<()> {
        let grid = [((threads as u32).div_ceil(THREADS), 1, 1), (THREADS, 1, 1)];
        // SAFETY: the tensors are in the kernel's order, and have its shapes.
        unsafe { launch(kernel, grid, (tensors, &self.sizes, &[])) }
    }
}
