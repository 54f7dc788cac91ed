// How a split of a backward tile kernel adds to its part of a gradient.
#pragma once
#include "problem.cuh"

// The first element of the split's part.
INLINE u64 part_start(const GradientTargets& to, u32 split) {
    return u64(split / max(to.splits_per_part, 1u)) * to.entries;
}

template <class T> INLINE void write_gradient(T* total, T gradient, bool adds) {
    if (adds) atomicAdd(total, gradient);
    else *total = gradient;
}
