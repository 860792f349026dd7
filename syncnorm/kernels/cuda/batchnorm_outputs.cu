// The second launch of each direction: coefficients from the exchanged sums, applied to every element.

// The coefficients of the channels that a thread's lanes can be in: one per column, or those of its
// plane and perhaps the next. The block works each out once, with `compute(cell)`. Ends with a barrier.
template <class Entry> struct Coefficients {
    static constexpr int HELD = COLUMNS ? LANES : 1 + RAGGED;
    Entry held[HELD];

    template <class Compute> __device__ __forceinline__ explicit Coefficients(Compute compute) {
        __shared__ Entry table[MOST_CELLS];
        const int thread = thread_in_block();
        if (thread < cells_in_block() + RAGGED) table[thread] = compute(first_cell() + thread);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < HELD; ++i) held[i] = table[cell_of(0) + i];
    }

    // `formula` of a lane's entry. Working it out for both planes takes less than choosing each coefficient.
    template <class Formula>
    __device__ __forceinline__ real apply(const Place& place, int lane, Formula formula) const {
        if (COLUMNS) return formula(held[lane]);
        const real own = formula(held[0]), next = formula(held[HELD - 1]);
        return !RAGGED || place.own >> lane & 1 ? own : next;
    }
};

__device__ __forceinline__ void clear_masked(real (&values)[LANES], unsigned keep) {
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane)
        if (!(keep >> lane & 1)) values[lane] = 0;
}

// Many threads work out a channel's coefficients. This is true in just one of them.
__device__ inline bool keeps_books(const Geometry& g, Offset cell, i64 channel) {
    const bool spill = thread_in_block() == cells_in_block();
    return blockIdx.y == 0 && !spill && cell == channel * (COLUMNS ? g.inner : 1);
}

__device__ inline Affine prepare_forward(const Launch<Forward>& launch, Offset cell) {
    const Forward& call = launch.call;
    const i64 channel = channel_of(launch.g, cell);
    const i64 parameters = launch.options.parameter_dtype, buffers = launch.options.buffer_dtype;
    const double weight = call.weight ? load_as(parameters, call.weight, channel) : 1;
    const double bias = call.bias ? load_as(parameters, call.bias, channel) : 0;
    const Moments moments = call.total ? read_forward_sums(call, channel)
                                       : Moments{0, load_as(buffers, call.running_mean, channel),
                                                 load_as(buffers, call.running_var, channel)};
    const double invstd = 1 / sqrt(moments.variance + call.eps), gain = weight * invstd;
    const Saved saved{moments.mean, invstd, gain, bias - lost_from(moments.mean) * gain};

    if (keeps_books(launch.g, cell, channel)) {
        if (call.saved) saved.write(call, channel, moments.count);
        if (call.total) update_running(call, buffers, channel, moments);
        if (call.total && call.batches && channel == 0) ++*pointer<i64>(call.batches);
    }
    return saved.affine();
}

extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS)
    normalize(const Launch<Forward> launch) {
    const Forward& call = launch.call;
    const Geometry& g = launch.g;
    const Inputs inputs{call.x, call.residual, call.mask};
    const Coefficients<Affine> affines([&](Offset cell) { return prepare_forward(launch, cell); });
    const bool activated = CURVED || launch.options.gate != NO_GATE;
    // Without the shuffle the compiler saves a register by converting this again for every packet.
    const real slope = __shfl_sync(WHOLE_WARP, real(call.slope), 0);

    Walk<OUTPUTS> walk(g);
#pragma unroll 1
    for (Distance left = g.rounds; left > 0; --left)
        inputs.round(g, walk, [&](const Sample& sample) {
            real y[LANES];
#pragma unroll
            for (int lane = 0; lane < LANES; ++lane)
                y[lane] = affines.apply(sample, lane, [&](Affine affine) { return affine(sample.x[lane]); });
            if (call.residual) {
#pragma unroll
                for (int lane = 0; lane < LANES; ++lane) y[lane] += sample.other[lane];
            }
            if (!CURVED && call.gates) {
                unsigned closed = 0;
#pragma unroll
                for (int lane = 0; lane < LANES; ++lane) closed |= unsigned(is_closed(y[lane])) << lane;
                store_bits(call.gates, sample, closed);
            }
            if (activated) {
#pragma unroll
                for (int lane = 0; lane < LANES; ++lane) activate(y[lane], slope);
            }
            if (call.mask) clear_masked(y, sample.keep);
            store(g, call.y, sample, y);
        });
}

// dx = gain·(g − level − tilt·(x − mean))
struct Correction : Affine {
    real level, tilt;
};

__device__ inline Correction prepare_backward(const Backward& call, i64 channel) {
    const Saved saved = Saved::read(call, channel);
    if (!call.total) return {saved.affine(), 0, 0};
    const double *sums = pointer<double>(call.total), count = pointer<double>(call.saved)[4 * call.channels];
    const double tilt = saved.invstd * saved.invstd * sums[call.channels + channel] / count;
    return {saved.affine(), real(sums[channel] / count - lost_from(saved.mean) * tilt), real(tilt)};
}

extern "C" __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS)
    propagate(const Launch<Backward> launch) {
    const Backward& call = launch.call;
    const Geometry& g = launch.g;
    const int gate = launch.options.gate;
    const bool needs_x = (call.total && call.dx) || gate == RECOMPUTED;
    const Inputs inputs = backward_inputs(call, !needs_x);
    const Coefficients<Correction> corrections(
        [&](Offset cell) { return prepare_backward(call, channel_of(g, cell)); });
    const real slope = call.slope;

    Walk<OUTPUTS> walk(g);
#pragma unroll 1
    for (Distance left = g.rounds; left > 0; --left)
        inputs.round(g, walk, [&](Sample& sample) {
            gate_gradient(sample, gate, slope, [&](int lane) {
                return corrections.apply(sample, lane, [&](Affine affine) { return affine(sample.x[lane]); });
            });
            if (call.mask) clear_masked(sample.other, sample.keep);
            if (call.dresidual) store(g, call.dresidual, sample, sample.other);
            if (!call.dx) return;
            real dx[LANES];
#pragma unroll
            for (int lane = 0; lane < LANES; ++lane)
                dx[lane] = corrections.apply(sample, lane, [&](Correction c) {
                    real gradient = sample.other[lane];
                    if (call.total) gradient -= fma(sample.x[lane] - c.mean, c.tilt, c.level);
                    return c.gain * gradient;
                });
            if (call.mask) clear_masked(dx, sample.keep);
            store(g, call.dx, sample, dx);
        });
}
