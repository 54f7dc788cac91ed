//! A convolution as the dense op on patches, which are gathered a few samples at a time.
//!
//! The patches are `KH·KW` times the size of the input, so none outlives its chunk. Backward
//! gathers them again, and sums their gradients back into images.

use std::ops::Range;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{DType, Device, Result, Storage, Tensor};

use crate::cpu;
use crate::error::refuse;
use crate::problem::{Forward, Gradients, Needs, Operands, Problem, Window, untracked};

/// Patch elements in a chunk, for each end. The CPU gains from its cache, a GPU from fewer launches.
const CPU_CHUNK: usize = 1 << 21;
const GPU_CHUNK: usize = 1 << 24;

pub(super) struct Chunks<'a> {
    problem: &'a Problem,
    window: Window,
    operands: &'a Operands,
    samples: usize,
}

impl<'a> Chunks<'a> {
    pub fn new(problem: &'a Problem, window: Window, operands: &'a Operands) -> Self {
        let chunk = if operands.lower.device().is_cpu() { CPU_CHUNK } else { GPU_CHUNK };
        let sample = problem.groups * problem.inputs * problem.positions;
        Self { problem, window, operands, samples: (chunk / sample.max(1)).max(1) }
    }

    /// What is saved has a row for each chunk, of which the last may be partly unused.
    pub fn forward(&self, keep: bool) -> Result<Forward> {
        let Problem { batch, ends, .. } = *self.problem;
        let shape = self.problem.output_shape(self.operands);
        let mut output = Assembly::new(shape.dims(), &self.operands.lower)?;
        let mut all_saved = None;
        for (number, samples) in self.ranges().enumerate() {
            let (problem, patches) = self.patches(&samples)?;
            let Forward { output: chunk, saved } = super::forward(&problem, &patches, keep)?;
            let chunk = untracked(chunk, problem.output_shape(&patches));
            for end in 0..ends {
                let rows = chunk.narrow(0, end * samples.len(), samples.len())?;
                output.put(end * batch + samples.start, &rows)?;
            }
            if let Some(saved) = saved {
                let dims = [self.ranges().count(), saved.elem_count()];
                let (mut all, dims) = match all_saved {
                    Some(so_far) => so_far,
                    None => (Assembly::new(&dims, &saved)?, dims),
                };
                all.put(number, &saved)?;
                all_saved = Some((all, dims));
            }
        }
        let saved = all_saved.map(|(all, dims)| untracked(all.finish(), &dims));
        Ok(Forward { output: output.finish(), saved })
    }

    pub fn backward(&self, saved: &Tensor, grad: &Tensor, needs: Needs) -> Result<Gradients> {
        let (Problem { batch, ends, .. }, operands) = (*self.problem, self.operands);
        let x = &operands.lower;
        let tracked_ends = if needs.input { ends } else { 0 };
        let images = (0..tracked_ends).map(|_| Assembly::new(x.dims(), x));
        let mut images = images.collect::<Result<Vec<_>>>()?;
        let mut parameters = [None, None];
        for (number, samples) in self.ranges().enumerate() {
            let (problem, patches) = self.patches(&samples)?;
            let mut rows = Assembly::new(problem.output_shape(&patches).dims(), x)?;
            for end in 0..ends {
                let start = end * batch + samples.start;
                rows.put(end * samples.len(), &grad.narrow(0, start, samples.len())?)?;
            }
            let rows = untracked(rows.finish(), problem.output_shape(&patches));
            let Gradients { lower, upper, weight, bias } =
                super::backward(&problem, &patches, &saved.get(number)?, &rows, needs)?;

            for (image, gradient) in images.iter_mut().zip([lower, upper].into_iter().flatten()) {
                let gradient = untracked(gradient, patches.lower.shape());
                image.put(samples.start, &self.sum_patches(&gradient)?)?;
            }
            for (total, gradient) in parameters.iter_mut().zip([weight, bias].into_iter().flatten())
            {
                let gradient = untracked(gradient, operands.weight.shape());
                *total = Some(accumulate(total.take(), gradient)?);
            }
        }

        let mut images = images.into_iter().map(Assembly::finish);
        let [weight, bias] =
            parameters.map(|total| total.map(|total| stored_as(&total, x.dtype())));
        Ok(Gradients {
            lower: images.next(),
            upper: images.next(),
            weight: weight.transpose()?,
            bias: bias.transpose()?,
        })
    }

    /// An empty batch is one empty chunk, so that it too is checked and gets zero gradients.
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.problem.batch.max(1)).step_by(self.samples);
        starts.map(|start| start..self.problem.batch.min(start + self.samples))
    }

    /// The dense op's arguments for some of the samples.
    fn patches(&self, samples: &Range<usize>) -> Result<(Problem, Operands)> {
        let operands = self.operands;
        let gather =
            |x: &Tensor| self.gather(&x.detach().narrow(0, samples.start, samples.len())?);
        let patches = Operands {
            lower: gather(&operands.lower)?,
            upper: operands.upper.as_ref().map(gather).transpose()?,
            ..operands.clone()
        };
        Ok((Problem::new(&patches, &self.problem.options)?, patches))
    }

    fn gather(&self, images: &Tensor) -> Result<Tensor> {
        match images.device() {
            Device::Cpu => cpu::patches::gather(images, &self.window),
            other => super::unsupported(other),
        }
    }

    fn sum_patches(&self, patches: &Tensor) -> Result<Tensor> {
        match patches.device() {
            Device::Cpu => cpu::patches::sum(patches, &self.window),
            other => super::unsupported(other),
        }
    }
}

/// Adds in f32 at least, since a half-precision total stalls after a few hundred chunks.
fn accumulate(total: Option<Tensor>, part: Tensor) -> Result<Tensor> {
    let wide = if part.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    match total {
        Some(total) if part.elem_count() > 0 => total.to_dtype(wide)? + part.to_dtype(wide)?,
        _ => Ok(part),
    }
}

fn stored_as(tensor: &Tensor, dtype: DType) -> Result<Storage> {
    let tensor = tensor.to_dtype(dtype)?;
    let (storage, layout) = tensor.storage_and_layout();
    storage.try_clone(layout)
}

/// Contiguous storage, filled along its first axis. A `Tensor` would do, but cannot give up its
/// storage to an op without a copy.
struct Assembly {
    storage: Storage,
    row_len: usize,
}

impl Assembly {
    /// Zeros of shape `dims`, with the dtype and device of `like`.
    fn new(dims: &[usize], like: &Tensor) -> Result<Self> {
        let storage = match like.device() {
            Device::Cpu => Storage::Cpu(cpu::allocate(
                "a convolution's result",
                like.dtype(),
                dims.iter().product(),
            )?),
            Device::Cuda(device) if cfg!(feature = "cuda") => {
                Storage::Cuda(device.zeros_impl(&dims.into(), like.dtype())?)
            }
            other => return super::unsupported(other),
        };
        Ok(Self { storage, row_len: dims[1..].iter().product() })
    }

    /// Copies in `rows`, from row `first` on.
    fn put(&mut self, first: usize, rows: &Tensor) -> Result<()> {
        if rows.elem_count() == 0 {
            return Ok(());
        }
        let (source, layout) = rows.storage_and_layout();
        let offset = first * self.row_len;
        match (&*source, &mut self.storage) {
            (Storage::Cpu(from), Storage::Cpu(to)) => from.copy_strided_src(to, offset, layout),
            (Storage::Cuda(from), Storage::Cuda(to)) => from.copy_strided_src(to, offset, layout),
            _ => refuse!("internal error: a chunk is on another device than its result"),
        }
    }

    fn finish(self) -> Storage {
        self.storage
    }
}
