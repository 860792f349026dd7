// Any window. A block takes tiles of (rows, inner) that no window leaves, blockDim.x columns wide, and sums
// along one axis at a time between two buffers. They are in shared memory, or in `scratch` if too large.

struct Arguments : Call, Scratch, Tiles {
    Side sides[MOST_AXES];  // strides are in rows
};

// `each` calls `use` with the row, the place in a buffer and the place in a tensor of this thread's elements.
struct Tile {
    i64 first, rows, inner;

    template <class Use> __device__ __forceinline__ void each(Use use) const {
        for (i64 row = threadIdx.y; row < rows; row += blockDim.y)
            use(row, row * blockDim.x + threadIdx.x, first + row * inner);
    }
};

// Sums `from` over the window and hands each sum to `use`. Returns the buffer that holds what `use` returned.
template <bool MIRRORED, class Use>
__device__ __forceinline__ real* sum_windows(const Arguments& a, const Tile& tile, real* from, real* to, Use use) {
#pragma unroll 1
    for (int axis = 0;; ++axis) {
        const Side side = axis == 0 ? a.sides[0] : axis == 1 ? a.sides[1] : a.sides[2];
        const i64 step = side.stride * blockDim.x;
        __syncthreads();
        tile.each([&](i64 row, i64 cell, i64 at) {
            const i64 place = row / side.stride % side.length;
            const i64 back = min(place, MIRRORED ? side.after : side.before);
            const i64 on = min(side.length - 1 - place, MIRRORED ? side.before : side.after);
            real sum = 0;
            const real* next = from + cell - back * step;
#pragma unroll 4
            for (i64 left = back + on; left >= 0; --left, next += step) sum += *next;
            to[cell] = axis == a.axes - 1 ? use(cell, at, sum) : sum;
        });
        if (axis == a.axes - 1) return to;
        real* const spare = from;
        from = to, to = spare;
    }
}

template <bool BACKWARD> __device__ __forceinline__ void run(const Arguments& a, i64 scratch) {
    extern __shared__ __align__(16) real shared[];
    const i64 cells = a.tile_rows * blockDim.x;
    real* const one = scratch ? pointer<real>(scratch) + blockIdx.x * (BACKWARD ? 3 : 2) * cells : shared;
    real *const other = one + cells, *const direct = other + cells;
    const Element *x = pointer<Element>(a.x), *dy = BACKWARD ? pointer<Element>(a.dy) : x;
    Element* const result = pointer<Element>(a.result);
    const Formulas formulas(a);

    for (i64 number = blockIdx.x; number < a.tiles; number += gridDim.x) {
        const i64 row = number / a.strips * a.tile_rows, column = number % a.strips * blockDim.x + threadIdx.x;
        const Tile tile{row * a.inner + column, column < a.inner ? min(a.tile_rows, a.rows - row) : 0, a.inner};
        tile.each([&](i64, i64 cell, i64 at) { one[cell] = widen(x[at]) * widen(x[at]); });
        real* const passed = sum_windows<false>(a, tile, one, other, [&](i64 cell, i64 at, real squares) {
            real share = 0;
            if (BACKWARD) formulas.split(widen(x[at]), widen(dy[at]), squares, direct[cell], share);
            else result[at] = narrow<Element>(formulas.y(widen(x[at]), squares));
            return share;
        });
        if (BACKWARD)
            sum_windows<true>(a, tile, passed, passed == one ? other : one, [&](i64 cell, i64 at, real received) {
                result[at] = narrow<Element>(formulas.dx(widen(x[at]), direct[cell], received));
                return received;
            });
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) forward(const Arguments a) {
    run<false>(a, a.scratch);
}
extern "C" __global__ void __launch_bounds__(THREADS) backward(const Arguments a) {
    run<true>(a, a.scratch);
}
