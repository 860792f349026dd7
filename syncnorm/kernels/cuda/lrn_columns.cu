// A window down the rows of (outer, rows, width, inner), and across the width too if PLANAR.
//
// A thread walks down `segment` rows of one column of LANES elements, and keeps its last rows in registers.
// Threads are ordered (outer, strips of inner, width, strip), so those that read neighbouring memory are
// neighbours, and the next in the width is `strip` threads on. The `halo` threads at each end of a block
// only supply their neighbours' sums: another block writes their results.

struct Arguments : Call, Columns {};

constexpr int SIZE = BEFORE + 1 + AFTER;

// Every thread of the block calls this together. `behind` and `ahead` count the neighbours it has.
template <int BACK, int ON, int DEPTH>
__device__ __forceinline__ void sum_across(real (&values)[DEPTH][LANES], real* shared, int step, int behind,
                                           int ahead) {
    if (!PLANAR) return;
    real* own = shared + threadIdx.x;
    __syncthreads();
    UNROLLED(row, DEPTH) UNROLLED(lane, LANES) own[(row * LANES + lane) * THREADS] = values[row][lane];
    __syncthreads();
    UNROLLED(i, BACK + ON) {
        if (i < BACK ? i >= behind : i - BACK >= ahead) continue;
        const real* other = own + (i < BACK ? -1 - i : 1 + i - BACK) * step;
        UNROLLED(row, DEPTH) UNROLLED(lane, LANES) values[row][lane] += other[(row * LANES + lane) * THREADS];
    }
}

// The sum of `term(row)` over the SIZE rows from `first`. It spreads both ways from a row that neighbouring
// windows share, so the compiler works out once what they have in common, and a long window costs little more.
template <class Term> __device__ __forceinline__ real sum_down(int first, Term term) {
    const int pivot = first / SIZE * SIZE + SIZE, below = first % SIZE;
    real upper = term(pivot - 1);
    UNROLLED(i, SIZE - 1) if (pivot - 2 - i >= first) upper += term(pivot - 2 - i);
    if (below == 0) return upper;
    real lower = term(pivot);
    UNROLLED(i, SIZE - 1) if (1 + i < below) lower += term(pivot + 1 + i);
    return upper + lower;
}

template <int KEPT, int ROWS> __device__ __forceinline__ void keep_last(real (&values)[ROWS][LANES]) {
    UNROLLED(row, KEPT) UNROLLED(lane, LANES) values[row][lane] = values[ROWS - KEPT + row][lane];
}

template <bool BACKWARD, int DEPTH> __device__ __forceinline__ void run(const Arguments& a) {
    __shared__ real shared[PLANAR ? DEPTH * LANES * THREADS : 1];
    const int thread = threadIdx.x, halo = PLANAR ? a.halo : 0, step = a.strip;
    const i64 number = i64(blockIdx.x) * (THREADS - 2 * halo) + thread - halo;
    i64 outer = max(number, 0ll) / a.strip, inner = max(number, 0ll) - outer * a.strip, across = 0;
    int behind = 0, ahead = 0;
    if (PLANAR) {
        across = outer % a.width, outer /= a.width;
        inner += outer % a.strips * a.strip, outer /= a.strips;
        behind = min(across, i64(thread / step)), ahead = min(a.width - 1 - across, i64((THREADS - 1 - thread) / step));
    }
    const bool exists = number >= 0 && outer < a.outer && inner * LANES < a.inner;
    if (!PLANAR && !exists) return;

    // Rows are counted from the segment's start. A result trails the row that was just read by LAG.
    constexpr int LAG = BACKWARD ? SIZE - 1 : AFTER;
    const i64 pitch = a.width * a.inner, start = blockIdx.y * a.segment;
    const int count = min(a.segment, a.rows - start);
    const int top = -min(start, i64(SIZE - 1 + AFTER)), bottom = exists ? min(a.rows - start, i64(count + LAG)) : top;
    const int written = exists && thread >= halo && thread < THREADS - halo ? count : 0;
    int row = max(top, BACKWARD ? 1 - SIZE : -BEFORE);
    i64 at = (outer * a.rows + start + row) * pitch + across * a.inner + inner * LANES;
    const auto has_row = [=](int at_row) { return top <= at_row && at_row < bottom; };

    const Formulas formulas(a);
    real x[SIZE - 1 + DEPTH][LANES] = {}, passed[SIZE - 1 + DEPTH][LANES] = {}, direct[BEFORE + DEPTH][LANES] = {};
#pragma unroll 1
    for (; row < count + LAG; row += DEPTH, at += DEPTH * pitch) {
        Group<LANES> xs[DEPTH] = {}, dys[DEPTH] = {};
        // Behind a branch: the compiler would otherwise start on one load before issuing the next.
        if (!BACKWARD || a.dy) {
            const Element* first_x = pointer<Element>(a.x) + at;
            const Element* first_dy = pointer<Element>(BACKWARD ? a.dy : a.x) + at - AFTER * pitch;
            UNROLLED(i, DEPTH) {
                if (row + i < bottom) xs[i].load(first_x + i * pitch);
                if (BACKWARD && has_row(row + i - AFTER)) dys[i].load(first_dy + i * pitch);
            }
        }
        real sums[DEPTH][LANES] = {};
        UNROLLED(i, DEPTH) {
            xs[i].unpack(x[SIZE - 1 + i]);
            UNROLLED(lane, LANES) sums[i][lane] = sum_down(i, [&](int j) { return x[j][lane] * x[j][lane]; });
        }
        sum_across<BEFORE, AFTER>(sums, shared, step, behind, ahead);
        if (BACKWARD) {
            UNROLLED(i, DEPTH) {
                real dy[LANES], share;
                dys[i].unpack(dy);
                UNROLLED(lane, LANES) {
                    formulas.split(x[BEFORE + i][lane], dy[lane], sums[i][lane], direct[BEFORE + i][lane], share);
                    // A row past the end passes nothing on, though its own window may hold a NaN.
                    passed[SIZE - 1 + i][lane] = has_row(row + i - AFTER) ? share : 0;
                    sums[i][lane] = sum_down(i, [&](int j) { return passed[j][lane]; });
                }
            }
            sum_across<AFTER, BEFORE>(sums, shared, step, behind, ahead);
        }
        Element* first_result = pointer<Element>(a.result) + at - LAG * pitch;
        UNROLLED(i, DEPTH) {
            real results[LANES];
            UNROLLED(lane, LANES)
                results[lane] = BACKWARD ? formulas.dx(x[i][lane], direct[i][lane], sums[i][lane])
                                         : formulas.y(x[BEFORE + i][lane], sums[i][lane]);
            if (unsigned(row + i - LAG) < written) Group<LANES>::store(first_result + i * pitch, results);
        }
        keep_last<SIZE - 1>(x), keep_last<SIZE - 1>(passed), keep_last<BEFORE>(direct);
    }
}

// Blocks to a multiprocessor, where the compiler would take more registers than it needs. 0 sets no limit.
constexpr int BLOCKS = LANES > 1 || PLANAR || sizeof(real) > 4 || SIZE > 21 ? 0 : 2;

extern "C" __global__ void __launch_bounds__(THREADS, SIZE > 16 ? BLOCKS : 0) forward(const Arguments a) {
    run<false, FORWARD_DEPTH>(a);
}
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) backward(const Arguments a) {
    run<true, BACKWARD_DEPTH>(a);
}
