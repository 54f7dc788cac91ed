// The end of every forward kernel: from an output's sums to its bounds, or to a partial sum.
#pragma once
#include "saved.cuh"

// Moves a finite bound past its rounding error; docs/rounding.md derives the margin.
template <class T> INLINE T widened(const Problem& p, T y, int end) {
    constexpr T U = Limits<T>::ROUNDOFF;
    T outward = end == 0 ? -1 : 1, t = fabs(temperature<T>(p));
    y = outward * fmax(outward * y, -Limits<T>::MAX);
    T margin = 512 * U * t * (1 + T(quick_logarithm(float(p.inputs)))) + 16 * U * fabs(y);
    return y + outward * margin;
}

// What `write_bounds` does for most outputs, in half of its instructions. Returns whether this is
// one: in f32, rounded to nearest, finite and in order.
template <int ENDS>
INLINE bool write_plain_bounds(const Problem& p, const ForwardTargets& to, u32 entry,
                               const Shifted<float> (&sums)[ENDS], const float (&y)[ENDS]) {
    bool is_plain = p.dtype == DType::F32 & !p.outward & ordinary_limit<float>(p) > 0;
    if (!(is_plain & is_finite(y[0]) & is_finite(y[ENDS - 1]) & y[0] <= y[ENDS - 1])) return false;
    bool mirrored = is_soft_minimum(p);
#pragma unroll
    for (int end = 0; end < ENDS; ++end) {
        u32 bound = end ^ (ENDS == 2 && mirrored);
        static_cast<float*>(to.output)[bound * output_entries(p) + entry] =
            mirrored ? -y[end] : y[end];
        if (to.saved) save<true>(p, to.saved, entry * ENDS + bound, sums[end], y[end]);
    }
    return true;
}

template <class T, int ENDS>
INLINE void write_bounds(const Problem& p, const ForwardTargets& to, u32 entry,
                         Shifted<T> (&sums)[ENDS], T (&y)[ENDS]) {
    if constexpr (sizeof(T) == 4)
        if (write_plain_bounds(p, to, entry, sums, y)) return;
    bool mirrored = is_soft_minimum(p);
    u32 swap = ENDS == 2 && mirrored;
    // A NaN in one end of x has reached only one of the sums so far.
    if (is_nan(y[0]) || is_nan(y[ENDS - 1])) {
#pragma unroll
        for (int end = 0; end < ENDS; ++end) y[end] = sums[end].sum = not_a_number<T>();
    }
    if (to.saved) {
#pragma unroll
        for (int end = 0; end < ENDS; ++end)
            save<false>(p, to.saved, entry * ENDS + (end ^ swap), sums[end], y[end]);
    }

    // Rounding may swap bounds that are nearly equal. A wider gap comes from an inverted input.
    T lower = y[0], upper = y[ENDS - 1], gap = lower - upper;
    T rounding = Limits<T>::ROUNDOFF * 2048 * fabs(temperature<T>(p)) +
                 Limits<T>::ROUNDOFF * 16 * fabs(lower);
    if (ENDS == 2 && gap > 0 && gap <= rounding && is_finite(gap))
        y[0] = upper, y[ENDS - 1] = lower;

#pragma unroll
    for (int end = 0; end < ENDS; ++end) {
        u32 bound = end ^ swap;
        Round round = Round::Nearest;
        if (ENDS == 2 && p.outward) {
            if (sums[end].sum > 0 && is_finite(sums[end].sum)) y[end] = widened(p, y[end], end);
            round = bound == 0 ? Round::Down : Round::Up;
        }
        store(to.output, bound * output_entries(p) + entry, p.dtype, mirrored ? -y[end] : y[end],
              round);
    }
}

// `sums` are mirrored, and cover run number `split` of the entry's inputs.
template <class T, int ENDS>
INLINE void write_output(const Problem& p, const ForwardTargets& to, u32 split, u32 entry,
                         Shifted<T> (&sums)[ENDS]) {
    T y[ENDS];
#pragma unroll
    for (int end = 0; end < ENDS; ++end)
        y[end] = fma(fabs(temperature<T>(p)), quick_logarithm(sums[end].sum), sums[end].shift);
    if (!to.partials) return write_bounds(p, to, entry, sums, y);

    // A partial sum is brought near 1, so that merging can neither overflow nor lose it.
    auto partials =
        static_cast<Shifted<T>*>(to.partials) + (u64(split) * output_entries(p) + entry) * ENDS;
#pragma unroll
    for (int end = 0; end < ENDS; ++end) {
        T shift = clamp_finite(y[end]);
        partials[end] = {shift, sums[end].sum_at(shift, fabs(inverse_temperature<T>(p)))};
    }
}
