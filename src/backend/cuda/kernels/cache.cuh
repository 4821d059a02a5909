// Where keys and values lie in the paged cache. `cache.rs` draws a block.
#pragma once
#include "math.cuh"

constexpr int BLOCK_TOKENS = 32;

// One row of a step: its position, and the addresses of its sequence's blocks from `first_block` on.
struct RowPosition {
    const unsigned long long* blocks;
    int first_block;
    int position;
};

struct CacheLayer {
    const RowPosition* rows;
    // Where the layer starts within a block, in bytes.
    int offset;
    int kv_heads;
    int head_size;
    int is_f16;

    // Zeros fill a head to whole pieces of either type.
    DEVICE int padded_size() const { return round_up(head_size, PIECE_SIZE<F16>); }
};

// One key-value head of one sequence.
template <class T> struct CachedHead {
    RowPosition row;
    int offset;
    int size;

    DEVICE CachedHead(const CacheLayer& layer, int row_index, int head)
        : row(layer.rows[row_index]), size(layer.padded_size()) {
        offset = layer.offset + head * 2 * BLOCK_TOKENS * size * int(sizeof(T));
    }
    DEVICE T* block(int position) const {
        return reinterpret_cast<T*>(__ldg(&row.blocks[position / BLOCK_TOKENS - row.first_block]) + offset);
    }
    DEVICE T* key(int position, int dimension) const {
        constexpr int PIECE = PIECE_SIZE<T>;
        return block(position) + (dimension / PIECE * BLOCK_TOKENS + position % BLOCK_TOKENS) * PIECE +
               dimension % PIECE;
    }
    DEVICE T* value(int position, int dimension) const {
        return block(position) + (BLOCK_TOKENS + position % BLOCK_TOKENS) * size + dimension;
    }
};

DEVICE void narrow(float value, float* into) { *into = value; }

// A value beyond the range of f16 becomes its largest, as on the CPU.
DEVICE void narrow(float value, F16* into) {
    into->bits = __half_as_ushort(__float2half_rn(at_most(65504, at_least(-65504, value))));
}

struct BlockCopy {
    const Piece* from;
    Piece* to;
};

// A null copy ends the list.
struct BlockCopies {
    const BlockCopy* copies;
    int pieces_per_block;
};

// A thread has the same piece of every block, so the copies take effect in their order.
DEVICE void copy_blocks(const BlockCopies& all) {
    const int piece = blockIdx.x * THREADS + threadIdx.x;
    if (piece >= all.pieces_per_block) return;
    for (const BlockCopy* copy = all.copies; copy->to; copy++) copy->to[piece] = copy->from[piece];
}
