// The passes around an ordinary convolution's matrix products, which cuBLAS computes.
//
// Matrices are [ends, groups, slabs, rows, columns], and a slab's columns are its samples'
// positions. With two ends, the first half is for centres and the second for radii.
#include "common/layers.cuh"

struct Convolution : ConvolutionArguments {
    INLINE u32 taps() const { return rows.kernel * columns.kernel; }
    INLINE u32 terms() const { return inputs * taps(); }
    INLINE u32 pixels() const { return rows.input * columns.input; }
    INLINE u32 positions() const { return rows.output * columns.output; }
    INLINE u32 slab_columns() const { return slab_samples * positions(); }
    INLINE u32 samples() const { return min(slabs * slab_samples, batch - first_sample); }

    // The elements of one end: of x, of y, and of matrices of a given height.
    INLINE u32 input_len() const { return batch * groups * inputs * pixels(); }
    INLINE u32 output_len() const { return batch * groups * outputs * positions(); }
    INLINE u32 matrices_len(u32 height) const { return groups * slabs * height * slab_columns(); }

    // Where a row starts for a sample, counted from the chunk's first, in the centres' matrices.
    INLINE u32 run_start(u32 height, u32 group, u32 row, u32 sample) const {
        u32 matrix = group * slabs + sample / slab_samples;
        return ((matrix * height + row) * slab_samples + sample % slab_samples) * positions();
    }
};

namespace layers {

// A thread for each element of the centres' matrices.
template <class T> INLINE void copy_weights(const Convolution& p, const T* weight, T* matrices) {
    u32 len = p.outputs * p.terms(), count = p.groups * p.slabs * len, index = thread_index();
    if (index >= count) return;
    T value = weight[index / len / p.slabs * len + index % len];
    matrices[index] = value;
    if (p.ends == 2) matrices[count + index] = fabs(value);
}

// A thread for each channel of each column, which writes all its taps.
template <class T>
INLINE void gather(const Convolution& p, const T* x, bool finite_only, T* patches) {
    u32 group = thread_index();
    if (group >= p.matrices_len(p.inputs)) return;
    u32 out_x = take(group, p.columns.output), out_y = take(group, p.rows.output);
    u32 sample = take(group, p.slab_samples), channel = take(group, p.inputs);
    sample += take(group, p.slabs) * p.slab_samples;
    u32 to = p.run_start(p.terms(), group, channel * p.taps(), sample);
    to += out_y * p.columns.output + out_x;
    u32 image = (((p.first_sample + sample) * p.groups + group) * p.inputs + channel) * p.pixels();
    u32 uppers = (p.ends - 1) * p.input_len(), radii = p.matrices_len(p.terms());
    for (u32 tap_y = 0; tap_y < p.rows.kernel; ++tap_y) {
        u32 row = source_of(p.rows, out_y, tap_y);
        bool row_inside = sample < p.samples() && row < p.rows.input;
#pragma unroll 4
        for (u32 tap_x = 0; tap_x < p.columns.kernel; ++tap_x, to += p.slab_columns()) {
            u32 column = source_of(p.columns, out_x, tap_x);
            u32 at = image + row * p.columns.input + column;
            bool inside = row_inside && column < p.columns.input;
            T lower = inside ? __ldg(x + at) : T(0), upper = inside ? __ldg(x + uppers + at) : T(0);
            if (p.ends == 1) {
                patches[to] = lower;
                continue;
            }
            if (finite_only) lower = unless_infinite(lower), upper = unless_infinite(upper);
            T radius = T(0.5) * upper - T(0.5) * lower;
            if (sizeof(T) == 8 && p.slack != 0 && inside) {
                radius += (fabs(lower) + fabs(upper) + SIZE_FLOOR<T>) * T(p.slack);
            }
            patches[to] = T(0.5) * upper + T(0.5) * lower;
            patches[radii + to] = radius;
        }
    }
}

// One end of one output by the definition. Centre and radius cannot describe an infinite end.
template <class T>
INLINE T term_by_term(const Convolution& p, const T* images, const T* weights, T bias,
                      u32 position, T sign) {
    T sum = sign * bias, size = fabs(unless_infinite(bias));
#pragma unroll 1
    for (u32 term = 0; term < p.terms(); ++term) {
        u32 channel = term;
        u32 column =
            source_of(p.columns, position % p.columns.output, take(channel, p.columns.kernel));
        u32 row = source_of(p.rows, position / p.columns.output, take(channel, p.rows.kernel));
        u32 at = channel * p.pixels() + row * p.columns.input + column;
        bool inside = row < p.rows.input && column < p.columns.input;
        T lower = inside ? images[at] : T(0), upper = inside ? images[p.input_len() + at] : T(0);
        T product = largest_product(sign * weights[term], lower, upper);
        sum += product, size += fabs(product);
    }
    return sign * (sum + rounding_error(size, p.slack));
}

// A thread for each output of the chunk, which writes both its ends.
template <class T>
INLINE void join(const Convolution& p, const T* products, const T* x, const T* weight,
                 const T* biases, T* y) {
    u32 sample = thread_index(), sample_len = p.groups * p.outputs * p.positions();
    if (sample >= p.samples() * sample_len) return;
    u32 to = p.first_sample * sample_len + sample;
    u32 position = take(sample, p.positions()), row = take(sample, p.outputs);
    u32 group = take(sample, p.groups), output = group * p.outputs + row;
    u32 from = p.run_start(p.outputs, group, row, sample) + position;
    T bias = element_or(biases, output, T(0)), centre = __ldg(products + from) + bias;
    if (p.ends == 1) {
        y[to] = centre;
        return;
    }
    T radius = __ldg(products + p.matrices_len(p.outputs) + from);
    radius += rounding_error(fabs(bias), p.slack);
#pragma unroll 1
    for (u32 end = 0; end < 2; ++end) {
        T sign = end == 0 ? -1 : 1, bound = centre + sign * radius;
        if (!is_finite(bound)) {
            u32 first_plane = ((p.first_sample + sample) * p.groups + group) * p.inputs;
            const T* images = x + first_plane * p.pixels();
            bound = term_by_term(p, images, weight + output * p.terms(), bias, position, sign);
        }
        y[end * p.output_len() + to] = bound;
    }
}

// A thread for each element of the centres' matrices.
template <class T> INLINE void join_backward(const Convolution& p, const T* grad, T* products) {
    u32 index = thread_index(), group = index, radii = p.matrices_len(p.outputs);
    if (index >= radii) return;
    u32 position = take(group, p.positions()), sample = take(group, p.slab_samples);
    u32 row = take(group, p.outputs);
    sample += take(group, p.slabs) * p.slab_samples;
    u32 plane = ((p.first_sample + sample) * p.groups + group) * p.outputs + row;
    u32 from = plane * p.positions() + position, uppers = (p.ends - 1) * p.output_len();
    bool inside = sample < p.samples();
    T lower = inside ? __ldg(grad + from) : T(0);
    T upper = inside ? __ldg(grad + uppers + from) : T(0);
    products[index] = p.ends == 1 ? lower : upper + lower;
    if (p.ends == 2) products[radii + index] = upper - lower;
}

// A thread for each pixel of the chunk, which sums the taps that read it.
template <class T> INLINE void gather_backward(const Convolution& p, const T* patches, T* grad_x) {
    u32 sample = thread_index(), sample_len = p.groups * p.inputs * p.pixels();
    if (sample >= p.samples() * sample_len) return;
    u32 to = p.first_sample * sample_len + sample;
    u32 column = take(sample, p.columns.input), row = take(sample, p.rows.input);
    u32 channel = take(sample, p.inputs), group = take(sample, p.groups);
    const T* first_tap = patches + p.run_start(p.terms(), group, channel * p.taps(), sample);
    u32 radii = (p.ends - 1) * p.matrices_len(p.terms());
    T centre = 0, radius = 0;
    u32 left = first_window(p.columns, column), right = end_window(p.columns, column);
#pragma unroll 1
    for (u32 out_y = first_window(p.rows, row); out_y < end_window(p.rows, row); ++out_y) {
        u32 tap_y = tap_of(p.rows, out_y, row);
        if (tap_y == p.rows.kernel) continue;
#pragma unroll 2
        for (u32 out_x = left; out_x < right; ++out_x) {
            u32 tap_x = tap_of(p.columns, out_x, column);
            u32 at = (tap_y * p.columns.kernel + tap_x) * p.slab_columns();
            at += out_y * p.columns.output + out_x;
            centre += tap_x < p.columns.kernel ? __ldg(first_tap + at) : T(0);
            radius += tap_x < p.columns.kernel ? __ldg(first_tap + radii + at) : T(0);
        }
    }
    grad_x[to] = p.ends == 1 ? centre : T(0.5) * (centre - radius);
    if (p.ends == 2) grad_x[p.input_len() + to] = T(0.5) * (centre + radius);
}

// Sums [groups, slabs, len] over the slabs, and adds that to the earlier chunks' total. With
// `signs`, as many radii's parts follow.
template <class T>
INLINE void add_slabs(const Convolution& p, u32 len, const T* parts, const T* signs, T* total) {
    u32 index = thread_index(), groups = p.groups, slabs = p.slabs;
    if (index >= groups * len) return;
    const T* centres = parts + index / len * slabs * len + index % len;
    const T* radii = centres + groups * slabs * len;
    T centre = p.first_sample == 0 ? T(0) : total[index], radius = 0;
#pragma unroll 8
    for (u32 slab = 0; slab < slabs; ++slab) {
        centre += __ldg(centres + slab * len);
        radius += signs ? __ldg(radii + slab * len) : T(0);
    }
    total[index] = element_or(signs, index, T(0)) < 0 ? centre - radius : centre + radius;
}

} // namespace layers

LAYER_KERNEL(copy_weights, (Convolution p, const T* weight, T* matrices), (p, weight, matrices))
LAYER_KERNEL(gather, (Convolution p, const T* x, u32 finite_only, T* __restrict__ patches),
             (p, x, finite_only, patches))
LAYER_KERNEL(join,
             (Convolution p, const T* products, const T* x, const T* weight, const T* bias, T* y),
             (p, products, x, weight, bias, y))
LAYER_KERNEL(join_backward, (Convolution p, const T* grad, T* products), (p, grad, products))
LAYER_KERNEL(gather_backward, (Convolution p, const T* patches, T* grad_x), (p, patches, grad_x))
LAYER_KERNEL(add_slabs, (Convolution p, u32 len, const T* parts, const T* signs, T* total),
             (p, len, parts, signs, total))
