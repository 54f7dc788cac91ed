// Max and average pooling, without padding or dilation.
#include "common/layers.cuh"

struct Pooling : PoolingArguments {
    INLINE u32 pixels() const { return rows.input * columns.input; }
    INLINE u32 positions() const { return rows.output * columns.output; }
    INLINE u32 taps() const { return rows.kernel * columns.kernel; }

    INLINE u32 pixel(u32 out_y, u32 out_x, u32 tap) const {
        u32 row = layers::source_of(rows, out_y, tap / columns.kernel);
        return row * columns.input + layers::source_of(columns, out_x, tap % columns.kernel);
    }
};

namespace layers {

// The first largest pixel of a window. NaN counts as the largest.
template <class T> INLINE u32 winner(const Pooling& p, const T* image, u32 out_y, u32 out_x) {
    u32 best = p.pixel(out_y, out_x, 0);
    T largest = image[best];
#pragma unroll 1
    for (u32 tap = 1; tap < p.taps(); ++tap) {
        u32 pixel = p.pixel(out_y, out_x, tap);
        T value = image[pixel];
        if (value > largest || (is_nan(value) && !is_nan(largest))) best = pixel, largest = value;
    }
    return best;
}

// A thread for each output.
template <class T> INLINE void pool(const Pooling& p, const T* x, T* y) {
    u32 index = thread_index(), plane = index;
    u32 out_x = take(plane, p.columns.output), out_y = take(plane, p.rows.output);
    if (plane >= p.planes) return;
    const T* image = x + plane * p.pixels();
    if (p.maximum) {
        y[index] = image[winner(p, image, out_y, out_x)];
        return;
    }
    double sum = 0;
#pragma unroll 1
    for (u32 tap = 0; tap < p.taps(); ++tap) sum += image[p.pixel(out_y, out_x, tap)];
    y[index] = sum / p.taps();
}

// A thread for each pixel.
template <class T>
INLINE void pool_backward(const Pooling& p, const T* x, const T* grad, T* grad_x) {
    u32 index = thread_index(), plane = index, pixel = index % p.pixels();
    u32 column = take(plane, p.columns.input), row = take(plane, p.rows.input);
    if (plane >= p.planes) return;
    u32 left = first_window(p.columns, column), right = end_window(p.columns, column);
    T sum = 0;
#pragma unroll 1
    for (u32 out_y = first_window(p.rows, row); out_y < end_window(p.rows, row); ++out_y) {
#pragma unroll 1
        for (u32 out_x = left; out_x < right; ++out_x) {
            if (p.maximum && winner(p, x + plane * p.pixels(), out_y, out_x) != pixel) continue;
            sum += grad[plane * p.positions() + out_y * p.columns.output + out_x];
        }
    }
    grad_x[index] = p.maximum ? sum : sum / T(p.taps());
}

} // namespace layers

LAYER_KERNEL(pool, (Pooling p, const T* x, T* y), (p, x, y))
LAYER_KERNEL(pool_backward, (Pooling p, const T* x, const T* grad, T* grad_x), (p, x, grad, grad_x))
