// What the emulated kernels, the scheduler and the checker know of each other.
#pragma once

struct dim3 {
    unsigned x, y, z;
};

#pragma GCC visibility push(default)
namespace emulator {
struct Builtins {
    dim3 thread, block, block_shape, grid_shape;
    char* dynamic_shared;
};
extern Builtins builtins;

// Ends the launch, which then raises in Python.
[[noreturn]] void fail(const char* format, ...);
// Waits for the whole block, and returns how many of its threads voted true.
int barrier(const char* file, int line, bool vote);
// Waits for the lanes in `mask`, and returns the value that each of them gave.
const unsigned long long* exchange(unsigned mask, unsigned long long value);
unsigned thread_in_grid();

// checker.cpp
void begin_watch(unsigned blocks, unsigned threads);
void end_watch();
void note_barrier();
void fence();
void note_uncached_read(const void* at, unsigned long size);
void note_atomic(void* at, unsigned long size);
}  // namespace emulator
extern "C" void allow(char* begin, char* end, int kind);
#pragma GCC visibility pop

#define threadIdx emulator::builtins.thread
#define blockIdx emulator::builtins.block
#define blockDim emulator::builtins.block_shape
#define gridDim emulator::builtins.grid_shape
