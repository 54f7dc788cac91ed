//! Copies and additions of short runs, for which a call to `memcpy` or a loop's scalar tail would
//! cost more than the work. A run is covered by pieces of a fixed size, the last of which may overlap.

use super::real::Real;
use super::vector::Vector;

/// Evaluates `$cover::<_, N>` with the largest `N` that `$len` holds. `$len` is not 0.
macro_rules! by_size {
    ($len:expr, $cover:ident($($argument:expr),*)) => {
        match $len {
            16.. => $cover::<_, 16>($($argument),*),
            8.. => $cover::<_, 8>($($argument),*),
            4.. => $cover::<_, 4>($($argument),*),
            _ => $cover::<_, 1>($($argument),*),
        }
    };
}

/// The slices have one length, which is not 0.
#[inline(always)]
pub(super) fn copy_run<F: Real>(source: &[F], target: &mut [F]) {
    by_size!(target.len(), copy(source, target));
}

/// Fills `target` with every second element of `source`, whose later elements may be read.
#[inline(always)]
pub(super) fn read_evens<V: Vector>(isa: V::Isa, source: &[V::Real], target: &mut [V::Real]) {
    let mut done = 0;
    while done < target.len() && source.len() >= 2 * (done + V::LANES) {
        let both = &source[2 * done..];
        let evens = [V::load(isa, both).unzip(V::load(isa, &both[V::LANES..]))[0].stored()];
        let len = V::LANES.min(target.len() - done);
        copy_run(&bytemuck::cast_slice(&evens)[..len], &mut target[done..][..len]);
        done += len;
    }
    for (k, value) in target.iter_mut().enumerate().skip(done) {
        *value = source[2 * k];
    }
}

/// Adds `source` to every `stride`th element of `target`.
#[inline(always)]
pub(super) fn add_run<F: Real>(source: &[F], stride: usize, target: &mut [F]) {
    if stride == 1 {
        return by_size!(source.len(), add(source, &mut target[..source.len()]));
    }
    for (k, value) in source.iter().enumerate() {
        target[k * stride] += *value;
    }
}

#[inline(always)]
fn copy<F: Real, const N: usize>(source: &[F], target: &mut [F]) {
    let (last, mut at) = (target.len() - N, 0);
    loop {
        target[at..][..N].copy_from_slice(&source[at..][..N]);
        if at == last {
            return;
        }
        at = last.min(at + N);
    }
}

#[inline(always)]
fn add<F: Real, const N: usize>(source: &[F], target: &mut [F]) {
    // The last piece is summed before the others and stored after, so no overlap is added twice.
    let last = source.len() - N;
    let (tail, mut at) = (sum::<F, N>(&source[last..], &target[last..]), 0);
    while at < last {
        let piece = sum::<F, N>(&source[at..], &target[at..]);
        target[at..][..N].copy_from_slice(&piece);
        at += N;
    }
    target[last..].copy_from_slice(&tail);
}

#[inline(always)]
fn sum<F: Real, const N: usize>(a: &[F], b: &[F]) -> [F; N] {
    let (a, b, mut sums) = (&a[..N], &b[..N], [F::zero(); N]);
    for (k, sum) in sums.iter_mut().enumerate() {
        *sum = a[k] + b[k];
    }
    sums
}
