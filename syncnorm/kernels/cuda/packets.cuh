// Loads and stores along a walk.

// One packet of everything that a kernel reads. Bit l of each word is about lane l.
struct Sample : Place {
    real x[LANES], other[LANES];
    unsigned keep;    // the `lanes` that the mask lets through
    unsigned closed;  // the stored gates
};

// The addresses that a kernel reads. All but `x` may be 0.
struct Inputs {
    i64 x, other, mask, gates;
    bool skips_x = false;

    // Asks for the next DEPTH packets, and only then hands each to `use`. Every thread of the block
    // makes every call, those that have run out with no lanes.
    template <Pass pass, class Use>
    __device__ __forceinline__ void round(const Geometry& g, Walk<pass>& walk, Use use) const {
        Place places[DEPTH];
        Pack xs[DEPTH] = {}, others[DEPTH] = {};
        unsigned masks[DEPTH] = {}, closed[DEPTH] = {};
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) places[i] = walk.next(g);
        if (!skips_x) load_packets(g, x, places, xs);
        if (other) load_packets(g, other, places, others);
        if (mask) load_bits(mask + sizeof(MaskHeader), places, masks);
        if (gates) load_bits(gates, places, closed);
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            Sample sample{places[i]};
            if (sample.lanes && is_cut_short(g, sample)) xs[i] = load_tail(g, skips_x ? 0 : x), others[i] = load_tail(g, other);
            xs[i].unpack(sample.x);
            others[i].unpack(sample.other);
            const int shift = LANES < CHUNK ? sample.at % CHUNK : 0;
            sample.keep = mask ? sample.lanes & masks[i] >> shift : sample.lanes;
            sample.closed = closed[i] >> shift;
            use(sample);
        }
    }

    __device__ __forceinline__ static bool is_cut_short(const Geometry& g, const Place& place) {
        return ANY_SIZE && place.at == Offset(g.size) / LANES * LANES;
    }

    __device__ __forceinline__ static void load_packets(const Geometry& g, i64 tensor, const Place* places, Pack* to) {
#pragma unroll
        for (int i = 0; i < DEPTH; ++i)
            if (places[i].lanes && !is_cut_short(g, places[i])) to[i] = Pack::load(pointer<Element>(tensor) + places[i].at);
    }

    __device__ __forceinline__ static void load_bits(i64 bits, const Place* places, unsigned* to) {
#pragma unroll
        for (int i = 0; i < DEPTH; ++i)
            if (places[i].lanes) to[i] = pointer<unsigned char>(bits)[places[i].at / CHUNK];
    }

    // The elements after the last whole packet, a byte at a time so as not to pass the tensor's end.
    __device__ __forceinline__ static Pack load_tail(const Geometry& g, i64 tensor) {
        unsigned long long halves[2] = {};
#pragma unroll 1
        for (int byte = 1; tensor && byte <= Offset(g.size) % LANES * sizeof(Element); ++byte) {
            halves[1] = halves[1] << 8 | halves[0] >> 56;
            halves[0] = halves[0] << 8 | pointer<unsigned char>(tensor)[g.size * sizeof(Element) - byte];
        }
        Pack packet;
        memcpy(&packet, halves, sizeof packet);
        return packet;
    }
};

__device__ __forceinline__ void store(i64 tensor, const Place& place, const real (&values)[LANES]) {
    Element* to = pointer<Element>(tensor) + place.at;
    if (place.lanes == ALL_LANES) {
        Pack::of(values).store(to);
    } else if (ANY_SIZE && place.lanes) {
#pragma unroll
        for (int lane = 0; lane < LANES - 1; ++lane)
            if (place.lanes >> lane & 1) to[lane] = narrow<Element>(values[lane]);
    }
}

// Where a packet is less than a chunk, neighbouring threads hold the rest of its byte.
__device__ __forceinline__ void store_bits(i64 bits, const Place& place, unsigned lanes) {
    lanes &= place.lanes;
#pragma unroll
    for (int held = LANES; held < CHUNK; held *= 2) lanes |= __shfl_xor_sync(WHOLE_WARP, lanes, held / LANES) << held;
    if (place.lanes && place.at % CHUNK == 0) pointer<unsigned char>(bits)[place.at / CHUNK] = lanes;
}
