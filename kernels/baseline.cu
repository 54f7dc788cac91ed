// The yardstick: the bounds and their gradients, written the obvious way. The op never runs it.
//
// Contiguous f32, one group, no positions, t = 1, finite values and no shift. `lower`, `upper` and
// their gradients are [batch, inputs]; `weight`, `bias` and theirs are [outputs, inputs]; `y` and
// `grad_y` are [2, batch, outputs], lower bounds first. Launch one-dimensional blocks of 256:
//
//   baseline_forward    a thread for each of batch × outputs
//   baseline_backward   a thread for each of batch × inputs; zero grad_weight and grad_bias first
#include "common/hint.cuh"

extern "C" __global__ void __launch_bounds__(256)
baseline_forward(const float* lower, const float* upper, const float* weight, const float* bias,
                 float* y, int batch, int inputs, int outputs) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= batch * outputs) return;
    int b = index / outputs, o = index % outputs;
    float low = 0, high = 0;
    for (int i = 0; i < inputs; ++i) {
        float w = weight[o * inputs + i];
        float from_lower = w * lower[b * inputs + i], from_upper = w * upper[b * inputs + i];
        low += exp2f(fminf(from_lower, from_upper) + bias[o * inputs + i]);
        high += exp2f(fmaxf(from_lower, from_upper) + bias[o * inputs + i]);
    }
    y[index] = log2f(low);
    y[batch * outputs + index] = log2f(high);
}

extern "C" __global__ void __launch_bounds__(256)
baseline_backward(const float* lower, const float* upper, const float* weight, const float* bias,
                  const float* y, const float* grad_y, float* grad_lower, float* grad_upper,
                  float* grad_weight, float* grad_bias, int batch, int inputs, int outputs) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= batch * inputs) return;
    int b = index / inputs, i = index % inputs;
    float l = lower[index], u = upper[index], to_lower = 0, to_upper = 0;
    for (int o = 0; o < outputs; ++o) {
        int at = o * inputs + i, low_at = b * outputs + o, high_at = (batch + b) * outputs + o;
        float w = weight[at];
        float x_low = w > 0 ? l : u, x_high = w > 0 ? u : l;
        float low = grad_y[low_at] * exp2f(w * x_low + bias[at] - y[low_at]);
        float high = grad_y[high_at] * exp2f(w * x_high + bias[at] - y[high_at]);
        to_lower += w * (w > 0 ? low : high);
        to_upper += w * (w > 0 ? high : low);
        atomicAdd(&grad_weight[at], low * x_low + high * x_high);
        atomicAdd(&grad_bias[at], low + high);
    }
    grad_lower[index] = to_lower;
    grad_upper[index] = to_upper;
}

OPCODES_PER_TERM(baseline_forward, "MUFU.EX2", 2, 0)
OPCODES_PER_TERM(baseline_backward, "MUFU.EX2", 2, 0)
