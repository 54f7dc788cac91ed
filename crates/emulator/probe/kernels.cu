// Kernels that differ in what limits their occupancy.

extern "C" __global__ void plain(unsigned* out) {
    if (out) out[threadIdx.x] = 1;
}

extern "C" __global__ void __launch_bounds__(128) bounded(unsigned* out) {
    if (out) out[threadIdx.x] = 1;
}

extern "C" __global__ void static_shared(unsigned* out) {
    __shared__ unsigned tile[5000];
    tile[threadIdx.x] = 1;
    __syncthreads();
    if (out) out[threadIdx.x] = tile[threadIdx.x ^ 1];
}

extern "C" __global__ void many_registers(float* out) {
    if (!out) return;
    float sums[80] = {};
    for (int step = 0; step < out[0]; ++step) {
#pragma unroll
        for (int k = 0; k < 80; ++k) sums[k] = sums[k] * out[step] + k;
    }
#pragma unroll
    for (int k = 0; k < 80; ++k) out[k * blockDim.x + threadIdx.x] = sums[k];
}
