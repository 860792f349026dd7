// What the emulated kernels and the scheduler know of each other.
#pragma once

struct dim3 {
    unsigned x, y, z;
};

#pragma GCC visibility push(default)
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
extern char* dynamic_shared;

// Ends the launch, which then raises in Python.
[[noreturn]] void fail(const char* format, ...);
// Waits for the whole block, and returns how many of its threads voted true.
int barrier(const char* file, int line, bool vote);
// Waits for the lanes in `mask`, and returns the value that each of them gave.
const unsigned long long* exchange(unsigned mask, unsigned long long value);
}  // namespace emulator
#pragma GCC visibility pop
