// Watches every memory access that -fsanitize=thread reports, for overruns and for races.
//
// Two threads may touch a byte, one of them writing, only if a barrier of their block lies between, or
// if the first has since called __threadfence and its block has then made an atomic operation. A read
// from another block must also bypass the L1 cache.
#include <stdlib.h>

#include "scheduler.h"

namespace {

struct Access {
    unsigned thread, time;  // in the grid; 0 for "never"
};

struct History {
    Access write, reads[2];  // the last two threads to read
};

struct Region {
    char *begin, *end;
    History* bytes;
    enum { GLOBAL, SHARED, PRIVATE } kind;
};

constexpr int MOST_REGIONS = 4096;
Region regions[MOST_REGIONS], *recent = regions;
int region_count;

struct Fence {
    unsigned latest, announced;  // a thread's last, and its last before an atomic operation of its block
};

unsigned now, last_barrier, block_threads;
Fence* fences;

bool ordered(const Region& region, Access earlier, unsigned thread) {
    if (!earlier.time || earlier.thread == thread) return true;
    if (region.kind == Region::SHARED || earlier.thread / block_threads == thread / block_threads)
        return earlier.time < last_barrier;
    return earlier.time < fences[earlier.thread].announced;
}

Region& region_of(char* address, unsigned long size) {
    if (recent->begin <= address && address + size <= recent->end) return *recent;
    for (recent = regions; recent < regions + region_count; ++recent)
        if (recent->begin <= address && address + size <= recent->end) return *recent;
    recent = regions;
    emulator::fail("%lu bytes at %p are outside every tensor", size, address);
}

void watch(void* at, unsigned long size, bool writes, bool bypasses_cache = false) {
    if (!region_count) return;
    Region& region = region_of(static_cast<char*>(at), size);
    if (region.kind == Region::PRIVATE) return;
    if (!region.bytes)
        region.bytes = static_cast<History*>(calloc(region.end - region.begin, sizeof(History)));
    const Access access{emulator::thread_in_grid(), ++now};
    History* first = region.bytes + (static_cast<char*>(at) - region.begin);
    for (History* byte = first; byte < first + size; ++byte) {
        const Access earlier[] = {byte->write, byte->reads[0], byte->reads[1]};
        for (int i = 0; i < (writes ? 3 : 1); ++i)
            if (!ordered(region, earlier[i], access.thread))
                emulator::fail("race in %s memory with thread %u of the grid",
                               region.kind == Region::SHARED ? "shared" : "global", earlier[i].thread);
        if (!writes && !bypasses_cache && region.kind == Region::GLOBAL && byte->write.time &&
            byte->write.thread / block_threads != access.thread / block_threads)
            emulator::fail("another block's write is read through the L1 cache");
        if (!writes && byte->reads[0].thread != access.thread) byte->reads[1] = byte->reads[0];
        (writes ? byte->write : byte->reads[0]) = access;
    }
}

}  // namespace

extern "C" void allow(char* begin, char* end, int kind) {
    if (region_count == MOST_REGIONS) abort();
    regions[region_count++] = {begin, end, nullptr, decltype(Region::kind)(kind)};
}

void emulator::begin_watch(unsigned blocks, unsigned threads) {
    now = 0, block_threads = threads;
    if (region_count) fences = static_cast<Fence*>(calloc(size_t(blocks) * threads, sizeof(Fence)));
}

void emulator::end_watch() {
    while (region_count) free(regions[--region_count].bytes);
    free(fences);
    fences = nullptr, recent = regions;
}

void emulator::note_barrier() { last_barrier = ++now; }

void emulator::fence() {
    if (fences) fences[thread_in_grid()].latest = ++now;
}

void emulator::note_uncached_read(const void* at, unsigned long size) {
    watch(const_cast<void*>(at), size, false, true);
}

void emulator::note_atomic(void* at, unsigned long size) {
    if (!region_count) return;
    region_of(static_cast<char*>(at), size);
    Fence* block = fences + thread_in_grid() / block_threads * block_threads;
    for (Fence* fence = block; fence < block + block_threads; ++fence) fence->announced = fence->latest;
}

#define HOOKS(size) \
    extern "C" void __tsan_read##size(void* at) { watch(at, size, false); } \
    extern "C" void __tsan_write##size(void* at) { watch(at, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __tsan_read_range(void* at, unsigned long size) { watch(at, size, false); }
extern "C" void __tsan_write_range(void* at, unsigned long size) { watch(at, size, true); }
extern "C" void __tsan_init() {}
