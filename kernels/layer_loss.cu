// The mean generalised cross-entropy of [batch, classes] margins. Its exponent q is on the device.
#include "common/layers.cuh"

namespace layers {

// A warp for each sample, which writes its largest margin and the log of its sum relative to that.
template <class T> INLINE void loss_rows(u32 batch, u32 classes, const T* margins, T* rows) {
    u32 sample = blockIdx.x * (BLOCK / WARP_LANES) + threadIdx.x / WARP_LANES;
    u32 lane = threadIdx.x % WARP_LANES;
    if (sample >= batch) return;
    margins += sample * classes;
    T peak = -infinity<T>(), sum = 0;
    for (u32 k = lane; k < classes; k += WARP_LANES) peak = max_or_nan(peak, margins[k]);
    for (u32 distance = WARP_LANES / 2; distance > 0; distance /= 2) {
        peak = max_or_nan(peak, __shfl_xor_sync(0xffffffff, peak, distance));
    }
#pragma unroll 1
    for (u32 k = lane; k < classes; k += WARP_LANES) sum += exp(margins[k] - peak);
    sum = warp_sum(sum, 1);
    if (lane != 0) return;
    rows[2 * sample] = peak;
    rows[2 * sample + 1] = is_finite(peak) ? log(sum) : T(0);
}

// One block.
template <class T> INLINE void loss_mean(u32 batch, const T* rows, const T* exponent, T* loss) {
    T q = *exponent;
    double sum = 0;
#pragma unroll 1
    for (u32 sample = threadIdx.x; sample < batch; sample += BLOCK) {
        T entropy = rows[2 * sample] + rows[2 * sample + 1];
        sum += q == 0 ? entropy : -expm1(-q * entropy) / q;
    }
    sum = block_sum(sum, 1);
    if (threadIdx.x == 0) *loss = sum / batch;
}

// A thread for each margin.
template <class T>
INLINE void loss_backward(u32 batch, u32 classes, const T* margins, const T* exponent,
                          const T* rows, const T* grad, T* result) {
    u32 index = thread_index(), sample = index / classes;
    if (sample >= batch) return;
    T peak = rows[2 * sample], log_sum = rows[2 * sample + 1];
    T share = exp(margins[index] - peak - (log_sum + *exponent * (peak + log_sum)));
    result[index] = is_infinite(peak) ? T(0) : *grad / T(batch) * share;
}

} // namespace layers

LAYER_KERNEL(loss_rows, (u32 batch, u32 classes, const T* margins, T* rows),
             (batch, classes, margins, rows))
LAYER_KERNEL(loss_mean, (u32 batch, const T* rows, const T* q, T* loss), (batch, rows, q, loss))
LAYER_KERNEL(loss_backward,
             (u32 batch, u32 classes, const T* margins, const T* q, const T* rows, const T* grad,
              T* result),
             (batch, classes, margins, q, rows, grad, result))
