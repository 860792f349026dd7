// Loads and stores along a walk.

// One packet of everything that a kernel reads. Bit l of each word is about lane l.
struct Sample : Place {
    real x[LANES], other[LANES], residual[LANES];
    unsigned keep;    // the `lanes` that the mask lets through
    unsigned closed;  // the stored gates
};

// The elements after a tensor's last whole packet. They move a byte at a time, so as not to pass its end.
struct Tail {
    unsigned long long low, high;

    __device__ __forceinline__ static bool is_at(const Geometry& g, const Place& place) {
        return ANY_SIZE && place.at == Offset(g.size) / LANES * LANES;
    }

    __device__ __forceinline__ static Pack load(const Geometry& g, i64 tensor) {
        Tail tail{};
#pragma unroll 1
        for (int byte = 1; tensor && byte <= Offset(g.size) % LANES * sizeof(Element); ++byte) {
            const unsigned char next = pointer<unsigned char>(tensor)[g.size * sizeof(Element) - byte];
            tail = {tail.low << 8 | next, tail.high << 8 | tail.low >> 56};
        }
        Pack packet;
        memcpy(&packet, &tail, sizeof packet);
        return packet;
    }

    __device__ __forceinline__ static void store(const Geometry& g, i64 tensor, Pack packet) {
        Tail tail{};
        memcpy(&tail, &packet, sizeof packet);
#pragma unroll 1
        for (int byte = Offset(g.size) % LANES * sizeof(Element); byte > 0; --byte) {
            pointer<unsigned char>(tensor)[g.size * sizeof(Element) - byte] = tail.low;
            tail = {tail.low >> 8 | tail.high << 56, tail.high >> 8};
        }
    }
};

__device__ __forceinline__ void load_packets(const Geometry& g, i64 tensor, const Place* places, Pack* to) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
        if (places[i].lanes && !Tail::is_at(g, places[i]))
            to[i] = Pack::load(pointer<Element>(tensor) + places[i].at);
}

__device__ __forceinline__ void load_bits(i64 bits, const Place* places, unsigned* to) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
        if (places[i].lanes) to[i] = pointer<unsigned char>(bits)[places[i].at / CHUNK];
}

// The addresses that a kernel reads, each of which may be 0. `other` is dy, or in forward the residual.
struct Inputs {
    i64 x, other, mask, gates, residual;
    bool skips_x = false;

    // Asks for the next DEPTH packets, and only then hands each to `use`. Every thread of the block
    // makes every call, those that have run out with no lanes.
    template <Pass pass, class Use>
    __device__ __forceinline__ void round(const Geometry& g, Walk<pass>& walk, Use use) const {
        Place places[DEPTH];
        Pack xs[DEPTH] = {}, others[DEPTH] = {}, residuals[DEPTH] = {};
        unsigned masks[DEPTH] = {}, closed[DEPTH] = {};
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) places[i] = walk.next(g);
        // Each behind a branch: the compiler would otherwise start on one load before issuing the next.
        if (x && !skips_x) load_packets(g, x, places, xs);
        if (other) load_packets(g, other, places, others);
        if (residual) load_packets(g, residual, places, residuals);
        if (mask) load_bits(mask + sizeof(MaskHeader), places, masks);
        if (gates) load_bits(gates, places, closed);
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            Sample sample{places[i]};
            if (sample.lanes && Tail::is_at(g, sample)) {
                xs[i] = Tail::load(g, x), others[i] = Tail::load(g, other);
                residuals[i] = Tail::load(g, residual);
            }
            xs[i].unpack(sample.x);
            others[i].unpack(sample.other);
            residuals[i].unpack(sample.residual);
            const int shift = LANES < CHUNK ? sample.at % CHUNK : 0;
            sample.keep = mask ? sample.lanes & masks[i] >> shift : sample.lanes;
            sample.closed = closed[i] >> shift;
            use(sample);
        }
    }
};

__device__ __forceinline__ void store(const Geometry& g, i64 tensor, const Place& place,
                                      const real (&values)[LANES]) {
    if (!place.lanes) return;
    const Pack packet = Pack::of(values);
    if (Tail::is_at(g, place)) Tail::store(g, tensor, packet);
    else pointer<Pack>(tensor)[place.at / LANES] = packet;  // indexed by element, NVRTC may split it
}

// Where a packet is less than a chunk, neighbouring threads hold the rest of its byte.
__device__ __forceinline__ void store_bits(i64 bits, const Place& place, unsigned lanes) {
    lanes &= place.lanes;
#pragma unroll
    for (int held = LANES; held < CHUNK; held *= 2)
        lanes |= __shfl_xor_sync(WHOLE_WARP, lanes, held / LANES) << held;
    if (place.lanes && place.at % CHUNK == 0) pointer<unsigned char>(bits)[place.at / CHUNK] = lanes;
}
