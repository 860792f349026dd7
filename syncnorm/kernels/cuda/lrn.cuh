// The arithmetic that the three LRN kernels share. See kernels/lrn.py for the formulas.

using Element = ELEMENT;
using real = Real<Element>;

// s^b = 2^(b·log₂ s), on the special function unit. s is normal and positive, inf or NaN; b = high + low.
__device__ __forceinline__ float power(float s, float high, float low) {
    if (sizeof(Element) == 2) return exp2f(high * __log2f(s));  // a half keeps no more than 11 of its bits
    // The unit's logarithm is exact to 2⁻²² only near 1, so the exponent is taken off first.
    const int bits = __float_as_int(s), exponent = (bits - 0x3f3504f3) >> 23;
    const float whole = exponent, fraction = __log2f(__int_as_float(bits - exponent * (1 << 23)));
    const float small = fmaf(high, fraction, low * whole), product = fmaf(high, whole, small);
    const float lost = fmaf(high, whole, -product) + small;
    const float result = exp2f(product) * fmaf(lost, 0.69314718f, 1.0f);
    const float at_infinity = high < 0 ? 0.0f : __int_as_float(0x7f800000);
    return isfinite(s) ? result : s > at_infinity ? at_infinity : s;
}

__device__ __forceinline__ double power(double s, double b, double) {
    if (b != -0.75) return exp2(b * log2(s));
    const double root = rsqrt(s);
    return root * sqrt(root);
}

__device__ __forceinline__ float reciprocal(float s) { return __fdividef(1.0f, s); }
__device__ __forceinline__ double reciprocal(double s) { return 1 / s; }

struct Formulas {
    real k, scale, gain, high, low;

    __device__ __forceinline__ explicit Formulas(const Call& call)
        : k(call.k), scale(call.scale), gain(-2 * call.beta * call.scale), high(-call.beta), low(-call.beta - high) {}

    __device__ __forceinline__ real y(real x, real squares) const {
        return x * power(fma(squares, scale, k), high, low);
    }

    // What an element keeps for its own dx, and what it passes to each element in its window.
    __device__ __forceinline__ void split(real x, real dy, real squares, real& direct, real& passed) const {
        const real s = fma(squares, scale, k), factor = power(s, high, low);
        direct = dy * factor;
        passed = dy * (x * factor) * reciprocal(s);
    }

    __device__ __forceinline__ real dx(real x, real direct, real received) const {
        return fma(x, received * gain, direct);
    }
};

// N neighbouring elements, moved by one instruction.
template <int N> struct Group {
    Packet<Element, N> packet;

    __device__ __forceinline__ void load(const Element* from) { packet = packet.load(from); }
    __device__ __forceinline__ void unpack(real (&values)[N]) const { packet.unpack(values); }
    __device__ __forceinline__ static void store(Element* to, const real (&values)[N]) {
        // As one of CUDA's own vectors: in a loop, the compiler splits a Packet's store into words.
        const auto packet = Packet<Element, N>::of(values);
        const unsigned* words = packet.words;
        if constexpr (sizeof packet == 16)
            __stwb(reinterpret_cast<uint4*>(to), uint4{words[0], words[1], words[2], words[3]});
        else
            __stwb(reinterpret_cast<uint2*>(to), uint2{words[0], words[1]});
    }
};

template <> struct Group<1> {
    Element element;

    __device__ __forceinline__ void load(const Element* from) { element = *from; }
    __device__ __forceinline__ void unpack(real (&values)[1]) const { values[0] = widen(element); }
    __device__ __forceinline__ static void store(Element* to, const real (&values)[1]) {
        *to = narrow<Element>(values[0]);
    }
};

#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
