// Spreads a mask over the channels, so that reading it takes no division.
//
// `mask` is (outer, inner) booleans. `header` has the layout of mask.cuh, and starts at 0.

using u64 = unsigned long long;

// The first launch leaves a bit for each boolean in `positions`, and fills in the header.
extern "C" __global__ void pack_positions(const Mask call) {
    const i64 length = call.outer * call.inner, stride = i64(gridDim.x) * blockDim.x;
    const int member = threadIdx.x % 32;
    i64 count = 0, kept = 0;
    for (i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x; at - member < length; at += stride) {
        const unsigned bits = __ballot_sync(WHOLE_WARP, at < length && pointer<unsigned char>(call.mask)[at]);
        if (member == 0) pointer<unsigned>(call.positions)[at / 32] = bits;
        if (bits) count += __popc(bits), kept = at + __ffs(bits) - 1;
    }
    if (member != 0 || count == 0) return;
    MaskHeader* header = pointer<MaskHeader>(call.header);
    atomicAdd(reinterpret_cast<u64*>(&header->count), u64(count));
    atomicMax(&header->example, kept / call.inner * call.channels * call.inner + kept % call.inner);
}

// In the second, each thread makes the bits of 64 elements, a run at a time. A run is a plane, whose bits
// are copied. Where planes have one element it is a row, all of which has the same bit.
extern "C" __global__ void spread_positions(const Mask call) {
    const bool copies = call.inner > 1;
    const i64 length = copies ? call.inner : call.channels, runs_in_row = copies ? call.channels : 1;
    const i64 word = i64(blockIdx.x) * blockDim.x + threadIdx.x, first_run = word * 64 / length;
    i64 row = first_run / runs_in_row, run = first_run - row * runs_in_row;
    if (row >= call.outer) return;

    u64 bits = 0;
    for (i64 filled = 0, along = word * 64 - first_run * length; filled < 64 && row < call.outer; along = 0) {
        const u64 position = copies ? row * length + along : row;
        const u64* from = pointer<u64>(call.positions) + position / 64;
        const u64 next = from[0] >> position % 64 | from[1] << 1 << (63 - position % 64);
        bits &= ~(~0ull << filled);  // what the last run wrote past its end
        bits |= (copies ? next : -(next & 1)) << filled;
        filled += length - along;
        if (++run == runs_in_row) run = 0, ++row;
    }
    reinterpret_cast<u64*>(pointer<MaskHeader>(call.header) + 1)[word] = bits;
}
