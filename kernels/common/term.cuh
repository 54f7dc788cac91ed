// Terms and sums of their exponentials, right for any operands.
//
// Forward mirrors a soft minimum into a soft maximum, by negating every weight and bias. Its sums
// are therefore always at the temperature |t|, and sum 0 is the one that takes the smaller terms.
#pragma once
#include "problem.cuh"

// w·x + bias, where 0·∞ is 0 and an infinite bias wins. Wherever the fused multiply-add is finite
// it is the result, so the hot loops agree with this bit for bit.
//
// `for_lower` says that the term belongs to a lower bound, which an overflow must not raise.
template <class T> INLINE T term_of(const Problem& p, T weight, T x, T bias, bool for_lower) {
    T rounded = fma(weight, x, bias);
    if (is_finite(rounded) || is_nan(x) || is_nan(weight)) return rounded;
    if (!is_finite(bias) || weight == 0 || x == 0) return bias;
    bool overflowed = is_finite(weight) && is_finite(x), inward = (rounded > 0) == for_lower;
    return p.outward && overflowed && inward ? copysign(Limits<T>::MAX, rounded) : rounded;
}

// With weights and inputs this small no term overflows, and the hot loops need no special cases.
// At a huge temperature nothing is small enough, because the difference of two terms may overflow
// while its exponential still counts.
template <class T> INLINE T ordinary_limit(const Problem& p) {
    constexpr T LIMIT = sizeof(T) == 4 ? 0x1p50 : 0x1p480;
    return fabs(temperature<T>(p)) <= LIMIT * LIMIT ? LIMIT : T(-1);
}

// (value − shift)·scale for a finite shift, even where the difference overflows.
template <class T> INLINE T exponent_of(T value, T shift, T scale) {
    T gap = value - shift;
    return is_finite(gap) ? gap * scale : (value / 2 - shift / 2) * scale * 2;
}

// x·2^exponent, in two steps, since the power alone may be out of range.
template <class T> INLINE T times_power(T x, T exponent) {
    T root = power_of_two(exponent / 2);
    return x * root * root;
}

// Stands for shift + |t|·log2(sum), where sum = Σ 2^((term − shift) / |t|). The shift is always
// finite: a sum of 0, +∞ or NaN stands for a result of −∞, +∞ or NaN.
template <class T> struct alignas(2 * sizeof(T)) Shifted {
    T shift, sum;

    INLINE T sum_at(T new_shift, T scale) const {
        return times_power(sum, exponent_of(shift, new_shift, scale));
    }
};

// A sum whose shift is a whole number in units of term / |t|, as a `Shifted`. What the shift loses
// to rounding as its units change goes into the sum.
template <class T> INLINE Shifted<T> unscaled(const Problem& p, T whole, T sum) {
    // A float's logarithm is too coarse far from 1, so its exponent goes into the shift, exactly.
    if constexpr (sizeof(T) == 4) {
        int exponent = (__float_as_int(sum) >> 23) - 127;
        whole += exponent, sum *= __int_as_float(u32(127 - exponent) << 23);
    }
    T shift = whole * fabs(temperature<T>(p));
    return {shift, sum * power_of_two(fma(-shift, fabs(inverse_temperature<T>(p)), whole))};
}

// Each move of a shift rounds its sum, so it stays until an exponent passes this.
constexpr float SHIFT_SLACK = 16;

// An online log-sum-exp. `scale` is 1 / |t|.
template <class T> struct RunningSum {
    T shift = -Limits<T>::MAX;
    Sum<T> sum;

    INLINE void add(Shifted<T> next, T scale) {
        if (sum.value == 0) shift = next.shift;
        T exponent = exponent_of(next.shift, shift, scale);
        if (exponent > SHIFT_SLACK) {
            sum = {times_power(sum.value, -exponent), 0};
            shift = next.shift, exponent = 0;
        }
        sum.add(next.sum * power_of_two(exponent));
    }

    INLINE void add_term(T term, T scale) {
        add({clamp_finite(term), is_finite(term) ? T(1) : max_or_nan(term, T(0))}, scale);
    }
};
