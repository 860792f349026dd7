// A short window along the last axis in memory, as in channels-last.
//
// The tensor is taken flat, a packet per thread, and neighbours come by shuffle. The threads at each end
// of a warp only supply them: another warp writes their results.

struct Arguments : Call, Rows {};

__device__ __forceinline__ void load(const Arguments& a, i64 tensor, i64 at, real (&values)[LANES]) {
    Group<LANES> group = {};
    if (at >= 0 && at + LANES <= a.elements) group.load(tensor, at);
    group.unpack(values);
    if (at < a.elements && at + LANES > a.elements)
        UNROLLED(lane, LANES - 1) if (at + lane < a.elements) values[lane] = widen(pointer<Element>(tensor)[at + lane]);
}

// `behind` and `ahead` count the places on each side of a lane before its row ends.
template <int BACK, int ON>
__device__ __forceinline__ void sum_windows(real (&values)[LANES], const int* behind, const int* ahead) {
    real line[BACK + LANES + ON];
    UNROLLED(i, BACK) line[BACK - 1 - i] = __shfl_up_sync(WHOLE_WARP, values[LANES - 1 - i % LANES], 1 + i / LANES);
    UNROLLED(i, LANES) line[BACK + i] = values[i];
    UNROLLED(i, ON) line[BACK + LANES + i] = __shfl_down_sync(WHOLE_WARP, values[i % LANES], 1 + i / LANES);
    UNROLLED(lane, LANES) {
        UNROLLED(i, BACK) if (i < behind[lane]) values[lane] += line[BACK + lane - 1 - i];
        UNROLLED(i, ON) if (i < ahead[lane]) values[lane] += line[BACK + lane + 1 + i];
    }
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
        place = ahead[lane] ? place + 1 : 0;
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
    if (at + LANES <= a.elements) return Group<LANES>::store(a.result, at, results);
    UNROLLED(lane, LANES - 1)
        if (at + lane < a.elements) pointer<Element>(a.result)[at + lane] = narrow<Element>(results[lane]);
}

extern "C" __global__ void __launch_bounds__(THREADS) forward(const Arguments a) { run<false>(a); }
extern "C" __global__ void __launch_bounds__(THREADS) backward(const Arguments a) { run<true>(a); }
