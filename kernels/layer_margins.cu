// A classifier's worst-case logits. The weights' differences are never stored.
#include "common/layers.cuh"

struct Margins : MarginsArguments {
    // `classes` for a label that is out of range.
    INLINE u32 label(u32 sample) const {
        u64 at = u64(sample) * label_stride, bits;
        if (label_bytes == 1) bits = __ldg(static_cast<const unsigned char*>(labels) + at);
        else if (label_bytes == 2) bits = __ldg(static_cast<const u16*>(labels) + at);
        else if (label_bytes == 4) bits = __ldg(static_cast<const u32*>(labels) + at);
        else bits = __ldg(static_cast<const u64*>(labels) + at);
        return bits <= largest_label ? u32(bits) : classes;
    }

    template <class T> INLINE T weight_at(u32 row, u32 feature) const {
        return __ldg(static_cast<const T*>(weight) + row * features + feature);
    }

    template <class T> INLINE T end_at(bool upper, u32 sample, u32 feature) const {
        u32 row = upper ? (ends - 1) * batch + sample : sample;
        return __ldg(static_cast<const T*>(x) + row * features + feature);
    }
};

namespace layers {

// The features that a block of `margin_parameters` takes: one 32-byte sector of f32.
constexpr u32 FEATURE_LANES = 8;

// A warp for each margin.
template <class T> INLINE void margins(const Margins& p, T* result) {
    u32 index = blockIdx.x * (BLOCK / WARP_LANES) + threadIdx.x / WARP_LANES;
    if (index >= p.batch * p.classes) return;
    u32 sample = index / p.classes, rival = index % p.classes, label = p.label(sample);
    bool leads = threadIdx.x % WARP_LANES == 0;
    if (label == p.classes || label == rival) {
        if (leads) result[index] = label == rival ? T(0) : not_a_number<T>();
        return;
    }
    T sum = 0, size = 0;
#pragma unroll 4
    for (u32 f = threadIdx.x % WARP_LANES; f < p.features; f += WARP_LANES) {
        T slope = p.weight_at<T>(rival, f) - p.weight_at<T>(label, f);
        T lower = p.end_at<T>(false, sample, f), upper = p.end_at<T>(true, sample, f);
        T term = largest_product(slope, lower, upper);
        sum += term, size += fabs(term);
    }
    sum = warp_sum(sum, 1), size = warp_sum(size, 1);
    const T* biases = static_cast<const T*>(p.bias);
    T theirs = element_or(biases, rival, T(0)), own = element_or(biases, label, T(0));
    T margin = sum + (theirs - own) + rounding_error(size + fabs(theirs) + fabs(own), p.slack);
    // A bias of −∞ masks its class.
    if (theirs == -infinity<T>()) margin = theirs;
    if (own == -infinity<T>()) margin = infinity<T>();
    if (is_nan(sum) || is_nan(theirs) || is_nan(own)) margin = not_a_number<T>();
    if (leads) result[index] = margin;
}

// A thread for each feature of each sample, which writes both its ends.
template <class T> INLINE void margin_inputs(const Margins& p, const T* grad, T* grad_x) {
    u32 index = thread_index(), count = p.batch * p.features;
    if (index >= count) return;
    u32 sample = index / p.features, f = index % p.features, label = p.label(sample);
    T lower = 0, upper = 0;
    if (label < p.classes) {
        T own = p.weight_at<T>(label, f);
#pragma unroll 4
        for (u32 rival = 0; rival < p.classes; ++rival) {
            T slope = p.weight_at<T>(rival, f) - own;
            T incoming = __ldg(grad + sample * p.classes + rival);
            T part = rival == label ? T(0) : incoming * slope;
            lower += slope < 0 ? part : T(0);
            upper += slope < 0 ? T(0) : part;
        }
    }
    grad_x[index] = p.ends == 1 ? lower + upper : lower;
    if (p.ends == 2) grad_x[count + index] = upper;
}

// A block for a few features of one class, with its threads sharing the batch. The bias is one more
// feature, whose input is 1.
template <class T>
INLINE void margin_parameters(const Margins& p, const T* grad, T* grad_weight, T* grad_bias) {
    u32 row = blockIdx.x % p.classes;
    u32 f = blockIdx.x / p.classes * FEATURE_LANES + threadIdx.x % FEATURE_LANES;
    bool is_weight = f < p.features;
    auto weight = [&](u32 of) { return is_weight ? p.weight_at<T>(of, f) : T(0); };
    T sum = 0, mine = weight(row);
    constexpr u32 WORKERS = BLOCK / FEATURE_LANES;
    for (u32 sample = threadIdx.x / FEATURE_LANES; sample < p.batch; sample += WORKERS) {
        u32 label = p.label(sample);
        const T* incoming = grad + sample * p.classes;
        T lower = is_weight ? unless_infinite(p.end_at<T>(false, sample, f)) : T(1);
        T upper = is_weight ? unless_infinite(p.end_at<T>(true, sample, f)) : T(1);
        if (label == row) {
#pragma unroll 4
            for (u32 rival = 0; rival < p.classes; ++rival) {
                T part = __ldg(incoming + rival) * (weight(rival) < mine ? lower : upper);
                sum -= rival == row ? T(0) : part;
            }
        } else if (label < p.classes) {
            sum += __ldg(incoming + row) * (mine < weight(label) ? lower : upper);
        }
    }
    sum = block_sum(sum, FEATURE_LANES);
    if (threadIdx.x >= FEATURE_LANES) return;
    if (is_weight) grad_weight[row * p.features + f] = sum;
    if (f == p.features) grad_bias[row] = sum;
}

} // namespace layers

LAYER_KERNEL(margins, (Margins p, T* result), (p, result))
LAYER_KERNEL(margin_inputs, (Margins p, const T* grad, T* grad_x), (p, grad, grad_x))
LAYER_KERNEL(margin_parameters, (Margins p, const T* grad, T* grad_weight, T* grad_bias),
             (p, grad, grad_weight, grad_bias))
