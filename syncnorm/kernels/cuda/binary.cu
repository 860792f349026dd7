// Binary weights; syncnorm/kernels/binary.py gives the formulas. A block takes one filter, so only
// the first of its passes over it goes to memory.
//
// Macros: WEIGHT and RESULT, the two dtypes.

using u64 = unsigned long long;

// The sum over a block of whole warps, in a fixed order, given to all its threads.
__device__ inline double block_total(double value) {
    __shared__ double warps[32];
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    if (blockDim.x == 32) return value;
    __syncthreads();  // the last total may still be being read
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    double total = 0;
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total += warps[warp];
    return total;
}

// Calls visit(index, weight) for this thread's part of a filter, with several loads in flight.
template <class Visit> __device__ __forceinline__ void walk(const WEIGHT* filter, i64 size, Visit visit) {
    constexpr int BATCH = 8;
#pragma unroll 1
    for (i64 start = threadIdx.x; start < size; start += BATCH * blockDim.x) {
        WEIGHT loaded[BATCH];
#pragma unroll
        for (int slot = 0; slot < BATCH; ++slot) loaded[slot] = filter[min(start + slot * blockDim.x, size - 1)];
#pragma unroll
        for (int slot = 0; slot < BATCH; ++slot) {
            i64 index = start + slot * blockDim.x;
            if (index < size) visit(index, widen(loaded[slot]));
        }
    }
}

// The mean over a filter of term(|w|).
template <class Term> __device__ __forceinline__ double mean_of(const WEIGHT* filter, i64 size, Term term) {
    double total = 0;
    walk(filter, size, [&](i64, double weight) { total += term(fabs(weight)); });
    return block_total(total) / size;
}

__device__ __forceinline__ double scale_of(const WEIGHT* filter, i64 size) {
    double scale = mean_of(filter, size, [](double magnitude) { return magnitude; });
    if (sizeof(WEIGHT) == 8) scale += mean_of(filter, size, [=](double magnitude) { return magnitude - scale; });
    return scale;
}

// By its bits, since a comparison would take a subnormal for zero.
__device__ __forceinline__ bool is_negative(float weight) { return __float_as_uint(weight) > 0x80000000u; }
__device__ __forceinline__ bool is_negative(double weight) { return weight < 0; }

__device__ inline u64 mix(u64 bits) {
    bits += 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return bits ^ bits >> 31;
}

__device__ inline u64 top_bits(WEIGHT weight) { return __float_as_uint(float(widen(weight))) >> 16; }

__device__ inline i64 keys_reaching(const Quantize& call, i64 value) {
    const i64* keys = pointer<const i64>(call.keys);
    i64 count = 0;
    for (i64 index = threadIdx.x; index < call.filters; index += blockDim.x) count += keys[index] >= value;
    return i64(block_total(count));
}

extern "C" __global__ void score_filters(Quantize call) {
    const i64 index = blockIdx.x;
    const WEIGHT* filter = pointer<const WEIGHT>(call.weight) + index * call.size;
    const double scale = scale_of(filter, call.size);
    const double error = mean_of(filter, call.size, [=](double magnitude) { return fabs(magnitude - scale); });
    if (threadIdx.x) return;
    double score = error / scale > 0 ? error / scale : 0;
    if (call.step >= 0) {
        u64 salt = top_bits(filter[0]) << 16 | top_bits(filter[call.size - 1]);
        u64 bits = mix(mix(mix(mix(call.seed) + call.step) + index) + salt);
        score /= -log(((bits >> 12) + 0.5) * 0x1p-52);
    }
    pointer<i64>(call.keys)[index] = (__double_as_longlong(score) & ~call.index_mask) | (call.filters - index);
}

// One block. Puts after the keys a value that exactly `kept` of them reach, found one bit at a time.
extern "C" __global__ void __launch_bounds__(1024) find_cutoff(Quantize call) {
    i64 cutoff = 0;
    for (int bit = 62; bit >= 0; --bit) {
        const i64 trial = cutoff | 1ll << bit, reached = keys_reaching(call, trial);
        if (reached >= call.kept) cutoff = trial;
        if (reached == call.kept) break;
    }
    if (threadIdx.x == 0) pointer<i64>(call.keys)[call.filters] = cutoff;
}

struct Write : Quantize, Ranking {};

extern "C" __global__ void write_filters(Write call) {
    const i64 index = blockIdx.x;
    const WEIGHT* filter = pointer<const WEIGHT>(call.weight) + index * call.size;
    RESULT* result = pointer<RESULT>(call.result) + index * call.size;
    bool real = call.kept > 0;
    if (call.keys) {
        const i64* keys = pointer<const i64>(call.keys);
        real = call.has_cutoff ? keys[index] >= keys[call.filters]
                               : keys_reaching(call, keys[index]) <= call.kept;
    }
    const Real<WEIGHT> scale = real ? 0 : widen(narrow<WEIGHT>(scale_of(filter, call.size)));
    walk(filter, call.size, [&](i64 at, Real<WEIGHT> weight) {
        result[at] = narrow<RESULT>(real ? weight : is_negative(weight) ? -scale : scale);
    });
}
