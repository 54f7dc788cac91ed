// Measures the rates and latencies that `src/model/machine.rs` uses, by the SM's own clock.
//
//     nvcc -arch=native -std=c++17 microbenchmarks.cu -o microbenchmarks && ./microbenchmarks
//
// A rate is one scheduler's cycles for one warp's step, with 8 warps on each scheduler. A latency
// is the cycles of one step when a lone warp waits for each result. Read the SASS before trusting a
// new line: the compiler may choose other instructions than the PTX suggests.

#include <algorithm>
#include <cstdio>
#include <cstdlib>

constexpr int PASSES = 512, STEPS = 128, CHAINS = 8, THREADS = 1024, WARPS_PER_SCHEDULER = 8;

// Lane i touches element (i >> shift & mask) * stride.
struct Pattern {
    int shift, mask, stride;
};

// Every step's registers. Loading and storing whole vectors fixes each one's register bank.
struct State {
    float4 a[CHAINS], b[2], c[2];
    unsigned shared;
    const char *global;
};

__device__ unsigned &bits(float &value) { return reinterpret_cast<unsigned &>(value); }
__device__ double &wide(float4 &value) { return reinterpret_cast<double &>(value); }

template <class Step, int Chains>
__global__ void __launch_bounds__(THREADS) measure(float4 *data, long long *clocks, Pattern lanes) {
    __shared__ float4 tile[2048];
    for (int i = threadIdx.x; i < 2048; i += blockDim.x) tile[i] = data[i];
    State s;
    float4 *own = data + 16 * threadIdx.x;
    for (int i = 0; i < CHAINS; i++) s.a[i] = own[i];
    for (int i = 0; i < 2; i++) s.b[i] = own[8 + i], s.c[i] = own[10 + i];
    int offset = (threadIdx.x % 32 >> lanes.shift & lanes.mask) * lanes.stride;
    s.shared = __cvta_generic_to_shared(tile) + offset;
    s.global = reinterpret_cast<const char *>(data + 16 * THREADS) + offset;
    __syncthreads();
    long long start = clock64();
#pragma unroll 1
    for (int pass = 0; pass < PASSES; pass++) {
#pragma unroll
        for (int i = 0; i < STEPS; i++) Step::run(s, s.a[i % Chains], s.b[i % 2], s.c[i % 2], i);
    }
    for (int i = 0; i < CHAINS; i++) own[i] = s.a[i];
    for (int i = 0; i < 2; i++) own[10 + i] = s.c[i];
    clocks[threadIdx.x] = start, clocks[THREADS + threadIdx.x] = clock64();
}

#define STEP(name, ...)                                                                            \
    struct name {                                                                                  \
        static __device__ void run(State &s, float4 &a, float4 &b, float4 &c, int i) {             \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    };
#define FLOAT(ptx, x, y, z) asm volatile(ptx ";" : "+f"(x) : "f"(y), "f"(z))
#define INT(ptx, x, y, z) asm volatile(ptx ";" : "+r"(bits(x)) : "r"(bits(y)), "r"(bits(z)))
#define FFMA(x, y, z) FLOAT("fma.rn.f32 %0, %1, %2, %0", x, y, z)
#define SCALE(v) FLOAT("fma.rn.f32 %0, %0, 0f3f7fff00, %1", v, b.x, b.x)
#define EX2(x) FLOAT("ex2.approx.ftz.f32 %0, %0", x, x, x)
#define LOAD32(from, x, at) asm volatile(from ".f32 %0, [%1];" : "=f"(x) : at : "memory")
#define LOAD64(from, v, at)                                                                        \
    asm volatile(from ".v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : at : "memory")
#define LOAD128(from, v, at)                                                                       \
    asm volatile(from ".v4.f32 {%0, %1, %2, %3}, [%4];"                                            \
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)                                      \
                 : at                                                                              \
                 : "memory")
#define SHARED "r"(s.shared + i % 16 * 512)
#define GLOBAL "l"(s.global + i * 512)

namespace steps {

// Arithmetic, with at most one operand from each register bank.
STEP(fadd, FLOAT("add.f32 %0, %0, %1", a.x, b.y, b.y))
STEP(ffma, SCALE(a.y))
STEP(fmnmx, FLOAT("max.f32 %0, %0, %1", a.x, s.a[(i + 3) % CHAINS].x, b.y))
STEP(imad, INT("mad.lo.u32 %0, %0, %1, 7", a.x, b.y, b.y))
STEP(imad_hi, INT("mul.hi.u32 %0, %0, %1", a.x, b.y, b.y))
STEP(imad_wide, asm volatile("mul.wide.u32 %0, %1, %2;" : "=l"((long long &)a) : "r"(bits(a.x)),
                             "r"(bits(a.y))))
STEP(shf, INT("shf.l.wrap.b32 %0, %0, %1, 7", a.x, b.y, b.y))
STEP(prmt, INT("prmt.b32 %0, %0, %1, 0x5172", a.x, b.y, b.y))
STEP(vimnmx, INT("max.s32 %0, %0, %1", a.x, s.a[(i + 3) % CHAINS].x, b.y))
STEP(hfma2, INT("fma.rn.f16x2 %0, %0, %1, %1", a.x, b.y, b.y))
STEP(f2fp, asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits(a.x)) : "f"(a.x), "f"(b.y)))
STEP(i2fp, asm volatile("cvt.rn.f32.s32 %0, %1;" : "=f"(a.x) : "r"(bits(a.x))))
STEP(f2i, asm volatile("cvt.rzi.ftz.s32.f32 %0, %1;" : "=r"(bits(a.x)) : "f"(a.x)))
STEP(f2f_64, asm volatile("cvt.f64.f32 %0, %1;" : "=d"(wide(a)) : "f"(a.y)))
STEP(popc, INT("popc.b32 %0, %0", a.x, b.y, b.y))
STEP(mufu, EX2(a.x))
STEP(dadd, asm volatile("add.f64 %0, %0, %1;" : "+d"(wide(a)) : "d"(wide(b))))
STEP(dfma, asm volatile("fma.rn.f64 %0, %1, %2, %0;" : "+d"(wide(a)) : "d"(wide(b)), "d"(wide(c))))
STEP(hmma_16816, asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, "
                              "{%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(a.x),
                              "+f"(a.y), "+f"(a.z), "+f"(a.w) : "r"(bits(b.x)), "r"(bits(b.y)),
                              "r"(bits(b.z)), "r"(bits(b.w)), "r"(bits(c.x)), "r"(bits(c.y))))

// Register banks: how many of the operands are in the even bank, and how many in the odd.
STEP(ffma_2_1, FFMA(a.x, (i & 2 ? b.y : b.w), (i & 2 ? c.x : c.z)))
STEP(ffma_2_1_then_1_2, FFMA(a.x, b.y, c.x); FFMA(a.y, b.z, c.w))
STEP(ffma_outer_product, FFMA(a.x, b.x, c.x); FFMA(a.y, b.x, c.y); FFMA(a.z, b.x, c.z);
     FFMA(a.w, b.x, c.w))

// Which instructions share a pipe.
STEP(ffma_fmnmx, SCALE(a.y); fmnmx::run(s, a, b, c, i))
STEP(ffma_imad, SCALE(a.w); imad::run(s, a, b, c, i))
STEP(ffma_hfma2, SCALE(a.w); hfma2::run(s, a, b, c, i))
STEP(ffma_dadd, SCALE(a.w); dadd::run(s, a, b, c, i))
STEP(ffma_x3_fmnmx, SCALE(a.y); SCALE(a.z); SCALE(a.w); fmnmx::run(s, a, b, c, i))
STEP(ffma_x3_imad, SCALE(a.y); SCALE(a.z); SCALE(a.w); imad::run(s, a, b, c, i))

// Sixteen multiply-adds that use both register banks alike.
#define SIXTEEN                                                                                    \
    for (int k = 0; k < 4; k++) {                                                                  \
        FLOAT("fma.rn.f32 %0, %0, %0, 0f3c000000", s.c[k % 2].x, 0.f, 0.f);                        \
        FLOAT("fma.rn.f32 %0, %0, %0, 0f3c000000", s.c[k % 2].y, 0.f, 0.f);                        \
        FLOAT("fma.rn.f32 %0, %0, %0, 0f3c000000", s.c[k % 2].z, 0.f, 0.f);                        \
        FLOAT("fma.rn.f32 %0, %0, %0, 0f3c000000", s.c[k % 2].w, 0.f, 0.f);                        \
    }

// The load/store unit.
STEP(lds_32, LOAD32("ld.volatile.shared", a.x, SHARED))
STEP(lds_64, LOAD64("ld.volatile.shared", a, SHARED))
STEP(lds_128, LOAD128("ld.volatile.shared", a, SHARED))
STEP(ldg_32, float v; LOAD32("ld.relaxed.cta.global", v, GLOBAL); a.x += v)
STEP(ldg_128, float4 v; LOAD128("ld.relaxed.cta.global", v, GLOBAL);
     a.x += v.x * v.y, a.y += v.z * v.w)
STEP(sts_32, asm volatile("st.volatile.shared.f32 [%0], %1;" ::SHARED, "f"(a.x)))
STEP(sts_64, asm volatile("st.volatile.shared.v2.f32 [%0], {%1, %2};" ::SHARED, "f"(a.x), "f"(a.y)))
STEP(sts_128, asm volatile("st.volatile.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::SHARED, "f"(a.x),
                           "f"(a.y), "f"(a.z), "f"(a.w)))
STEP(shfl, INT("shfl.sync.bfly.b32 %0, %0, 1, 31, -1", a.x, b.y, b.y))
STEP(barrier, __syncthreads())
STEP(mufu_lds_32, EX2(a.y); lds_32::run(s, a, b, c, i))
STEP(mufu_x2_lds_128, EX2(c.x); EX2(c.y); lds_128::run(s, a, b, c, i))
STEP(lds_32_ffma_x4, lds_32::run(s, a, b, c, i); SCALE(c.y); SCALE(c.w); SCALE(a.y); SCALE(a.w))

// Loops of 32, 64 and 256 KB, for the instruction cache.
STEP(ffma_x16, SIXTEEN)
STEP(ffma_x32, SIXTEEN SIXTEEN)
STEP(ffma_x128, for (int j = 0; j < 8; j++) SIXTEEN)

// Memory is all zeros, so each of these loads gives the offset of the next.
STEP(chase_lds_32, LOAD32("ld.volatile.shared", a.x, "r"(bits(a.x) + 1024)))
STEP(chase_lds_128, LOAD128("ld.volatile.shared", a, "r"(bits(a.x) + 1024)))
STEP(chase_l1, asm volatile("ld.relaxed.cta.global.u64 %0, [%0];" : "+l"(s.global));
     bits(a.x) = (size_t)s.global)
STEP(chase_l2, asm volatile("ld.relaxed.gpu.global.u64 %0, [%0];" : "+l"(s.global));
     bits(a.x) = (size_t)s.global)

} // namespace steps

// A loop with one instruction of work, for the cost of a taken branch.
__global__ void branches(float4 *data, long long *clocks, Pattern) {
    float value = data[threadIdx.x].x;
    long long start = clock64();
#pragma unroll 1
    for (int i = 0; i < PASSES * STEPS; i++) FLOAT("add.f32 %0, %0, %1", value, 1.f, 1.f);
    data[threadIdx.x].x = value;
    clocks[threadIdx.x] = start, clocks[THREADS + threadIdx.x] = clock64();
}

using Kernel = void (*)(float4 *, long long *, Pattern);

void check(cudaError_t status) {
    if (status != cudaSuccess)
        std::fprintf(stderr, "%s\n", cudaGetErrorString(status)), std::exit(1);
}

// The cycles for one step by all the warps.
double cycles(Kernel kernel, int threads, Pattern lanes) {
    constexpr size_t BYTES = 32 * THREADS * sizeof(float4);
    static float4 *data;
    static long long *device_clocks, clocks[2 * THREADS];
    if (!data) check(cudaMalloc(&data, BYTES)), check(cudaMalloc(&device_clocks, sizeof clocks));
    // The first run warms the instruction cache.
    for (int run = 0; run < 2; run++) {
        check(cudaMemset(data, 0, BYTES));
        float4 *self = data + 16 * THREADS;
        check(cudaMemcpy(self, &self, sizeof self, cudaMemcpyHostToDevice));
        kernel<<<1, threads>>>(data, device_clocks, lanes);
        check(cudaMemcpy(clocks, device_clocks, sizeof clocks, cudaMemcpyDeviceToHost));
    }
    long long end = *std::max_element(clocks + THREADS, clocks + THREADS + threads);
    return double(end - *std::min_element(clocks, clocks + threads)) / (PASSES * STEPS);
}

void rate(const char *name, Kernel kernel, Pattern lanes = {0, 31, 4}) {
    std::printf("rate    %-20s lanes >> %d & %2d * %3d  %8.3f\n", name, lanes.shift, lanes.mask,
                lanes.stride, cycles(kernel, THREADS, lanes) / WARPS_PER_SCHEDULER);
}

void latency(const char *name, Kernel kernel) {
    std::printf("latency %-44s  %7.2f\n", name, cycles(kernel, 32, {0, 0, 0}));
}

void patterns(const char *name, Kernel kernel, int bytes) {
    for (int shift = 0; shift <= 5; shift++) rate(name, kernel, {shift, 31, bytes});
    for (int mask : {1, 3, 7, 15}) rate(name, kernel, {0, mask, bytes});
    for (int shift : {1, 2}) rate(name, kernel, {shift, 3, bytes});
    for (int stride : {2, 4}) rate(name, kernel, {0, 31, stride * bytes});
    for (int shift : {1, 3, 4}) rate(name, kernel, {shift, 31, 128});
}

#define RATE(step, ...) rate(#step, measure<steps::step, CHAINS>, ##__VA_ARGS__)
#define PATTERNS(step, bytes) patterns(#step, measure<steps::step, CHAINS>, bytes)
#define LATENCY(step) latency(#step, measure<steps::step, 1>)

int main() {
    RATE(fadd), RATE(ffma), RATE(fmnmx), RATE(imad), RATE(imad_hi), RATE(imad_wide), RATE(shf);
    RATE(prmt), RATE(vimnmx), RATE(hfma2), RATE(f2fp), RATE(i2fp), RATE(f2i), RATE(f2f_64);
    RATE(popc), RATE(mufu), RATE(dadd), RATE(dfma), RATE(hmma_16816), RATE(shfl), RATE(barrier);
    RATE(ffma_2_1), RATE(ffma_2_1_then_1_2), RATE(ffma_outer_product);
    RATE(ffma_fmnmx), RATE(ffma_imad), RATE(ffma_hfma2), RATE(ffma_dadd), RATE(ffma_x3_fmnmx);
    RATE(ffma_x3_imad), RATE(mufu_lds_32), RATE(lds_32_ffma_x4);
    for (Pattern lanes : {Pattern{0, 0, 16}, Pattern{0, 31, 16}}) {
        RATE(mufu_x2_lds_128, lanes);
    }
    RATE(ffma_x16), RATE(ffma_x32), RATE(ffma_x128);
    PATTERNS(lds_32, 4), PATTERNS(lds_64, 8), PATTERNS(lds_128, 16);
    PATTERNS(sts_32, 4), PATTERNS(sts_64, 8), PATTERNS(sts_128, 16);
    PATTERNS(ldg_32, 4), PATTERNS(ldg_128, 16);
    rate("branch", branches), latency("branch", branches);
    LATENCY(ffma), LATENCY(mufu), LATENCY(f2i), LATENCY(f2f_64), LATENCY(dfma), LATENCY(hmma_16816);
    LATENCY(shfl), LATENCY(barrier), LATENCY(chase_lds_32), LATENCY(chase_lds_128);
    LATENCY(chase_l1), LATENCY(chase_l2);
}
