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
