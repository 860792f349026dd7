// A window along the last axis in memory, as in channels-last.
//
// The tensor is taken flat, a packet per thread, and neighbours come by shuffle. The threads at each end
// of a warp only supply them: another warp writes their results. If rows are WHOLE packets, none
// ends inside one, which takes away most of the comparisons.

struct Arguments : Call, Rows {};

__device__ __forceinline__ void load(const Arguments& a, i64 tensor, i64 at, real (&values)[LANES]) {
    Group<LANES> group = {};
    if (at >= 0 && at + LANES <= a.elements) group.load(pointer<Element>(tensor) + at);
    group.unpack(values);
    if (!WHOLE && at < a.elements && at + LANES > a.elements)
        UNROLLED(lane, LANES - 1) if (at + lane < a.elements) values[lane] = widen(pointer<Element>(tensor)[at + lane]);
}

// Adds to each of `sums` the REACH `values` behind it, or AHEAD of it. `room` counts the places on that side
// of a lane before its row ends. Neighbours pass on sums, so a longer reach costs little more.
template <bool AHEAD, int REACH>
__device__ __forceinline__ void add_side(const real (&values)[LANES], const int* room, real (&sums)[LANES]) {
    const auto lane = [](int from_edge) { return AHEAD ? LANES - 1 - from_edge : from_edge; };
    const auto has_room = [&](int from_edge, int places) {
        if (!WHOLE) return places <= room[lane(from_edge)];
        return places <= from_edge || places - from_edge <= room[lane(0)];
    };

    // Of the i + 1 lanes at the far edge, the sum of those in that edge's row.
    real offered[LANES] = {values[lane(LANES - 1)]};
    UNROLLED(i, LANES - 1) {
        offered[i + 1] = offered[i];
        if (has_room(LANES - 1, i + 1)) offered[i + 1] += values[lane(LANES - 2 - i)];
    }
    // The same of the i + 1 places beyond the near edge, where a window or a packet ends there.
    real beyond[REACH + 1] = {};
    UNROLLED(i, REACH) {
        const int whole = i / LANES;
        if (i < REACH - LANES && i % LANES < LANES - 1) continue;
        const real part = AHEAD ? __shfl_down_sync(WHOLE_WARP, offered[i % LANES], 1 + whole)
                                : __shfl_up_sync(WHOLE_WARP, offered[i % LANES], 1 + whole);
        beyond[i] = whole ? beyond[whole * LANES - 1] : part;
        if (whole && has_room(0, whole * LANES + 1)) beyond[i] += part;
    }
    UNROLLED(i, LANES) {
        if (i < REACH && has_room(i, i + 1)) sums[lane(i)] += beyond[REACH - 1 - i];
        if (i == 0 || REACH == 0) continue;
        // From the farthest lane in, so that the compiler works out once what the lanes have in common.
        const int farthest = max(0, i - REACH);
        real within = values[lane(farthest)];
        UNROLLED(j, LANES)
            if (farthest < j && j < i) within = has_room(j, 1) ? within + values[lane(j)] : values[lane(j)];
        if (has_room(i, 1)) sums[lane(i)] += within;
    }
}

template <int BACK, int ON>
__device__ __forceinline__ void sum_windows(real (&sums)[LANES], const int* behind, const int* ahead) {
    real values[LANES];
    UNROLLED(lane, LANES) values[lane] = sums[lane];
    add_side<false, BACK>(values, behind, sums);
    add_side<true, ON>(values, ahead, sums);
}

template <bool BACKWARD> __device__ __forceinline__ void run(const Arguments& a) {
    const int member = threadIdx.x % 32, halo = a.halo, length = a.length;
    const i64 warp = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    const i64 at = (warp * (32 - 2 * halo) + member - halo) * LANES;
    real x[LANES], dy[LANES], sums[LANES], results[LANES];
    load(a, a.x, at, x);
    if (BACKWARD) load(a, a.dy, at, dy);

    int behind[LANES], ahead[LANES], place = max(at, 0ll) % a.length;
    UNROLLED(lane, LANES) {
        behind[lane] = place, ahead[lane] = length - 1 - place;
        place = WHOLE || ahead[lane] ? place + 1 : 0;
        sums[lane] = x[lane] * x[lane];
    }
    const Formulas formulas(a);
    sum_windows<BEFORE, AFTER>(sums, behind, ahead);
    if (BACKWARD) {
        UNROLLED(lane, LANES) formulas.split(x[lane], dy[lane], sums[lane], results[lane], sums[lane]);
        sum_windows<AFTER, BEFORE>(sums, behind, ahead);
    }
    UNROLLED(lane, LANES)
        results[lane] = BACKWARD ? formulas.dx(x[lane], results[lane], sums[lane]) : formulas.y(x[lane], sums[lane]);

    if (member < halo || member >= 32 - halo) return;
    if (at + LANES <= a.elements) return Group<LANES>::store(pointer<Element>(a.result) + at, results);
    UNROLLED(lane, LANES - 1)
        if (!WHOLE && at + lane < a.elements) pointer<Element>(a.result)[at + lane] = narrow<Element>(results[lane]);
}

extern "C" __global__ void __launch_bounds__(THREADS) forward(const Arguments a) { run<false>(a); }
extern "C" __global__ void __launch_bounds__(THREADS) backward(const Arguments a) { run<true>(a); }
