// Spreads a mask over the channels, so that reading it takes no division.

// `mask` is (outer, inner) booleans, of which `count` are true and `first` is the earliest.
extern "C" __global__ void pack_mask(MaskHeader* header, const unsigned char* mask, const i64* count,
                                     const i64* first, i64 outer, i64 channels, i64 inner) {
    const i64 chunk = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (chunk == 0) *header = {*count, *first / inner * channels * inner + *first % inner};

    const i64 plane = chunk * 8 / inner;
    i64 row = plane / channels, channel = plane % channels, position = chunk * 8 % inner;
    if (row >= outer) return;
    unsigned bits = 0;
    for (int lane = 0; lane < 8 && row < outer; ++lane) {
        bits |= (mask[row * inner + position] != 0) << lane;
        if (++position < inner) continue;
        position = 0;
        if (++channel == channels) channel = 0, ++row;
    }
    reinterpret_cast<unsigned char*>(header + 1)[chunk] = bits;
}
