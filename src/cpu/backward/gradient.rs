//! A gradient whose sum may be split among tasks.

use candle_core::{CpuStorage, Result, Storage, WithDType};

use crate::cpu::call::Call;
use crate::cpu::real::Real;
use crate::cpu::simd::vectorised;
use crate::cpu::sink::{Sink, allocate};
use crate::cpu::tiling::pieces;
use crate::cpu::vector::Vector;

const RUN: usize = 1024;

/// The gradient itself, or else `parts` partial sums of it, one after another.
pub(super) struct Gradient {
    storage: CpuStorage,
    len: usize,
    parts: usize,
}

impl Gradient {
    pub fn new<V: Vector>(call: &Call<V>, len: usize, parts: usize) -> Result<Self> {
        let dtype = if parts == 1 { call.problem.dtype } else { V::Real::DTYPE };
        Ok(Self { storage: allocate("a gradient", dtype, parts * len)?, len, parts })
    }

    pub fn sink(&mut self) -> Sink<'_> {
        Sink::new(&mut self.storage)
    }

    /// Adds the parts in order, in f64.
    pub fn finish<V: Vector>(self, call: &Call<V>) -> Result<Storage> {
        if self.parts == 1 {
            return Ok(Storage::Cpu(self.storage));
        }
        let parts = V::Real::cpu_storage_as_slice(&self.storage)?;
        let mut total = allocate("a gradient", call.problem.dtype, self.len)?;
        let sink = Sink::new(&mut total);
        vectorised(
            call.isa,
            #[inline(always)]
            || {
                for run in pieces(RUN, self.len) {
                    let sums = &mut [0.0; RUN][..run.len()];
                    for part in parts.chunks_exact(self.len) {
                        for (sum, value) in sums.iter_mut().zip(&part[run.clone()]) {
                            *sum += value.wide();
                        }
                    }
                    sink.writer().write(run.start, sums);
                }
            },
        );
        drop(sink);
        Ok(Storage::Cpu(total))
    }
}
