// The part of CUDA's header that the kernels use.
#pragma once

struct __nv_bfloat16 {
    unsigned short top;
};

inline float __bfloat162float(__nv_bfloat16 a) { return __uint_as_float(unsigned(a.top) << 16); }
inline __nv_bfloat16 __float2bfloat16_rn(float a) {
    unsigned bits = __float_as_uint(a);
    return {static_cast<unsigned short>(a != a ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 a) { return a.top; }
inline __nv_bfloat16 __ushort_as_bfloat16(unsigned short a) { return {a}; }
