// What every kernel shares. runtime.source() puts this before each file.
// CuPy compiles with -ftz=true: float32 arithmetic and comparisons take subnormals for zero.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using i64 = long long;

constexpr unsigned WHOLE_WARP = 0xffffffffu;

// Records carry addresses as integers. Saying which memory they are in spares each access a lookup.
template <class T> __device__ __forceinline__ T* pointer(i64 address) {
    T* result = reinterpret_cast<T*>(address);
    __builtin_assume(__isGlobal(result));
    return result;
}

// From a stored type to the one that arithmetic is done in, and back.
__device__ __forceinline__ double widen(double value) { return value; }
__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(__half value) { return __half2float(value); }
__device__ __forceinline__ float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ __forceinline__ float widen(signed char value) { return value; }

template <class T> using Real = decltype(widen(T()));

template <class T> __device__ __forceinline__ T narrow(Real<T> value) { return value; }
template <> __device__ __forceinline__ __half narrow<__half>(float value) { return __float2half_rn(value); }
template <> __device__ __forceinline__ __nv_bfloat16 narrow<__nv_bfloat16>(float value) {
    return __float2bfloat16_rn(value);
}
template <> __device__ __forceinline__ signed char narrow<signed char>(float value) {
    return min(max(__float2int_rn(value), -128), 127);  // halves go to even, NaN to 0
}

// N neighbouring elements, 4 to 16 bytes in all, moved by one instruction. They are held as whole
// words so that nothing touches a load's registers, and so waits for it, before the first use.
template <class T, int N = 16 / sizeof(T)> struct alignas(N * sizeof(T)) Packet {
    unsigned words[N * sizeof(T) / 4];

    __device__ __forceinline__ void unpack(Real<T> (&values)[N]) const {
        T stored[N];
        memcpy(stored, words, sizeof words);
#pragma unroll
        for (int lane = 0; lane < N; ++lane) values[lane] = widen(stored[lane]);
    }

    __device__ __forceinline__ static Packet of(const Real<T> (&values)[N]) {
        T stored[N];
#pragma unroll
        for (int lane = 0; lane < N; ++lane) stored[lane] = narrow<T>(values[lane]);
        Packet packet;
        memcpy(packet.words, stored, sizeof stored);
        return packet;
    }

    __device__ __forceinline__ static Packet load(const T* from) {
        return *reinterpret_cast<const Packet*>(from);
    }

    __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Packet*>(to) = *this; }
};

// Small arrays whose dtype is told at run time. The codes are runtime.DTYPE_CODES.
enum Dtype { FLOAT32, FLOAT64, FLOAT16, BFLOAT16 };

__device__ inline double load_as(i64 dtype, i64 address, i64 index) {
    if (dtype == FLOAT32) return pointer<float>(address)[index];
    if (dtype == FLOAT64) return pointer<double>(address)[index];
    if (dtype == FLOAT16) return widen(pointer<__half>(address)[index]);
    return widen(pointer<__nv_bfloat16>(address)[index]);
}

__device__ inline void store_as(i64 dtype, i64 address, i64 index, double value) {
    if (dtype == FLOAT32) pointer<float>(address)[index] = value;
    else if (dtype == FLOAT64) pointer<double>(address)[index] = value;
    else if (dtype == FLOAT16) pointer<__half>(address)[index] = narrow<__half>(value);
    else pointer<__nv_bfloat16>(address)[index] = narrow<__nv_bfloat16>(value);
}

__device__ inline bool is_finite_as(i64 dtype, double value) {
    if (dtype == FLOAT32) return isfinite(float(value));
    if (dtype == FLOAT64) return isfinite(value);
    if (dtype == FLOAT16) return isfinite(widen(narrow<__half>(value)));
    return isfinite(widen(narrow<__nv_bfloat16>(value)));
}

// Every thread of `blocks` blocks calls this once. It is true in the block that comes last, which
// can then read with __ldcg what the others wrote before the call. The ticket is left at zero.
__device__ inline bool is_last_block(unsigned* ticket, unsigned blocks) {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0 && threadIdx.y == 0) {
        last = atomicInc(ticket, blocks - 1) == blocks - 1;
        __threadfence();
    }
    __syncthreads();
    return last;
}
