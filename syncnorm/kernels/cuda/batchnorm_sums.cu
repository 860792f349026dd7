// The first launch of each direction: this rank's sums per channel.

// Σ(x − origin) and Σ(x − origin)². A run is summed about its own first element, so a large mean
// cancels nothing and an outlier costs digits in its own run alone.
struct InputRun {
    const double* origins;  // by cell
    real shift[STRANDS], count[STRANDS], sum[STRANDS], squares[STRANDS];
    unsigned started;  // lanes whose strand has its shift

    __device__ __forceinline__ void add(const Sample& sample, real scale) {
        if (const unsigned first = sample.keep & ~started) {
#pragma unroll
            for (int lane = LANES - 1; lane >= 0; --lane)
                if (first >> lane & 1) shift[strand_of(lane)] = sample.x[lane] * scale;
            started |= COLUMNS ? first : ~0u;
        }
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
            if (!(sample.keep >> lane & 1)) continue;
            const int strand = strand_of(lane);
            const real difference = fma(sample.x[lane], scale, -shift[strand]);
            count[strand] += 1;
            sum[strand] += difference;
            squares[strand] = fma(difference, difference, squares[strand]);
        }
    }

    __device__ __forceinline__ bool overflowed(int strand) const { return !isfinite(squares[strand]); }

    __device__ __forceinline__ double2 fold(int strand, double unit) const {
        if (!(started >> strand & 1)) return {};
        const double gap = shift[strand] * unit - origins[cell_of(strand)], near = sum[strand] * unit;
        const double far = fma(double(count[strand]), gap, near);
        return {far, fma(gap, far + near, squares[strand] * unit * unit)};
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS)
    sum_input(const Launch<Forward> launch) {
    const Forward& call = launch.call;
    const Geometry& g = launch.g;
    const MaskHeader kept = call.mask ? *pointer<MaskHeader>(call.mask) : MaskHeader{call.outer * g.inner, 0};
    const auto origin = [&](i64 channel) -> double {
        if (kept.count == 0) return 0;
        if (call.centre) return pointer<double>(call.centre)[channel];
        return widen(pointer<Element>(call.x)[kept.example + channel * g.inner]);
    };

    __shared__ double origins[MOST_CELLS];
    const int thread = thread_in_block();
    if (thread < cells_in_block()) origins[thread] = origin(channel_of(g, first_cell() + thread));

    reduce(g, Inputs{call.x, 0, call.mask}, partial_sums(call), tickets(call), InputRun{origins},
           [&](i64 channel, double2 sums) {
               write_forward_sums(call, channel, kept.count, call.centre ? 0 : origin(channel), sums);
               // `normalize` cannot read the counter itself: one of its blocks changes it.
               if (channel == 0) *earlier_batches(call) = call.batches ? *pointer<i64>(call.batches) : 0;
           });
}

// Σg and Σg·(x − real(mean)).
struct GradientRun {
    int gate;
    real slope;
    Affine affine[STRANDS];
    real sum[STRANDS], moment[STRANDS];

    __device__ __forceinline__ void add(Sample& sample, real scale) {
        gate_gradient(sample, gate, slope, [&](int lane) { return affine[strand_of(lane)](sample.x[lane]); });
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
            if (!(sample.keep >> lane & 1)) continue;
            const int strand = strand_of(lane);
            const real gradient = sample.other[lane] * scale;
            sum[strand] += gradient;
            moment[strand] = fma(gradient, sample.x[lane] - affine[strand].mean, moment[strand]);
        }
    }

    __device__ __forceinline__ bool overflowed(int strand) const {
        return !isfinite(sum[strand] + moment[strand]);
    }

    __device__ __forceinline__ double2 fold(int strand, double unit) const {
        return {sum[strand] * unit, moment[strand] * unit};
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS)
    sum_gradient(const Launch<Backward> launch) {
    const Backward& call = launch.call;
    const Geometry& g = launch.g;
    const int gate = launch.options.gate, thread = thread_in_block();

    __shared__ Affine affines[MOST_CELLS];
    if (thread < cells_in_block())
        affines[thread] = Saved::read(call, channel_of(g, first_cell() + thread)).affine();
    __syncthreads();
    GradientRun empty{gate, real(call.slope)};
#pragma unroll
    for (int strand = 0; strand < STRANDS; ++strand) empty.affine[strand] = affines[cell_of(strand)];

    const Inputs inputs = backward_inputs(call, false);
    reduce(g, inputs, partial_sums(call), tickets(call), empty, [&](i64 channel, double2 sums) {
        const Saved saved = Saved::read(call, channel);
        const double moment = sums.y - lost_from(saved.mean) * sums.x;
        pointer<double>(call.local)[channel] = sums.x;
        pointer<double>(call.local)[g.channels + channel] = moment;
        const i64 dtype = launch.options.parameter_dtype;
        if (call.dweight) store_as(dtype, call.dweight, channel, moment * saved.invstd);
        if (call.dbias) store_as(dtype, call.dbias, channel, sums.x);
    });
}
