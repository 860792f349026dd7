// CUDA's built-ins for a host compiler. No standard header is included: they would triple compile time.
#pragma once
#include "../scheduler.h"

#define __global__ __attribute__((used))
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run in turn, so one copy serves. It lands in .bss, which is poisoned before each block.
#define __shared__ static
#define __builtin_assume(condition)
#define memcpy __builtin_memcpy
#define __syncthreads() ((void)emulator::barrier(__FILE__, __LINE__, false))
#define __syncthreads_count(vote) emulator::barrier(__FILE__, __LINE__, vote)
#define __syncthreads_or(vote) (emulator::barrier(__FILE__, __LINE__, vote) != 0)

#define UNWATCHED __attribute__((no_sanitize("thread")))

using size_t = decltype(sizeof 0);
constexpr int warpSize = 32;

#define VECTORS(name, T) \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct alignas(16) name##4 { T x, y, z, w; };
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(uint, unsigned)

namespace emulator {
template <class To, class From> To bits(From from) {
    To to{};
    memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
    return to;
}
inline int lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }
template <class T> T shuffle(unsigned mask, T value, int source, int width) {
    bool inside = source >= 0 && source / width == lane() / width;
    return bits<T>(exchange(mask, bits<unsigned long long>(value))[inside ? source : lane()]);
}
}  // namespace emulator

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emulator::shuffle(mask, value, emulator::lane() / width * width + (source & (width - 1)), width);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    return emulator::shuffle(mask, value, emulator::lane() ^ flip, width);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, int step, int width = 32) {
    return emulator::shuffle(mask, value, emulator::lane() + step, width);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int step, int width = 32) {
    return emulator::shuffle(mask, value, emulator::lane() - step, width);
}
inline unsigned __ballot_sync(unsigned mask, bool vote) {
    const unsigned long long* votes = emulator::exchange(mask, vote);
    unsigned result = 0;
    for (int lane = 0; lane < 32; ++lane) result |= unsigned(votes[lane] == 1) << lane;
    return result;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, 0); }
inline void __threadfence() { emulator::fence(); }
inline void __threadfence_block() {}
inline void __threadfence_system() { emulator::fence(); }

template <class T> T __ldg(const T* from) { return *from; }
template <class T> void __stwb(T* to, T value) { *to = value; }
template <class T> UNWATCHED T __ldcg(const T* from) {
    emulator::note_uncached_read(from, sizeof(T));
    return *from;
}

#define MIN_MAX(T) \
    inline T min(T a, T b) { return a < b ? a : b; } \
    inline T max(T a, T b) { return a > b ? a : b; }
MIN_MAX(int) MIN_MAX(unsigned) MIN_MAX(long long) MIN_MAX(unsigned long long)

#define ATOMIC(name, updated) \
    template <class T, class U> UNWATCHED T atomic##name(T* at, U given) { \
        emulator::note_atomic(at, sizeof(T)); \
        T old = *at, value = given; \
        *at = updated; \
        return old; \
    }
ATOMIC(Add, old + value) ATOMIC(And, old & value) ATOMIC(Or, old | value) ATOMIC(Exch, value)
ATOMIC(Min, min(old, value)) ATOMIC(Max, max(old, value)) ATOMIC(Inc, old >= value ? 0 : old + 1)

#define UNARY(name) \
    inline float name##f(float a) { return __builtin_##name##f(a); } \
    inline float name(float a) { return name##f(a); } \
    inline double name(double a) { return __builtin_##name(a); }
#define BINARY(name) \
    inline float name##f(float a, float b) { return __builtin_##name##f(a, b); } \
    inline float name(float a, float b) { return name##f(a, b); } \
    inline double name(double a, double b) { return __builtin_##name(a, b); }
UNARY(sqrt) UNARY(fabs) UNARY(exp) UNARY(exp2) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(rint) UNARY(floor)
UNARY(erf) BINARY(pow) BINARY(fmin) BINARY(fmax) BINARY(copysign)
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

inline float rsqrtf(float a) { return 1 / sqrt(a); }
inline float rsqrt(float a) { return 1 / sqrt(a); }
inline double rsqrt(double a) { return 1 / sqrt(a); }
inline float __powf(float a, float b) { return exp2(b * log2(a)); }
inline float __log2f(float a) { return log2(a); }
inline float __logf(float a) { return log(a); }
inline float __expf(float a) { return exp(a); }
inline float __fdividef(float a, float b) { return a / b; }
// These round on their own, where a plain product may be fused into the sum that follows.
inline float __fmul_rn(float a, float b) { volatile float product = a * b; return product; }
inline double __dmul_rn(double a, double b) { volatile double product = a * b; return product; }
template <class T> bool isfinite(T a) { return __builtin_isfinite(a); }
template <class T> bool isnan(T a) { return __builtin_isnan(a); }
template <class T> bool isinf(T a) { return __builtin_isinf(a); }
template <class T> bool signbit(T a) { return __builtin_signbit(a); }

inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __ffs(int a) { return __builtin_ffs(a); }
inline int __clz(int a) { return a ? __builtin_clz(a) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}
inline int __float2int_rn(float a) { return a != a ? 0 : fmin(fmax(rint(double(a)), -0x1p31), 0x1p31 - 1); }
inline int __float_as_int(float a) { return emulator::bits<int>(a); }
inline unsigned __float_as_uint(float a) { return emulator::bits<unsigned>(a); }
inline float __int_as_float(int a) { return emulator::bits<float>(a); }
inline float __uint_as_float(unsigned a) { return emulator::bits<float>(a); }
inline long long __double_as_longlong(double a) { return emulator::bits<long long>(a); }
inline double __longlong_as_double(long long a) { return emulator::bits<double>(a); }

// How Python calls a kernel: with a pointer to its one argument, as in cuLaunchKernel.
namespace emulator {
template <class Argument> void call(void (*kernel)(Argument), void** arguments) {
    kernel(*static_cast<Argument*>(arguments[0]));
}
template <class Argument> int measure(void (*)(Argument)) { return sizeof(Argument); }
}  // namespace emulator

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define EXPORT_KERNEL(name) \
    EXPORTED void call_##name(void** arguments) { emulator::call(name, arguments); } \
    EXPORTED int measure_##name() { return emulator::measure(name); }

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];
EXPORTED void find_shared(char** bounds) { bounds[0] = __bss_start, bounds[1] = _end, bounds[2] = __ehdr_start; }
