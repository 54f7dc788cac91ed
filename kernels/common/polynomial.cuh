// 2^(w·x) on the multiply-add pipes, to take work off the special-function unit.
#pragma once
#include "numbers.cuh"

// The polynomial's leading coefficient, which callers apply once to a whole sum.
constexpr float POLYNOMIAL_SCALE = 0.01318262f;
constexpr float POLYNOMIAL_RANGE = 120;

// 2^(w·x) / POLYNOMIAL_SCALE in seven instructions, for |w·x| up to that range. Its relative error
// is under 4.1e-6.
//
// With n = floor(w·x), it approximates 2^(g − 1) at g = w·x − n + 1. On [1, 2] the best quartic has
// almost no cubic term, and a quartic with none takes three multiply-adds where Horner's takes
// four.
INLINE float unscaled_polynomial_power(float w, float x) {
    constexpr float ROUND_TO_INTEGER = 12582912.0f; // 1.5 · 2^23
    float rounded = __fmaf_rd(w, x, ROUND_TO_INTEGER);
    float g = fmaf(w, x, (ROUND_TO_INTEGER + 1) - rounded);
    float square = fmaf(g, g, 6.1400366f), line = fmaf(g, 24.016666f, 0.86067414f);
    float quartic = fmaf(square, square, line);
    return __uint_as_float(__float_as_uint(quartic) + (__float_as_uint(rounded) << 23));
}

INLINE float polynomial_power_of_two(float z) {
    return POLYNOMIAL_SCALE * unscaled_polynomial_power(1, z);
}
