//! Copies and additions of short runs, for which a call to `memcpy` or a loop's scalar tail would
//! cost more than the work. A run is covered by pieces of a fixed size, the last of which may overlap.

use super::real::Real;
use super::source::Source;
use super::vector::Vector;

/// Evaluates `$cover::<_, N>` with the largest `N` that `$len` holds. `$len` is not 0.
macro_rules! by_size {
    ($len:expr, $cover:ident$(::<$stride:literal>)?($($argument:expr),*)) => {
        match $len {
            16.. => $cover::<_, 16 $(, $stride)?>($($argument),*),
            8.. => $cover::<_, 8 $(, $stride)?>($($argument),*),
            4.. => $cover::<_, 4 $(, $stride)?>($($argument),*),
            _ => $cover::<_, 1 $(, $stride)?>($($argument),*),
        }
    };
}

/// The slices have one length, which is not 0.
#[inline(always)]
pub(super) fn copy_run<F: Real>(source: &[F], target: &mut [F]) {
    by_size!(target.len(), copy(source, target));
}

/// Writes `len` elements of `source`, `stride` apart from `start` on, to `target`. It may write as far
/// as a whole number of vectors, for which `target` has room.
#[inline(always)]
pub(super) fn read_run<V: Vector>(
    isa: V::Isa,
    source: &Source,
    (start, stride, len): (usize, usize, usize),
    target: &mut [V::Real],
) {
    let padded = len.next_multiple_of(V::LANES);
    let in_place = source.in_place::<V::Real>().get(start..start + padded * stride);
    match (in_place.map(V::vectors), stride) {
        (Some(source), 1 | 2) => {
            for (k, target) in V::vectors_mut(&mut target[..padded]).iter_mut().enumerate() {
                *target = match stride {
                    1 => source[k],
                    _ => V::read(isa, &source[2 * k]).unzip(V::read(isa, &source[2 * k + 1]))[0]
                        .stored(),
                };
            }
        }
        _ => source.read_strided(start, stride, &mut target[..len]),
    }
}

/// Adds `source` to every `stride`th element of `target`.
#[inline(always)]
pub(super) fn add_run<F: Real>(source: &[F], stride: usize, target: &mut [F]) {
    match (stride, target.get_mut(..source.len() * stride)) {
        (1, Some(target)) => by_size!(source.len(), add::<1>(source, target)),
        (2, Some(target)) => by_size!(source.len(), add::<2>(source, target)),
        _ => source.iter().enumerate().for_each(|(k, value)| target[k * stride] += *value),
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
fn add<F: Real, const N: usize, const STRIDE: usize>(source: &[F], target: &mut [F]) {
    // The last piece is summed before the others and stored after, so no overlap is added twice.
    let (last, target) = (source.len() - N, target.as_chunks_mut::<STRIDE>().0);
    let (tail, mut at) = (sum::<F, N, STRIDE>(&source[last..], &target[last..]), 0);
    while at < last {
        let piece = sum::<F, N, STRIDE>(&source[at..], &target[at..]);
        target[at..][..N].copy_from_slice(&piece);
        at += N;
    }
    target[last..][..N].copy_from_slice(&tail);
}

/// It adds 0 to the elements in between, so that this is one vector addition.
#[inline(always)]
fn sum<F: Real, const N: usize, const STRIDE: usize>(
    source: &[F],
    target: &[[F; STRIDE]],
) -> [[F; STRIDE]; N] {
    let (source, target, mut sums) = (&source[..N], &target[..N], [[F::zero(); STRIDE]; N]);
    for k in 0..N {
        sums[k][0] = source[k];
    }
    for (sum, target) in sums.as_flattened_mut().iter_mut().zip(target.as_flattened()) {
        *sum += *target;
    }
    sums
}
