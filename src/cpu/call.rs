//! What every task of one call shares, and how tasks meet threads.

use std::sync::{Mutex, OnceLock, PoisonError};

use candle_core::Result;
use num_traits::{Float, One};

use super::real::Real;
use super::source::Source;
use super::tiling::Tiling;
use super::vector::Vector;
use crate::problem::Problem;

/// Under this many terms, waking another thread costs more than it saves.
const PARALLEL_TERMS: usize = 1 << 17;

/// The op's tensors. For the point op, both ends of `x` are the same.
pub(super) struct Arguments<'a> {
    pub x: [&'a Source<'a>; 2],
    pub weight: &'a Source<'a>,
    pub bias: &'a Source<'a>,
}

impl Arguments<'_> {
    /// The kernels read short runs from many rows, a pattern that hardware does not foresee.
    #[inline(always)]
    pub fn prefetch_row(&self, start: usize, len: usize) {
        self.weight.prefetch(start, len);
        self.bias.prefetch(start, len);
    }
}

pub(super) struct Call<'a, V: Vector> {
    pub isa: V::Isa,
    pub problem: &'a Problem,
    pub arguments: &'a Arguments<'a>,
    pub tiling: Tiling,
    /// `1 / t`.
    pub scale: V::Real,
    /// The bias that stands in for any that masks its term. It keeps infinities out of the kernels.
    pub mask: V::Real,
    pub threads: usize,
}

impl<'a, V: Vector> Call<'a, V> {
    /// The least `bias / t` that the kernels see: below anything that an accepted sum can notice.
    pub const MASKED: f64 = -4.0 * V::Real::TERM_LIMIT;

    pub fn new(isa: V::Isa, problem: &'a Problem, arguments: &'a Arguments<'a>) -> Self {
        let temperature = problem.options.temperature;
        let tiling = Tiling::new::<V>(problem);
        let padded_terms = [tiling.width() / 2, problem.channels_out(), problem.inputs]
            .into_iter()
            .fold(tiling.blocks(), usize::saturating_mul);
        Self {
            isa,
            problem,
            arguments,
            tiling,
            scale: V::Real::of(1.0 / temperature),
            mask: V::Real::of(Self::MASKED * temperature),
            threads: if padded_terms < PARALLEL_TERMS { 1 } else { rayon::current_num_threads() },
        }
    }

    /// Whether the kernels must multiply by `1 / t`.
    pub fn is_scaled(&self) -> bool {
        !self.scale.is_one()
    }

    /// False for a temperature so large that a term within the kernels' limit could overflow.
    pub fn terms_fit(&self) -> bool {
        (self.mask + self.mask).is_finite()
    }

    /// For each weight, 1 if the lower bound reads the upper end of `x`, else 0.
    #[inline(always)]
    pub fn flips(&self, weights: &[V::Real], flips: &mut [u8]) {
        let has_two_ends = u8::from(self.problem.ends == 2);
        for (flip, &weight) in flips.iter_mut().zip(weights) {
            *flip = has_two_ends & !u8::from(weight > V::Real::of(0.0));
        }
    }

    /// `bias`, with [`mask`](Self::mask) in place of any that masks its term.
    #[inline(always)]
    pub fn finite_bias(&self, bias: V) -> V {
        let scaled = bias * V::splat(self.isa, self.scale);
        scaled.if_at_most(V::constant(self.isa, Self::MASKED), V::splat(self.isa, self.mask), bias)
    }

    /// Runs `task` on each item, with help from the ambient rayon pool unless the call is small.
    /// The caller works too, since it is awake already.
    pub fn for_each<T: Send>(
        &self,
        items: Vec<T>,
        task: impl Fn(T) -> Result<()> + Sync,
    ) -> Result<()> {
        let helpers = self.threads.min(items.len()).saturating_sub(1);
        if helpers == 0 {
            return items.into_iter().try_for_each(task);
        }
        let (queue, failure) = (Mutex::new(items.into_iter()), OnceLock::new());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            if let Err(error) = std::iter::from_fn(next).try_for_each(&task) {
                failure.get_or_init(|| error);
            }
        };
        rayon::in_place_scope(|scope| {
            (0..helpers).for_each(|_| scope.spawn(|_| work()));
            work();
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// The elements that forward saves for one output channel of one block: for each tile, a tile
    /// of shifts and then a tile of sums. The whole is `[group][block][output]` of these.
    pub fn saved_row(&self) -> usize {
        2 * self.tiling.width()
    }

    pub fn saved_len(&self) -> usize {
        self.problem.channels_out().saturating_mul(self.tiling.blocks() * self.saved_row())
    }
}

/// Forward and backward both come here, so they agree bit for bit.
#[inline(always)]
pub(super) fn term<V: Vector>(weight: V, x: V, bias: V) -> V {
    x.fused(weight, bias)
}
