//! Reads a tensor of any float dtype and layout, in row-major order.

use std::borrow::Cow;

use candle_core::{CpuStorage, DType, Result, Storage, Tensor, WithDType};
use half::{bf16, f16};

use super::memory::reserve;
use super::real::{Real, convert};

use crate::error::refuse;

pub(super) enum Source<'a> {
    F16(Cow<'a, [f16]>),
    BF16(Cow<'a, [bf16]>),
    F32(Cow<'a, [f32]>),
    F64(Cow<'a, [f64]>),
}

impl<'a> Source<'a> {
    /// `storage` is the tensor's own. Only a strided tensor is copied.
    pub fn new(tensor: &Tensor, storage: &'a Storage) -> Result<Self> {
        Ok(match storage {
            Storage::Cpu(CpuStorage::F16(values)) => Self::F16(row_major(tensor, values)?),
            Storage::Cpu(CpuStorage::BF16(values)) => Self::BF16(row_major(tensor, values)?),
            Storage::Cpu(CpuStorage::F32(values)) => Self::F32(row_major(tensor, values)?),
            Storage::Cpu(CpuStorage::F64(values)) => Self::F64(row_major(tensor, values)?),
            _ => refuse!("internal error: {tensor:?} is not a float tensor on the CPU"),
        })
    }

    /// Fills `target` from element `start` on.
    #[inline(always)]
    pub fn read<F: Real>(&self, start: usize, target: &mut [F]) {
        let run = start..start + target.len();
        match self {
            Self::F16(values) => F::from_f16s(&values[run], target),
            Self::BF16(values) => F::from_bf16s(&values[run], target),
            Self::F32(values) => convert(&values[run], target),
            Self::F64(values) => convert(&values[run], target),
        }
    }

    /// The elements as they lie in memory; none unless they are stored as `F`.
    #[inline(always)]
    pub fn in_place<F: Real>(&self) -> &[F] {
        match (self, F::DTYPE) {
            (Self::F32(values), DType::F32) => bytemuck::cast_slice(values),
            (Self::F64(values), DType::F64) => bytemuck::cast_slice(values),
            _ => &[],
        }
    }

    /// A run as it lies in memory, for prefetching; empty if it passes the end.
    #[inline(always)]
    pub fn bytes(&self, start: usize, len: usize) -> &[u8] {
        let run = start..start + len;
        let bytes = match self {
            Self::F16(values) => values.get(run).map(bytemuck::cast_slice),
            Self::BF16(values) => values.get(run).map(bytemuck::cast_slice),
            Self::F32(values) => values.get(run).map(bytemuck::cast_slice),
            Self::F64(values) => values.get(run).map(bytemuck::cast_slice),
        };
        bytes.unwrap_or_default()
    }

    /// Fills `target` with every `stride`th element from `start` on.
    #[inline(always)]
    pub fn read_strided<F: Real>(&self, start: usize, stride: usize, target: &mut [F]) {
        match self {
            _ if stride == 1 => self.read(start, target),
            Self::F16(values) => gather(&values[start..], stride, target),
            Self::BF16(values) => gather(&values[start..], stride, target),
            Self::F32(values) => gather(&values[start..], stride, target),
            Self::F64(values) => gather(&values[start..], stride, target),
        }
    }
}

#[inline(always)]
fn gather<T: WithDType, F: Real>(values: &[T], stride: usize, target: &mut [F]) {
    for (k, target) in target.iter_mut().enumerate() {
        *target = F::of(values[k * stride].to_f64());
    }
}

fn row_major<'a, T: Copy>(tensor: &Tensor, values: &'a [T]) -> Result<Cow<'a, [T]>> {
    if tensor.elem_count() == 0 {
        return Ok(Cow::Borrowed(&[]));
    }
    if let Some((start, end)) = tensor.layout().contiguous_offsets() {
        return Ok(Cow::Borrowed(&values[start..end]));
    }
    let mut copy = reserve("a contiguous copy of an argument", tensor.elem_count())?;
    copy.extend(tensor.strided_index().map(|index| values[index]));
    Ok(Cow::Owned(copy))
}
