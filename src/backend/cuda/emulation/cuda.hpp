// Gives the part of CUDA that our kernels use its meaning in host C++. `emulation.cpp` runs the threads.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

using std::max;
using std::min;

#define __device__
#define __forceinline__ inline
#define __noinline__

struct uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

inline thread_local uint2 threadIdx, blockIdx, gridDim;

namespace emulation {
// Waits for all threads of the block. `place` is the file and the line of the call.
void barrier(const char* place);
// Waits for all threads of the warp, and gives the word of the one whose index differs in the bits of `distance`.
unsigned exchange(unsigned word, int distance);
// The running block's shared memory for one type. `slot` is null until it is first asked for in a launch.
void* shared_memory(void*& slot, size_t bytes);
bool add_kernel(const char* name, size_t argument_bytes, void (*run)(const void*));
}  // namespace emulation

template <class To, class From> To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

#define KERNEL(name, Arguments, ...)                           \
    static const bool name##_is_added = emulation::add_kernel( \
        #name, sizeof(Arguments), [](const void* a) { __VA_ARGS__(*static_cast<const Arguments*>(a)); });

template <class T> T& shared() {
    static thread_local void* slot;
    return *static_cast<T*>(slot ? slot : emulation::shared_memory(slot, sizeof(T)));
}

#define AS_TEXT(line) #line
#define PLACE(line) __FILE__ ":" AS_TEXT(line)
#define __syncthreads() emulation::barrier(PLACE(__LINE__))

// The mask is always the whole warp.
template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
    return same_bits<T>(emulation::exchange(same_bits<unsigned>(value), distance));
}

// One thread runs at a time, and one block after another, so memory needs no fences and no locks.
inline void __threadfence() {}
inline unsigned atomicAdd(unsigned* count, unsigned more) { return (*count += more) - more; }
inline unsigned atomicInc(unsigned* count, unsigned highest) {
    const unsigned before = *count;
    *count = before >= highest ? 0 : before + 1;
    return before;
}
template <class T> T __ldg(const T* address) { return *address; }

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline _Float16 __ushort_as_half(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short __half_as_ushort(_Float16 value) { return same_bits<unsigned short>(value); }
inline _Float16 __float2half_rn(float value) { return _Float16(value); }
inline float __half2float(_Float16 value) { return value; }
