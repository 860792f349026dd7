// The activations, on s, the result of normalizing. kernels/batchnorm.py says what each does.

// A module is compiled for one ACTIVATION. The first serves none, ReLU and leaky ReLU alike.
enum Activation { TWO_SLOPES, RELU6, SILU, GELU, GELU_TANH, HARDSWISH, MISH };
enum Gate { NO_GATE, RECOMPUTED, STORED };

constexpr bool CURVED = ACTIVATION >= SILU;

// A kernel uses one of the two, and the compiler drops the other. Nothing overflows for a finite s.
struct Curve {
    real value, slope;
};

// exp(−x) for x ≥ 0, and 1/x for 1 ≤ x ≤ 5. In float32 each is one approximate instruction.
__device__ __forceinline__ float decay(float x) { return __expf(-x); }
__device__ __forceinline__ double decay(double x) { return exp(-x); }
__device__ __forceinline__ float inverse_of(float x) { return __fdividef(1, x); }
__device__ __forceinline__ double inverse_of(double x) { return 1 / x; }

__device__ __forceinline__ Curve sigmoid(real t) {
    const real small = decay(fabs(t)), upper = inverse_of(1 + small), lower = small * upper;
    return {t < 0 ? lower : upper, lower * upper};
}

// Each curve is s times a share that rises from 0 to 1.
__device__ __forceinline__ Curve share_of(real s) {
    if (ACTIVATION == SILU) return sigmoid(s);
    if (ACTIVATION == GELU) {
        constexpr real ROOT_HALF = 0.7071067811865476, NORMAL_PEAK = 0.3989422804014327;
        return {fma(erf(s * ROOT_HALF), real(0.5), real(0.5)), NORMAL_PEAK * decay(real(0.5) * s * s)};
    }
    if (ACTIVATION == GELU_TANH) {
        // ½(1 + tanh u) = σ(2u), with 2u = LINEAR·s + CUBIC·s³. At FLAT_SQUARE, σ has long been 0 or 1.
        constexpr real LINEAR = 1.5957691216057308, CUBIC = 0.044715 * LINEAR, FLAT_SQUARE = 1e4;
        const real square = fmin(s * s, FLAT_SQUARE);
        const Curve share = sigmoid(s * fma(square, CUBIC, LINEAR));
        return {share.value, share.slope * fma(square, 3 * CUBIC, LINEAR)};
    }
    if (ACTIVATION == HARDSWISH) return {s <= -3 ? 0 : s < 3 ? (s + 3) * real(1.0 / 6) : 1, real(1.0 / 6)};
    // Mish. With exp(s) = a/b, tanh(softplus(s)) = n/(n + 2b²), where n = a·(a + 2b).
    const real small = decay(fabs(s)), a = s < 0 ? small : 1, b = s < 0 ? 1 : small;
    const real n = a * (a + 2 * b), inverse = inverse_of(n + 2 * b * b), ratio = 2 * b * inverse;
    return {n * inverse, a * (a + b) * (ratio * ratio)};
}

__device__ __forceinline__ bool is_closed(real s) { return s <= 0 || (ACTIVATION == RELU6 && s >= 6); }

// What passes a closed gate. A slope of 0 gives exactly 0, even of an infinity.
__device__ __forceinline__ real leak(real value, real slope) { return slope == 0 ? 0 : slope * value; }

__device__ __forceinline__ void activate(real& s, real slope) {
    if (CURVED) s *= share_of(s).value;
    else if (ACTIVATION == RELU6 && s >= 6) s = 6;
    else if (s <= 0) s = leak(s, slope);
}

__device__ __forceinline__ real through_curve(real s, real dy) {
    if (ACTIVATION == HARDSWISH && !(fabs(s) < 3)) return s <= -3 ? 0 : dy;
    const Curve share = share_of(s);
    return dy * fma(s, share.slope, share.value);
}

// A curve needs the residual again, and a gate its bits. The other is a constant 0, which costs no code.
__device__ __forceinline__ Inputs backward_inputs(const Backward& call, bool skips_x) {
    return {call.x, call.dy, call.mask, CURVED ? 0 : call.gates, CURVED ? call.residual : 0, skips_x};
}

// Turns dy, in `other`, into the gradient before the activation. `normalized(lane)` is s less the residual.
template <class Normalized>
__device__ __forceinline__ void gate_gradient(Sample& sample, int gate, real slope, Normalized normalized) {
    if (CURVED) {
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane)
            sample.other[lane] = through_curve(normalized(lane) + sample.residual[lane], sample.other[lane]);
    } else if (gate == RECOMPUTED) {
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane)
            if (is_closed(normalized(lane))) sample.other[lane] = leak(sample.other[lane], slope);
    } else if (gate == STORED) {
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane)
            if (sample.closed >> lane & 1) sample.other[lane] = leak(sample.other[lane], slope);
    }
}
