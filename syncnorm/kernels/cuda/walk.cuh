// How a thread moves through a tensor in aligned packets. geometry.py plans it.
//
// COLUMNS: the tensor is rows of `pitch` elements. A block takes a strip of columns, threadIdx.x picks
//   a packet of the strip and threadIdx.y a row. Each lane of a thread stays in one channel.
// Otherwise: threadIdx.y picks a channel, and the threads along x stride over that channel's planes.
//   They are RAGGED if they may start and end inside a packet.
//
// Either way a block's columns or channels are its "cells", and the blocks along y share them.

using Element = ELEMENT;
using real = Real<Element>;
using Pack = Packet<Element, LANES>;

// ANY_SIZE has 64-bit offsets and lets the tensor end inside a packet. That doubles the integer work,
// which is the scarcest kind, so other tensors do without.
#if ANY_SIZE
using Offset = unsigned long long;
using Distance = i64;
#else
using Offset = unsigned;
using Distance = int;
#endif

constexpr unsigned ALL_LANES = (1u << LANES) - 1;

enum Pass { SUMS, OUTPUTS };

__device__ __forceinline__ int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int cells_in_block() { return COLUMNS ? blockDim.x * LANES : blockDim.y; }
__device__ __forceinline__ Offset first_cell() { return Offset(blockIdx.x) * cells_in_block(); }
// Of the block's cells, the one that this thread's `lane` belongs to.
__device__ __forceinline__ int cell_of(int lane) {
    return COLUMNS ? threadIdx.x * LANES + lane : threadIdx.y;
}

__device__ inline Offset channel_of(const Geometry& g, Offset cell) {
    return (COLUMNS ? cell / Offset(g.inner) : cell) % Offset(g.channels);
}

// A bit for each of the first `count` lanes.
__device__ __forceinline__ unsigned lanes_before(Distance count) {
    return (1u << int(max(min(count, Distance(LANES)), Distance(0)))) - 1;
}

struct Place {
    Offset at;       // of the packet's first element
    unsigned lanes;  // those that this thread is to handle; none once it has run out of rows
    unsigned own;    // those in this thread's plane. Later ones belong to the next channel.
};

template <Pass pass> struct Walk {
    Offset row, along;
    Offset limit;  // rows before the first wrap round, and so are past this too

    __device__ __forceinline__ explicit Walk(const Geometry& g) {
        const Offset cell = first_cell() + cell_of(0), span = g.span;
        if (COLUMNS) {
            row = g.start + (blockIdx.y * blockDim.y + threadIdx.y) * g.row_step + cell;
            along = 0;
        } else {
            const Offset ahead = (blockIdx.y * blockDim.x + threadIdx.x) * LANES;
            row = g.start + ahead / span * g.row_step + cell * g.inner;
            along = ahead % span;
        }
        limit = cell < (COLUMNS ? g.pitch : g.channels) ? g.size : 0;
    }

    __device__ __forceinline__ Place next(const Geometry& g) {
        Place place{row + along, ALL_LANES, ALL_LANES};
        const Offset end = row + Offset(g.inner);
        if (RAGGED && pass == SUMS) {
            place.at = row / LANES * LANES + along;
            place.lanes = lanes_before(end - place.at) & ALL_LANES << (along ? 0 : row % LANES);
        } else if (RAGGED) {
            // Whole chunks, so that every store is a full packet and every gate byte has one writer.
            place.at = (row + CHUNK - 1) / CHUNK * CHUNK + along;
            place.own = lanes_before(end - place.at);
            if (place.at / CHUNK * CHUNK >= end) place.lanes = 0;
        }
        if (ANY_SIZE && (COLUMNS || pass == OUTPUTS)) place.lanes &= lanes_before(g.size - place.at);
        if (row >= limit) place.lanes = 0;

        row += Offset(g.step);
        if (!COLUMNS && (along += Offset(g.step_along)) >= Offset(g.span)) along -= g.span, row += g.row_step;
        return place;
    }
};
