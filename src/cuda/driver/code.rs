//! Chooses the compiled code that a GPU and its driver can run.

use std::fmt;

use candle_core::{Device, Error};

use super::gpu::Gpu;
use crate::cuda::{Variant, variants};

/// The form in which a [`Variant`] runs on one GPU. Displays as `sm_90 cubin` or `sm_86 PTX, JIT`.
///
/// [`Variant::code_on`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Code {
    /// Ten times the compute capability that the kernels were compiled for.
    pub arch: u32,
    /// Whether the driver assembles the PTX. If not, the variant's own machine code runs.
    pub jit: bool,
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("sm_{} {}", self.arch, if self.jit { "PTX, JIT" } else { "cubin" }))
    }
}

/// Why a [`Variant`] cannot run on a device. Each message gives the remedy.
///
/// The ops return it inside [`Error::Cuda`]. [`Variant::code_on`] has an example.
#[derive(Debug)]
#[non_exhaustive]
pub enum LoadError {
    /// The driver is older than the variant's compiler.
    #[non_exhaustive]
    DriverTooOld {
        /// The variant that was refused; the oldest, if all were.
        variant: Variant,
        /// The newest CUDA release that the driver supports.
        driver: (u32, u32),
        /// Ten times the GPU's compute capability.
        arch: u32,
    },
    /// The GPU is older than every architecture that the variant was compiled for.
    #[non_exhaustive]
    GpuTooOld {
        /// The variant that was refused; the oldest, if all were.
        variant: Variant,
        /// Ten times the GPU's compute capability.
        arch: u32,
    },
    /// The device is not a CUDA device, the driver did not answer, or the build has no kernels.
    Other(Error),
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DriverTooOld { variant, driver: (major, minor), arch } => write!(
                f,
                "the NVIDIA driver, which supports CUDA {major}.{minor}, is too old for the \
                 log-sum-exp kernels from {variant}: update it, or rebuild with \
                 CUDA_COMPUTE_CAP={arch} and CUDA {major}.{minor} or older in \
                 LOGSUMEXP_CUDA_TOOLCHAINS"
            ),
            Self::GpuTooOld { variant, arch } => write!(
                f,
                "the log-sum-exp kernels from {variant} were built for sm_{} and later, but this \
                 GPU is sm_{arch}: rebuild with CUDA_COMPUTE_CAP={arch} and a toolchain that has it",
                variant.archs().min().unwrap_or_default()
            ),
            Self::Other(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for LoadError {}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::Other(error) => error,
            refusal => Self::Cuda(Box::new(refusal)),
        }
    }
}

impl Variant {
    /// How this variant runs on `device`: as the cubin for the newest architecture that fits the
    /// GPU, or else as the newest PTX that does.
    ///
    /// ```
    /// use candle_core::Device;
    /// use candle_logsumexp_bound::cuda::{self, LoadError};
    ///
    /// let device = Device::new_cuda(0)?;
    /// for variant in cuda::variants() {
    ///     match variant.code_on(&device) {
    ///         Ok(code) => println!("{variant}: {code}"), // "nvcc 13.0: sm_90 cubin"
    ///         Err(LoadError::DriverTooOld { .. }) => println!("{variant} needs a newer driver"),
    ///         Err(error) => println!("{error}"),
    ///     }
    /// }
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn code_on(self, device: &Device) -> Result<Code, LoadError> {
        code(self, gpu_of(device)?)
    }
}

/// The variant that the ops use on `device` unless told otherwise: the newest that can run there.
///
/// ```
/// use candle_core::Device;
/// use candle_logsumexp_bound::cuda;
///
/// let variant = cuda::default_variant(&Device::new_cuda(0)?)?;
/// assert!(cuda::variants().contains(&variant));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn default_variant(device: &Device) -> Result<Variant, LoadError> {
    newest_variant(gpu_of(device)?)
}

fn gpu_of(device: &Device) -> Result<&'static Gpu, LoadError> {
    let gpu = device.as_cuda_device().and_then(|device| Gpu::of(device.cuda_stream().context()));
    gpu.map_err(LoadError::Other)
}

pub(super) fn newest_variant(gpu: &Gpu) -> Result<Variant, LoadError> {
    let Some(&oldest) = variants().first() else {
        let message = "this build has no CUDA kernels: unset DOCS_RS and rebuild";
        return Err(LoadError::Other(Error::msg(message)));
    };
    let newest = variants().iter().copied().rfind(|&variant| code(variant, gpu).is_ok());
    newest.map_or_else(|| code(oldest, gpu).map(|_| oldest), Ok)
}

/// A cubin loads under any driver of its compiler's major release or a later one. PTX needs a
/// driver at least as new as its compiler.
pub(super) fn code(variant: Variant, gpu: &Gpu) -> Result<Code, LoadError> {
    let Gpu { arch, driver, .. } = *gpu;
    let cubin = variant.archs().filter(|&cubin| cubin_runs_on(cubin, arch)).max();
    let ptx = variant.archs().filter(|&ptx| ptx <= arch).max();
    match (cubin, ptx) {
        (Some(arch), _) if !variant.via_ptx && variant.version().0 <= driver.0 => {
            Ok(Code { arch, jit: false })
        }
        (_, Some(arch)) if variant.version() <= driver => Ok(Code { arch, jit: true }),
        (_, Some(_)) => Err(LoadError::DriverTooOld { variant, driver, arch }),
        (_, None) => Err(LoadError::GpuTooOld { variant, arch }),
    }
}

/// Machine code runs on later GPUs of its generation, except that Tegra GPUs share none.
fn cubin_runs_on(cubin: u32, gpu: u32) -> bool {
    const TEGRA: [u32; 6] = [53, 62, 72, 87, 101, 110];
    if TEGRA.contains(&cubin) || TEGRA.contains(&gpu) {
        return cubin == gpu;
    }
    cubin / 10 == gpu / 10 && cubin <= gpu
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cubin_runs_only_within_its_generation() {
        for (cubin, gpu) in [(86, 86), (80, 86), (86, 89), (87, 87), (100, 103)] {
            assert!(cubin_runs_on(cubin, gpu), "sm_{cubin} on sm_{gpu}");
        }
        for (cubin, gpu) in [(86, 80), (86, 90), (75, 80), (86, 87), (87, 89), (100, 120)] {
            assert!(!cubin_runs_on(cubin, gpu), "sm_{cubin} on sm_{gpu}");
        }
    }
}
