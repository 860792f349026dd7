// The arithmetic that is done once per channel, in float64. The formulas and the layout of the sums and
// the saved state are in kernels/batchnorm.py.

// A kernel's one argument.
template <class Call> struct Launch {
    Call call;
    Options options;
    Geometry g;
};

// Keeps the top 26 significant bits.
__device__ inline double cut(double value) {
    return __longlong_as_double(__double_as_longlong(value) & -(i64(1) << 27));
}

// In scratch: the caller's values, then the batch counter as it was before this call, then partial sums.
// The tickets lie just before it.
__device__ inline i64* earlier_batches(const Forward& call) {
    return pointer<i64>(call.scratch) + 1 + 4 * call.channels;
}
template <class Call> __device__ inline double2* partial_sums(const Call& call) {
    return pointer<double2>(call.scratch) + 1 + 2 * call.channels;
}
template <class Call> __device__ inline unsigned* tickets(const Call& call) {
    return pointer<unsigned>(call.scratch) - TICKETS;
}

__device__ inline void write_forward_sums(const Forward& call, i64 channel, double n, double k, double2 s) {
    double* sums = pointer<double>(call.local) + 1 + channel;
    const double high1 = cut(n * k), high2 = cut(n * (k * k));
    sums[0] = fma(n, k, -high1) + s.x;
    sums[call.channels] = fma(n, k * k, -high2) + 2 * k * s.x + s.y;
    sums[2 * call.channels] = high1;
    sums[3 * call.channels] = high2;
    if (channel == 0) sums[-1] = n;
}

struct Moments {
    double count, mean, variance;
};

__device__ inline Moments read_forward_sums(const Forward& call, i64 channel) {
    const double* sums = pointer<double>(call.total) + 1 + channel;
    const double n = *pointer<double>(call.total), low1 = sums[0], low2 = sums[call.channels],
                 high1 = sums[2 * call.channels], high2 = sums[3 * call.channels];
    const double centre = call.centre ? pointer<double>(call.centre)[channel] : 0;
    if (n == 0) return {0, 0, 0};
    const double m = cut((high1 + low1) / n);
    const double d1 = fma(-n, m, high1) + low1, d2 = fma(-n, m * m, high2) + low2 - 2 * m * d1;
    const double rest = d1 / n, variance = d2 / n - rest * rest;
    // An infinite variance would pass for a gain of 0, so it is made NaN.
    return {n, m + rest + centre, !isfinite(variance) ? variance - variance : variance < 0 ? 0 : variance};
}

__device__ inline void update_running(const Forward& call, i64 dtype, i64 channel, Moments batch) {
    if (!call.running_mean || batch.count <= 1) return;
    double factor = call.momentum;
    if (isinf(factor)) factor = call.batches ? 1.0 / (*earlier_batches(call) + 1) : 0;
    if (call.unbiased) batch.variance *= batch.count / (batch.count - 1);
    const double mean = (1 - factor) * load_as(dtype, call.running_mean, channel) + factor * batch.mean;
    const double var = (1 - factor) * load_as(dtype, call.running_var, channel) + factor * batch.variance;
    if (!is_finite_as(dtype, mean) || !is_finite_as(dtype, var)) return;
    store_as(dtype, call.running_mean, channel, mean);
    store_as(dtype, call.running_var, channel, var);
}

// What rounding the mean to `real` takes from it.
__device__ inline double lost_from(double mean) { return mean - real(mean); }

// The result before the activation. Both directions use this one expression, so they agree on it.
struct Affine {
    real mean, gain, offset;

    __device__ __forceinline__ real operator()(real x) const { return fma(x - mean, gain, offset); }
};

struct Saved {
    double mean, invstd, gain, offset;

    __device__ static Saved read(const Backward& call, i64 channel) {
        const double* saved = pointer<double>(call.saved) + channel;
        return {saved[0], saved[call.channels], saved[2 * call.channels], saved[3 * call.channels]};
    }

    __device__ void write(const Forward& call, i64 channel, double count) const {
        double* saved = pointer<double>(call.saved) + channel;
        saved[0] = mean, saved[call.channels] = invstd;
        saved[2 * call.channels] = gain, saved[3 * call.channels] = offset;
        if (channel == 0) saved[4 * call.channels] = count;
    }

    __device__ Affine affine() const { return {real(mean), real(gain), real(offset)}; }
};
