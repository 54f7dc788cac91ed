// Scalar arithmetic and the four storage types, with no CUDA headers.
#pragma once

#define INLINE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
using Source = const void*;
using Target = void*;

enum class DType : u32 { F32, F64, F16, BF16 };

template <class T> struct Limits;
template <> struct Limits<float> {
    static constexpr float MAX = 3.402823466e38f, MIN_NORMAL = 1.175494351e-38f;
    static constexpr float ROUNDOFF = 1.0f / (1 << 24);
};
template <> struct Limits<double> {
    static constexpr double MAX = 1.7976931348623157e308, MIN_NORMAL = 2.2250738585072014e-308;
    static constexpr double ROUNDOFF = 1.0 / (1ull << 53);
};

template <class T> INLINE T infinity() { return __uint_as_float(0x7f800000); }
template <class T> INLINE T not_a_number() { return __uint_as_float(0x7fc00000); }
template <class T> INLINE bool is_nan(T x) { return x != x; }
template <class T> INLINE bool is_finite(T x) { return fabs(x) <= Limits<T>::MAX; }
template <class T> INLINE bool is_infinite(T x) { return fabs(x) > Limits<T>::MAX; }
template <class T> INLINE T clamp_finite(T x) {
    return fmin(fmax(x, -Limits<T>::MAX), Limits<T>::MAX);
}
template <class T> INLINE T max_or_nan(T a, T b) { return a > b || is_nan(a) ? a : b; }
#if __CUDA_ARCH__ >= 800
template <> INLINE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// One special-function instruction. exp2f wraps it in a guard for denormal results, which we do
// not need, and which compilers since 11.6 schedule badly.
INLINE float power_of_two(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// 2^(k / 32). It stays in L1, where lanes may read different entries at once.
// clang-format off
__device__ const double FRACTIONAL_POWERS[32] = {
    1.0,                1.0218971486541166, 1.0442737824274138, 1.0671404006768237,
    1.0905077326652577, 1.1143867425958924, 1.1387886347566916, 1.1637248587775775,
    1.189207115002721,  1.215247359980469,  1.241857812073484,  1.2690509571917332,
    1.2968395546510096, 1.3252366431597413, 1.3542555469368927, 1.383909881963832,
    1.4142135623730951, 1.4451808069770467, 1.4768261459394993, 1.5091644275934228,
    1.5422108254079407, 1.5759808451078865, 1.6104903319492543, 1.645755478153965,
    1.681792830507429,  1.718619298122478,  1.7562521603732995, 1.7947090750031072,
    1.8340080864093424, 1.8741676341103,    1.9152065613971474, 1.9571441241754002,
};
// clang-format on

// Shorter than exp2, with no branch, and good to 1e-15 of a normal result. It is 0 from −1023 down,
// and does not keep NaN.
INLINE double power_of_number(double x) {
    // Clamping the upper word to [−1023, 1024] takes nothing from the double-precision pipe.
    int upper = min(int(min(u32(__double2hiint(x)), 0xc08ff800u)), 0x40900000);
    x = __hiloint2double(upper, __double2loint(x));
    constexpr double ROUND_TO_32NDS = 0x1.8p47;
    double rounded = x + ROUND_TO_32NDS, fraction = x - (rounded - ROUND_TO_32NDS);
    double power = 0.0013333604694153824;
    power = fma(power, fraction, 0.009618176115571158);
    power = fma(power, fraction, 0.05550410866453748);
    power = fma(power, fraction, 0.24022650695623157);
    power = fma(power, fraction, 0.6931471805599453);
    power = fma(power, fraction, 1.0);
    u32 steps = __double2loint(rounded);
    double step = __ldg(FRACTIONAL_POWERS + steps % 32);
    return power *
           __hiloint2double(__double2hiint(step) + (steps / 32 << 20), __double2loint(step));
}
INLINE float power_of_number(float x) { return power_of_two(x); }
INLINE double power_of_two(double x) {
    // An upper word of all ones is NaN. Selecting only that leaves the compiler nothing to branch
    // on.
    double power = power_of_number(x);
    return __hiloint2double(is_nan(x) ? -1 : __double2hiint(power), __double2loint(power));
}

INLINE float logarithm(float x) { return log2f(x); }
INLINE double logarithm(double x) { return log2(x); }

// One special-function instruction each, good to 2 ulp. The operand must not be denormal.
INLINE float quick_logarithm(float x) {
    float y;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
INLINE float reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
INLINE double quick_logarithm(double x) { return log2(x); }
INLINE double reciprocal(double x) { return 1 / x; }

// N values that move to and from memory in as few instructions as possible.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T of[N];

    static INLINE Vector& at(T* first) { return *reinterpret_cast<Vector*>(first); }
};

// Kahan's sum, whose error does not grow with the number of addends.
template <class T> struct Sum {
    T value = 0, excess = 0;

    INLINE void add(T x) {
        T addend = x - excess, next = value + addend;
        excess = is_finite(next) ? (next - value) - addend : T(0);
        value = next;
    }
};

INLINE float widen(u16 bits, DType dtype) {
    if (dtype == DType::BF16) return __uint_as_float(u32(bits) << 16);
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

enum class Round { Nearest, Down, Up };

INLINE u16 narrow(float x, DType dtype, Round round) {
    u16 bits;
    if (dtype == DType::BF16) {
        u32 wide = __float_as_uint(x);
        bits = is_nan(x) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    } else {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    }
    float nearest = widen(bits, dtype);
    if (round == Round::Down && nearest > x) bits += x < 0 ? 1 : -1;
    if (round == Round::Up && nearest < x) bits += x < 0 ? -1 : 1;
    return bits;
}

// Tensor elements as T: double for f64, float for the other three.
template <class T> INLINE T load(const void* data, u64 index, DType dtype) {
    if (sizeof(T) == 8 || dtype == DType::F32) return __ldg(static_cast<const T*>(data) + index);
    return widen(__ldg(static_cast<const u16*>(data) + index), dtype);
}

template <class T>
INLINE void store(void* data, u64 index, DType dtype, T x, Round round = Round::Nearest) {
    if (sizeof(T) == 8 || dtype == DType::F32) static_cast<T*>(data)[index] = x;
    else static_cast<u16*>(data)[index] = narrow(x, dtype, round);
}

// Calls `body` with the dtype as a constant, so that one branch serves all of its loads.
template <class T, class Body> INLINE void with_dtype(DType dtype, Body body) {
    if (sizeof(T) == 8) body(DType::F64);
    else if (dtype == DType::F32) body(DType::F32);
    else if (dtype == DType::F16) body(DType::F16);
    else body(DType::BF16);
}

INLINE u64 thread_in_grid(u32 block = blockIdx.x) { return u64(block) * blockDim.x + threadIdx.x; }
