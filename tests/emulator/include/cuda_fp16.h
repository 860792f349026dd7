// The part of CUDA's header that the kernels use.
#pragma once

struct __half {
    _Float16 value;
};

inline float __half2float(__half a) { return a.value; }
inline __half __float2half_rn(float a) { return {_Float16(a)}; }
inline unsigned short __half_as_ushort(__half a) { return emulator::bits<unsigned short>(a); }
inline __half __ushort_as_half(unsigned short a) { return emulator::bits<__half>(a); }
