//! Compiles and launches the backward kernel that was published on NVIDIA's developer forum.
//!
//! Its source is not part of this project. The file must instantiate the template as in [`SYMBOL`]:
//! `logsumexp_bound_backward_input_weight_kernel<3, 4, 1, 32, false, false>`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::Tensor;
use candle_logsumexp_bound::cuda::variants;
use cuda_toolchains::{Arch, Error, Job, select};
use cudarc::driver::CudaFunction;
use cudarc::nvrtc::Ptx;
use serde::{Deserialize, Serialize};

use crate::case::Arguments;
use crate::launch::launch;

const SYMBOL: &str = "_Z44logsumexp_bound_backward_input_weight_kernelILi3ELi4ELi1ELi32ELb0ELb0EE\
                      vPKfS1_S1_S1_S1_S1_S1_S1_iiiiiPfS2_S2_S2_";
const INDEX: &str = "builds.json";
/// A block's samples and inputs, and its threads, for those template arguments.
const TILE: [usize; 2] = [32, 96];
const BLOCK: (u32, u32, u32) = (8, 32, 1);

#[derive(Deserialize, Serialize)]
pub struct Build {
    pub name: String,
    pub compiler: String,
    pub arch: String,
    file: String,
}

/// Compiles `source` into `folder` with each variant's toolchain, as it is and with `-ftz=true`.
pub fn compile(source: &Path, arch: Arch, folder: &Path) -> Result<()> {
    let releases = variants().iter().map(|variant| variant.version());
    let releases: Vec<_> = releases.map(|(major, minor)| format!("{major}.{minor}")).collect();
    let mut builds = Vec::new();
    fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
    for toolchain in select(&releases.join(","))? {
        for (name, flag) in [("published", "--ftz=false"), ("published, -ftz=true", "--ftz=true")] {
            let output = match toolchain.compile(&Job::new(source).arch(arch).flag(flag)) {
                Err(error @ Error::UnsupportedArch(..)) => {
                    eprintln!("left out of the published kernel's builds: {error}");
                    break;
                }
                output => output?,
            };
            let file = format!("{}.cubin", builds.len());
            fs::write(folder.join(&file), output.cubin)?;
            let (compiler, arch) = (toolchain.to_string(), arch.to_string());
            builds.push(Build { name: name.into(), compiler, arch, file });
        }
    }
    Ok(fs::write(folder.join(INDEX), serde_json::to_string(&builds)?)?)
}

/// One build, with the tensors for the gradients of the sum of the bounds.
pub struct Published {
    pub build: Build,
    kernel: CudaFunction,
    /// The two incoming gradients, the four arguments and the two bounds.
    inputs: Vec<Tensor>,
    gradients: Vec<Tensor>,
}

impl Published {
    pub fn load_all(folder: &Path, arguments: &Arguments, bounds: &[Tensor]) -> Result<Vec<Self>> {
        let read = |file: &str| {
            let path = folder.join(file);
            fs::read(&path).with_context(|| path.display().to_string())
        };
        let stream = arguments[0].device().as_cuda_device()?.cuda_stream();
        let ones = bounds[0].ones_like()?;
        let inputs = [&[ones.clone(), ones], &arguments[..], bounds].concat();
        let gradients: Vec<_> =
            arguments.iter().map(Tensor::zeros_like).collect::<Result<_, _>>()?;
        let load = |build: Build| {
            let module = stream.context().load_module(Ptx::from_binary(read(&build.file)?));
            let module = module.with_context(|| format!("loading a cubin for {}", build.arch))?;
            let kernel =
                module.load_function(SYMBOL).with_context(|| format!("finding {SYMBOL}"))?;
            Ok(Self { build, kernel, inputs: inputs.clone(), gradients: gradients.clone() })
        };
        serde_json::from_slice::<Vec<Build>>(&read(INDEX)?)?.into_iter().map(load).collect()
    }

    /// It adds to the weights' gradients, so the pass includes zeroing them.
    pub fn backward(&self) -> candle_core::Result<()> {
        let ((batch, inputs), outputs) = (self.inputs[2].dims2()?, self.inputs[4].dim(0)?);
        self.gradients[2..].iter().try_for_each(Tensor::zero_set)?;
        let grid = (batch.div_ceil(TILE[0]) as u32, inputs.div_ceil(TILE[1]) as u32, 1);
        let sizes = [batch, outputs, inputs, 1, 1];
        // SAFETY: the symbol's name spells out these arguments, and the tensors have its shapes.
        unsafe { launch(&self.kernel, [grid, BLOCK], (&self.inputs, &sizes, &self.gradients)) }
    }

    /// The builds share these, so they are those of the last to run.
    pub fn gradients(&self) -> &[Tensor] {
        &self.gradients
    }
}
