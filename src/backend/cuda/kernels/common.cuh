// What all kernels share: the shape of a block, wide loads, and the CPU's logical vector.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp16.h>

// A block's one value of this type in shared memory. It is a function so that the emulation can give it a meaning.
template <class T> __device__ __forceinline__ T& shared() {
    __shared__ T memory;
    return memory;
}
#endif

#define DEVICE __device__ __forceinline__

// Every kernel runs in blocks of this many threads.
constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int WARPS = THREADS / WARP;
// Half a warp stands for the CPU's vector of 16 floats, with a thread for each lane.
constexpr int LANES = 16;
constexpr int HALF_WARPS = THREADS / LANES;

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE int round_up(int a, int step) { return ceil_div(a, step) * step; }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// The value of the thread whose index differs in the bits of `distance`. The whole warp must take part.
template <class T> DEVICE T swap_lanes(T value, int distance) { return __shfl_xor_sync(0xffffffff, value, distance); }

// Gives every lane the sum of all 16, in the CPU's order.
template <class T> DEVICE T sum_lanes(T value) {
    for (int distance = LANES / 2; distance > 0; distance /= 2) value += swap_lanes(value, distance);
    return value;
}

// Calls `use(i, load(i))` for each `i` from `first` up to `end`, in order. A thread waits for a load only when it uses
// the value, so this makes `N` loads before it uses any, and they all take the time of one.
template <int N, class Load, class Use> DEVICE void in_batches(int first, int end, int step, Load load, Use use) {
    for (; first < end; first += N * step) {
        decltype(load(0)) loaded[N];
        // An index past the end is replaced by `first`. Skipping it would take a branch, which delays later loads.
#pragma unroll
        for (int n = 0; n < N; n++) loaded[n] = load(first + n * step < end ? first + n * step : first);
#pragma unroll
        for (int n = 0; n < N; n++)
            if (first + n * step < end) use(first + n * step, loaded[n]);
    }
}

struct F16 {
    unsigned short bits;
};
struct Bf16 {
    unsigned short bits;
};

DEVICE float widen(float value) { return value; }
DEVICE float widen(F16 value) { return __half2float(__ushort_as_half(value.bits)); }
DEVICE float widen(Bf16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

// Both types are 16 bytes, which is the most that a thread loads with one instruction.
struct alignas(16) Piece {
    unsigned words[4];
};
struct alignas(16) Floats {
    float values[4];
};

// How many numbers of a type a piece holds.
template <class T> constexpr int PIECE_SIZE = sizeof(Piece) / sizeof(T);

template <class T> DEVICE float element(const Piece& piece, int index) {
    if constexpr (sizeof(T) == 4) return __uint_as_float(piece.words[index]);
    else return widen(T{(unsigned short)(piece.words[index / 2] >> index % 2 * 16)});
}

// Only for memory that the running kernel does not write.
DEVICE Piece load_piece(const void* address) {
    const uint4 words = __ldg(static_cast<const uint4*>(address));
    return {{words.x, words.y, words.z, words.w}};
}
