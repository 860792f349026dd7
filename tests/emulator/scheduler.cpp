// Runs a grid on one host thread: blocks in turn, and each thread of a block as a fiber.
#include "scheduler.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 64 << 10, DYNAMIC_BYTES = 48 << 10;
enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };
enum Order { ASCENDING, DESCENDING };  // any other value seeds a shuffle

struct Fiber {
    jmp_buf resume;
    bool started;
    State state;
    dim3 index;
    unsigned mask;
    unsigned long long offered, received[32];
};

Fiber fibers[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES], dynamic_memory[DYNAMIC_BYTES];
unsigned current_block;
int threads, current, waiting, votes, result, barrier_line;
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
char message[512];
unsigned long long order, random_state;

// ucontext only starts a fiber: it makes a system call at each switch, and _longjmp does not.
void suspend(State state) {
    fibers[current].state = state;
    if (!_setjmp(fibers[current].resume)) _longjmp(scheduler, 1);
}

void live() {
    for (;;) {
        kernel(arguments);
        suspend(DONE);
    }
}

void resume(int thread) {
    current = thread;
    threadIdx = fibers[thread].index;
    if (_setjmp(scheduler)) return;
    if (fibers[thread].started) _longjmp(fibers[thread].resume, 1);
    fibers[thread].started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES - 64u * (thread % 64)};  // spread over cache sets
    makecontext(&context, live, 0);
    setcontext(&context);
}

void arrange(unsigned* items, unsigned count) {
    for (unsigned i = 0; i < count; ++i) items[i] = order == DESCENDING ? count - 1 - i : i;
    for (unsigned i = count; order > DESCENDING && i > 1; --i) {
        random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
        unsigned other = (random_state >> 32) * i >> 32, kept = items[i - 1];
        items[i - 1] = items[other];
        items[other] = kept;
    }
}

dim3 unflatten(unsigned index, dim3 shape) {
    return {index % shape.x, index / shape.x % shape.y, index / shape.x / shape.y};
}

void run_block() {
    unsigned turns[MOST_THREADS];
    arrange(turns, threads);
    emulator::note_barrier();
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = READY;
    waiting = votes = 0;
    for (bool moved = true; moved;) {
        moved = false;
        for (int turn = 0; turn < threads && !*message; ++turn)
            if (fibers[turns[turn]].state == READY) resume(turns[turn]), moved = true;
        if (waiting < threads) continue;
        for (int thread = 0; thread < threads; ++thread) fibers[thread].state = READY;
        emulator::note_barrier();
        result = votes;
        waiting = votes = 0;
    }
    for (int thread = 0; thread < threads && !*message; ++thread)
        if (fibers[thread].state != DONE)
            snprintf(message, sizeof message, "divergence: thread %d waits at %s for threads that never come",
                     thread, fibers[thread].state == AT_BARRIER ? "a barrier" : "a warp exchange");
}

}  // namespace

emulator::Builtins emulator::builtins{.dynamic_shared = dynamic_memory};

unsigned emulator::thread_in_grid() { return current_block * threads + current; }

void emulator::fail(const char* format, ...) {
    va_list values;
    va_start(values, format);
    int length = vsnprintf(message, sizeof message / 2, format, values);
    va_end(values);
    snprintf(message + length, sizeof message / 2, " (block %u, thread %d)", blockIdx.x, current);
    _longjmp(scheduler, 1);
}

int emulator::barrier(const char* file, int line, bool vote) {
    if (waiting++ && line != barrier_line)
        fail("divergence: threads wait at different barriers, %s:%d and line %d", file, line, barrier_line);
    barrier_line = line;
    votes += vote;
    suspend(AT_BARRIER);
    return result;
}

const unsigned long long* emulator::exchange(unsigned mask, unsigned long long value) {
    Fiber *self = fibers + current, *warp = fibers + current / 32 * 32;
    int present = threads - current / 32 * 32;
    if (present < 32) mask &= (1u << present) - 1;
    if (!(mask >> current % 32 & 1)) fail("a thread is missing from its own warp mask");
    self->state = AT_EXCHANGE, self->mask = mask, self->offered = value;
    unsigned long long values[32];
    for (int lane = 0; lane < 32; ++lane) {
        bool member = mask >> lane & 1;
        if (member && (warp[lane].state != AT_EXCHANGE || warp[lane].mask != mask)) {
            suspend(AT_EXCHANGE);
            return self->received;
        }
        values[lane] = member ? warp[lane].offered : ~0ull;
    }
    for (int lane = 0; lane < 32; ++lane)
        if (mask >> lane & 1) memcpy(warp[lane].received, values, sizeof values), warp[lane].state = READY;
    return self->received;
}

// Turns the checker on for the next launch, and tells it of the memory that is not a tensor.
extern "C" void allow_own_memory(char** bounds, int dynamic_bytes) {
    constexpr int SHARED = 1, PRIVATE = 2;
    allow(stacks[0], stacks[0] + sizeof stacks, PRIVATE);
    allow((char*)&emulator::builtins, (char*)(&emulator::builtins + 1), PRIVATE);
    allow(bounds[0], bounds[1], SHARED);
    allow(dynamic_memory, dynamic_memory + dynamic_bytes, SHARED);
    allow((char*)fibers, (char*)(fibers + MOST_THREADS), PRIVATE);
    allow(bounds[2], bounds[0], PRIVATE);  // the kernel's constants
}

// Returns what went wrong, or an empty string. `shared` bounds the kernel's static shared memory.
extern "C" const char* launch(void (*entry)(void**), void** packed, const dim3* shape, char** shared,
                              int dynamic_bytes, unsigned long long chosen_order) {
    kernel = entry, arguments = packed, gridDim = shape[0], blockDim = shape[1];
    order = random_state = chosen_order;
    *message = 0;
    threads = blockDim.x * blockDim.y * blockDim.z;
    for (int thread = 0; thread < threads; ++thread) fibers[thread].index = unflatten(thread, blockDim);
    unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
    unsigned* turns = static_cast<unsigned*>(malloc(blocks * sizeof(unsigned)));
    arrange(turns, blocks);
    emulator::begin_watch(blocks, threads);
    for (unsigned turn = 0; turn < blocks && !*message; ++turn) {
        blockIdx = unflatten(current_block = turns[turn], gridDim);
        memset(shared[0], 0xff, shared[1] - shared[0]);  // NaN in every floating type
        memset(dynamic_memory, 0xff, dynamic_bytes);
        run_block();
    }
    free(turns);
    emulator::end_watch();
    if (*message)
        for (Fiber& fiber : fibers) fiber.started = false;
    return message;
}

// The compiler's -fsanitize checks report here, in place of libubsan.
struct Place {
    const char* file;
    unsigned line;
};
#define REPORT(check, text) \
    extern "C" void __ubsan_handle_##check(Place* at) { \
        emulator::fail(text " at %s:%u", at->file, at->line); \
    }
REPORT(type_mismatch_v1, "misaligned or null access")
REPORT(out_of_bounds, "array index out of bounds")
REPORT(shift_out_of_bounds, "shift out of range")
REPORT(divrem_overflow, "integer division by zero")
