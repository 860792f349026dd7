// Adds up a pair of sums per channel, in an order that the geometry alone decides.

// A thread keeps a pair of sums for each channel that it meets.
constexpr int STRANDS = COLUMNS ? LANES : 1;
__device__ __forceinline__ int strand_of(int lane) { return COLUMNS ? lane : 0; }

// Sums are `real` for this many elements at a time, and float64 beyond.
constexpr int RUN = 32, ROUNDS_PER_RUN = RUN * STRANDS / (DEPTH * LANES);

__device__ __forceinline__ void operator+=(double2& sum, double2 term) { sum.x += term.x, sum.y += term.y; }

// The float64 sums wait in shared memory, which leaves the registers to the loads.
__shared__ double2 thread_sums[STRANDS][THREADS];

// A `Run` takes scaled samples with add(), and gives each strand's unscaled float64 sums with fold().
// Strands that overflowed are summed a second time, at a scale where no finite float32 can.
template <class Run>
__device__ __forceinline__ void add_run(const Geometry& g, const Inputs& inputs, Walk<SUMS>& walk, int rounds,
                                        const Run& empty) {
    const Walk<SUMS> start = walk;
    bool again = false;
#pragma unroll 1
    for (unsigned due = (1u << STRANDS) - 1; due; again = true) {
        Run run = empty;
        walk = start;
#pragma unroll 1
        for (int left = rounds; left > 0; --left)
            inputs.round(g, walk, [&](Sample& sample) { run.add(sample, again ? real(0x1p-68) : real(1)); });
#pragma unroll
        for (int strand = 0; strand < STRANDS; ++strand) {
            if (!(due >> strand & 1) || (!again && run.overflowed(strand))) continue;
            thread_sums[strand][thread_in_block()] += run.fold(strand, again ? 0x1p68 : 1);
            due &= ~(1u << strand);
        }
    }
}

// Thread t gets the sum for the block's cell t.
__device__ __forceinline__ double2 add_threads() {
    const int thread = thread_in_block();
    const int member = COLUMNS ? threadIdx.y : threadIdx.x, stride = COLUMNS ? blockDim.x : 1;
    for (int left = COLUMNS ? blockDim.y : blockDim.x; left > 1; left = (left + 1) / 2) {
        __syncthreads();
        if (member < left / 2)
            for (int strand = 0; strand < STRANDS; ++strand)
                thread_sums[strand][thread] += thread_sums[strand][thread + (left + 1) / 2 * stride];
    }
    __syncthreads();
    if (thread >= cells_in_block()) return {};
    return COLUMNS ? thread_sums[thread % STRANDS][thread / STRANDS] : thread_sums[0][thread * blockDim.x];
}

// Adds the blocks that share these cells, FAN_IN at a time, each batch by the one that finishes last.
// True in the block that ends up with the total. `partial` is this thread's cell in row 0, or null.
__device__ __forceinline__ bool add_blocks(double2& sum, double2* partial, unsigned* tickets) {
    const i64 row_length = i64(gridDim.x) * cells_in_block();
    const int splits = gridDim.y, batches = (splits + FAN_IN - 1) / FAN_IN;
    int row = blockIdx.y;
    for (int gap = 1; gap < splits; gap *= FAN_IN, tickets += gridDim.x * batches) {
        if (partial) partial[row * row_length] = sum;
        const int batch = row / (gap * FAN_IN);
        row = batch * gap * FAN_IN;
        const int members = min((splits - row + gap - 1) / gap, FAN_IN);
        if (!is_last_block(tickets + blockIdx.x * batches + batch, members)) return false;
        if (!partial) continue;
        sum = {};
#pragma unroll 8
        for (int member = 0; member < members; ++member)
            sum += __ldcg(partial + (row + member * gap) * row_length);
    }
    return true;
}

// One thread in the grid calls `finish(channel, sums)` for each channel. Starts with a barrier.
template <class Run, class Finish>
__device__ __forceinline__ void reduce(const Geometry& g, const Inputs& inputs, double2* partials,
                                       unsigned* tickets, Run empty, Finish finish) {
    const int thread = thread_in_block();
    Walk<SUMS> walk(g);
    for (int strand = 0; strand < STRANDS; ++strand) thread_sums[strand][thread] = {};
    __syncthreads();

    for (Distance left = g.rounds; left > 0; left -= ROUNDS_PER_RUN)
        add_run(g, inputs, walk, min(left, Distance(ROUNDS_PER_RUN)), empty);

    double2 sum = add_threads();
    const i64 cell = first_cell() + thread;
    const bool has_cell = thread < cells_in_block() && cell < (COLUMNS ? g.pitch : g.channels);
    if (!add_blocks(sum, has_cell ? partials + cell : nullptr, tickets + 1)) return;
    if (!COLUMNS || g.pitch == g.channels) {
        if (has_cell) finish(cell, sum);
        return;
    }

    // Each channel has several columns, which may lie in other blocks' strips.
    if (has_cell) partials[cell] = sum;
    if (!is_last_block(tickets, gridDim.x)) return;
    const i64 plain_pitch = g.channels * g.inner;
    const int joined = g.pitch / plain_pitch;
    for (i64 channel = thread; channel < g.channels; channel += blockDim.x * blockDim.y) {
        sum = {};
        for (i64 first = channel * g.inner; first < (channel + 1) * g.inner; ++first)
#pragma unroll 8
            for (int row = 0; row < joined; ++row) sum += __ldcg(partials + first + row * plain_pitch);
        finish(channel, sum);
    }
}
