// Spreads a mask over the channels, so that reading it takes no division.

// `mask` is (outer, inner) booleans, of which `count` are true and `first` is the earliest.
extern "C" __global__ void pack_mask(const Mask call) {
    MaskHeader* header = pointer<MaskHeader>(call.header);
    const unsigned char* mask = pointer<unsigned char>(call.mask);
    const i64 *count = pointer<i64>(call.count), *first = pointer<i64>(call.first);
    const i64 outer = call.outer, channels = call.channels, inner = call.inner;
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
