// Runs the CUDA kernels on the host, a block at a time.
//
// Each thread of a block is a fiber, which runs until it meets a barrier or a shuffle. A warp goes all the way to the
// next barrier before another warp starts, and each block takes its threads in another order. So where a barrier is
// missing, some thread soon reads what is not yet written, or what is already overwritten.
#include <ucontext.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cuda.hpp"
// The kernels must come after the header that stands in for CUDA.
#include "../kernels/kernels.cu"

namespace emulation {
namespace {

// CUDA's limits, on every GPU from compute capability 7.5 on.
constexpr size_t MOST_ARGUMENT_BYTES = 4096, MOST_SHARED_BYTES = 48 << 10;
constexpr unsigned MOST_BLOCKS_IN_X = 0x7fffffff, MOST_BLOCKS_IN_Y = 65535;
static_assert(THREADS <= 1024 && (THREADS & (THREADS - 1)) == 0);

// The odd size keeps the stacks from sharing one set of the CPU's cache.
constexpr size_t STACK_BYTES = (64 << 10) + 320;
// It is a NaN in each type of float.
constexpr int POISON = 0xff;

struct Kernel {
    size_t argument_bytes;
    void (*run)(const void*);
};

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

// What `__builtin_setjmp` saves. Unlike `swapcontext`, it makes no system call.
using Registers = void* [5];

enum class State { Finished, AtShuffle, AtBarrier };

struct Fiber {
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    Registers registers;
    bool has_started = false;
    State state;
    const char* barrier;
    // What it gives to a shuffle, and then what it gets.
    unsigned word;
    int distance;
};

struct SharedMemory {
    void** slot;
    std::vector<uint4> bytes;
};

// One launch, on the host thread that made it.
struct Launch {
    Kernel kernel;
    const void* arguments;
    std::string skipped_barrier;
    Fiber* fibers;
    Registers scheduler;
    std::vector<SharedMemory> shared;
    size_t shared_bytes;
};

thread_local Launch* launch;

// AddressSanitizer knows nothing of these stacks, so the functions that change between them are hidden from it.
#define CHANGES_STACKS [[gnu::noinline, gnu::no_sanitize_address]]

CHANGES_STACKS void jump(Registers to) { __builtin_longjmp(to, 1); }

CHANGES_STACKS void wait(State state) {
    Fiber& fiber = launch->fibers[threadIdx.x];
    fiber.state = state;
    if (!__builtin_setjmp(fiber.registers)) jump(launch->scheduler);
}

void run_fiber() {
    for (;;) {
        launch->kernel.run(launch->arguments);
        wait(State::Finished);
    }
}

CHANGES_STACKS void start(Fiber& fiber) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack.get();
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_link = nullptr;
    makecontext(&context, run_fiber, 0);
    fiber.has_started = true;
    setcontext(&context);
}

CHANGES_STACKS void resume(unsigned thread) {
    threadIdx.x = thread;
    if (__builtin_setjmp(launch->scheduler)) return;
    Fiber& fiber = launch->fibers[thread];
    fiber.has_started ? jump(fiber.registers) : start(fiber);
}

bool all_wait_alike(const Fiber* fibers, int count) {
    return std::all_of(fibers, fibers + count, [&](const Fiber& fiber) {
        return fiber.state == fibers->state && (fiber.state != State::AtBarrier || fiber.barrier == fibers->barrier) &&
               (fiber.state != State::AtShuffle || fiber.distance == fibers->distance);
    });
}

// Runs a warp up to a barrier or its end. False if its threads part ways.
bool run_warp(unsigned first, unsigned order) {
    Fiber* lanes = launch->fibers + first;
    for (;;) {
        for (unsigned lane = 0; lane < WARP; lane++) resume(first + (lane ^ order));
        if (!all_wait_alike(lanes, WARP)) return false;
        if (lanes->state != State::AtShuffle) return true;
        for (int lane = 0; lane < WARP; lane++)
            if (!(lane & lanes->distance)) std::swap(lanes[lane].word, lanes[lane ^ lanes->distance].word);
    }
}

// Thread `i ^ order` runs `i`th, so of any two threads, each comes first in half of the orders.
const char* run_block(unsigned order) {
    for (SharedMemory& memory : launch->shared)
        std::memset(memory.bytes.data(), POISON, sizeof(uint4) * memory.bytes.size());
    do {
        for (unsigned first = 0; first < THREADS; first += WARP)
            if (!run_warp(first ^ order / WARP * WARP, order % WARP))
                return "a warp's threads wait in different places";
        if (!all_wait_alike(launch->fibers, THREADS)) return "a block's threads wait in different places";
    } while (launch->fibers->state != State::Finished);
    return launch->shared_bytes > MOST_SHARED_BYTES ? "it takes too much shared memory" : nullptr;
}

const char* run_grid(unsigned seed) {
    const size_t blocks = size_t(gridDim.x) * gridDim.y;
    const bool is_backwards = seed >> 31;
    for (size_t turn = 0; turn < blocks; turn++) {
        const size_t block = is_backwards ? blocks - 1 - turn : turn;
        blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x)};
        // The step is odd, so all orders come up in turn.
        if (const char* fault = run_block((seed + turn * 157) % THREADS)) return fault;
    }
    return nullptr;
}

}  // namespace

void barrier(const char* place) {
    const std::string& skipped = launch->skipped_barrier;
    if (!skipped.empty()) {
        const char* name = std::strrchr(place, '/') + 1;
        if (skipped == name) return;
    }
    launch->fibers[threadIdx.x].barrier = place;
    wait(State::AtBarrier);
}

unsigned exchange(unsigned word, int distance) {
    Fiber& fiber = launch->fibers[threadIdx.x];
    fiber.word = word;
    fiber.distance = distance;
    wait(State::AtShuffle);
    return fiber.word;
}

void* shared_memory(void*& slot, size_t bytes) {
    launch->shared_bytes += bytes;
    launch->shared.push_back({&slot, std::vector<uint4>((bytes + sizeof(uint4) - 1) / sizeof(uint4))});
    return slot = std::memset(launch->shared.back().bytes.data(), POISON, bytes);
}

bool add_kernel(const char* name, size_t argument_bytes, void (*run)(const void*)) {
    return kernels().emplace(name, Kernel{argument_bytes, run}).second;
}

// Gives null, or why the launch failed. `seed` picks the orders of blocks and threads. The barrier at
// `skipped_barrier`, such as "attention.cuh:12", does nothing.
extern "C" const char* nextok_emulate(const char* name, unsigned blocks_in_x, unsigned blocks_in_y,
                                      const void* arguments, size_t argument_bytes, unsigned seed,
                                      const char* skipped_barrier) {
    const auto kernel = kernels().find(name);
    if (kernel == kernels().end()) return "there is no such kernel";
    if (argument_bytes != kernel->second.argument_bytes) return "its arguments have the wrong size";
    if (argument_bytes > MOST_ARGUMENT_BYTES) return "its arguments are too large";
    if (blocks_in_x == 0 || blocks_in_y == 0) return "its grid is empty";
    if (blocks_in_x > MOST_BLOCKS_IN_X || blocks_in_y > MOST_BLOCKS_IN_Y) return "its grid is too large";

    static thread_local std::vector<Fiber> fibers;
    fibers.resize(THREADS);
    Launch running{kernel->second, arguments, skipped_barrier, fibers.data(), {}, {}, 0};
    launch = &running;
    gridDim = {blocks_in_x, blocks_in_y};
    const char* fault = run_grid(seed);
    launch = nullptr;
    for (SharedMemory& memory : running.shared) *memory.slot = nullptr;
    // Fibers that stopped halfway cannot start another kernel.
    if (fault) fibers.clear();
    return fault;
}

}  // namespace emulation

// The program leaves its model for the system to free at the exit, which is quicker, and would count as a leak.
extern "C" const char* __asan_default_options() { return "detect_leaks=0"; }
