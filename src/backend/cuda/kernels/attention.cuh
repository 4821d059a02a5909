// Causal attention over the paged cache, with the sums of `src/kernels/attention`.
//
// A block has one query head (`blockIdx.y`) of one row (`blockIdx.x`). A score is a chain over the dimensions, so a
// thread takes a position. An output is a chain over the positions, so a thread takes a dimension, and the whole block
// fetches the values. Each *segment* of positions has a softmax of its own, and the segments are merged in order.
#pragma once
#include "rowwise.cuh"

constexpr int SEGMENT_TOKENS = 256;
constexpr int DIMENSIONS_PER_THREAD = 2;
constexpr int LARGEST_HEAD = DIMENSIONS_PER_THREAD * THREADS;
// A segment's later scores have no room in shared memory, and are computed again when they are needed.
constexpr int KEPT_SCORES = 2048;
constexpr int VALUE_PIECES = 8 * THREADS;

struct Attention {
    CacheLayer cache;
    Columns queries;
    Columns y;
    float scale;
    // 0 for none.
    int window;
    int is_one_segment;
};

struct AttentionMemory {
    Piece values[VALUE_PIECES];
    alignas(16) float query[LARGEST_HEAD];
    float scores[KEPT_SCORES];
    float weights[THREADS];
    float highest[WARPS];
};

// This thread's dimensions of the values, each weighted by `exp(score - highest)`, and the total of the weights.
struct Partial {
    float sums[DIMENSIONS_PER_THREAD];
    float highest;
    float total;
};

template <class T> DEVICE float score(const CachedHead<T>& head, const float* query, int position) {
    const Piece* key = reinterpret_cast<const Piece*>(head.key(position, 0));
    float sum = 0;
    auto load = [&](int piece) { return load_piece(key + piece * BLOCK_TOKENS); };
    in_batches<8>(0, head.size / PIECE_SIZE<T>, 1, load, [&](int piece, Piece elements) {
        for (int i = 0; i < PIECE_SIZE<T>; i++)
            sum = fmaf(query[piece * PIECE_SIZE<T> + i], element<T>(elements, i), sum);
    });
    return sum;
}

template <class T> DEVICE Partial attend_to_segment(const CachedHead<T>& head, int start, int end) {
    AttentionMemory& memory = shared<AttentionMemory>();
    const int thread = threadIdx.x;
    Partial partial = {{}, minus_infinity(), 0};
    for (int i = thread; i < end - start; i += THREADS) {
        const float own = score(head, memory.query, start + i);
        if (i < KEPT_SCORES) memory.scores[i] = own;
        partial.highest = fmaxf(partial.highest, own);
    }
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        partial.highest = fmaxf(partial.highest, swap_lanes(partial.highest, distance));
    if (thread % WARP == 0) memory.highest[thread / WARP] = partial.highest;
    __syncthreads();
    for (float of_warp : memory.highest) partial.highest = fmaxf(partial.highest, of_warp);

    const int pieces = head.size / PIECE_SIZE<T>, round_tokens = min(THREADS, VALUE_PIECES / pieces);
    for (int first = start; first < end; first += round_tokens) {
        const int tokens = min(round_tokens, end - first);
        auto load = [&](int i) { return load_piece(head.value(first + i / pieces, i % pieces * PIECE_SIZE<T>)); };
        in_batches<8>(thread, tokens * pieces, THREADS, load, [&](int i, Piece piece) { memory.values[i] = piece; });
        if (thread < tokens) {
            const int i = first - start + thread;
            const float own = i < KEPT_SCORES ? memory.scores[i] : score(head, memory.query, first + thread);
            memory.weights[thread] = exponential(own - partial.highest);
        }
        __syncthreads();
        // A position's weight belongs to the lane of that position modulo 16.
        for (int i = (thread - first) & (LANES - 1); i < tokens; i += LANES) partial.total += memory.weights[i];
#pragma unroll
        for (int d = 0; d < DIMENSIONS_PER_THREAD; d++) {
            if (d * THREADS + thread >= head.size) continue;
            const T* values = reinterpret_cast<const T*>(memory.values) + d * THREADS + thread;
#pragma unroll 16
            for (int i = 0; i < tokens; i++)
                partial.sums[d] = fmaf(memory.weights[i], widen(values[i * head.size]), partial.sums[d]);
        }
        __syncthreads();
    }
    partial.total = sum_lanes(partial.total);
    return partial;
}

DEVICE void merge(Partial& merged, const Partial& next) {
    const float highest = fmaxf(merged.highest, next.highest);
    const float own_factor = exponential(merged.highest - highest), next_factor = exponential(next.highest - highest);
    for (int d = 0; d < DIMENSIONS_PER_THREAD; d++)
        merged.sums[d] = fmaf(next.sums[d], next_factor, merged.sums[d] * own_factor);
    merged.total = fmaf(next.total, next_factor, merged.total * own_factor);
    merged.highest = highest;
}

template <class T> DEVICE void attend(const Attention& a) {
    const int row = blockIdx.x, size = a.cache.head_size, first_column = blockIdx.y * size;
    const CachedHead<T> head(a.cache, row, blockIdx.y / (gridDim.y / a.cache.kv_heads));
    for (int i = threadIdx.x; i < head.size; i += THREADS)
        shared<AttentionMemory>().query[i] = i < size ? a.queries.row(row)[first_column + i] * a.scale : 0;
    __syncthreads();

    const int end = head.row.position + 1, start = a.window ? max(0, end - a.window) : 0;
    Partial merged = {};
    for (int first = start; first < end;) {
        const int segment_end = a.is_one_segment ? end : min(end, round_up(first + 1, SEGMENT_TOKENS));
        const Partial next = attend_to_segment(head, first, segment_end);
        if (first == start) merged = next;
        else merge(merged, next);
        first = segment_end;
    }
    for (int d = 0; d < DIMENSIONS_PER_THREAD; d++) {
        const int dimension = d * THREADS + threadIdx.x;
        if (dimension < size) a.y.row(row)[first_column + dimension] = merged.sums[d] * (1 / merged.total);
    }
}
