// What the matrix products share: their inputs, and the epilogue that stores their sums.
//
// `blockIdx.x` picks the rows and `blockIdx.y` the outputs. A block takes either one row by 16 outputs, so that even a
// small matrix is read by many blocks, or a *tile* of 16 or 64 rows by 64 outputs. A *column* is an output's place in
// the packed weights, where a gated matrix has 32 gates, then their 32 values, and so on.
#pragma once
#include "rowwise.cuh"

constexpr int TILE_COLUMNS = 64;

struct Product {
    const void* weights;
    // Only for the rotated formats: what each input is multiplied by.
    const float* multipliers;
    const float* bias;
    // It is applied to each row of `x` first, unless its gain is null.
    Norm norm;
    // The rows of `x`, and the norm's gain and bias, are padded to whole pieces.
    Columns x;
    Columns y;
    int rows;
    int is_gated;
    // Whether the product is added to what `y` holds.
    int accumulates;
    Activation activation;
    // 0 for none.
    float soft_cap;
    // For each band of rows, how many of its blocks have finished. It is 0 between launches.
    unsigned* finished_blocks;
    RowOperations fused;
};

// One row of `x`, seen by half a warp. A row past the end reads as the last one.
struct InputRow {
    const float* values;
    Statistics statistics = {};

    DEVICE void open(const Product& p, int row) { values = p.x.row(min(row, p.rows - 1)); }
    DEVICE void measure_for(const Product& p) {
        if (p.norm.gain) statistics = measure(p.norm, values);
    }
    // Loading is apart from `prepare`, so that other work can go on while the four values are on their way.
    DEVICE Floats fetch(const Product& p, int first) const {
        return first < p.x.count ? *reinterpret_cast<const Floats*>(values + first) : Floats{};
    }
    // Applies the norm, and gives zeros past the row's end.
    DEVICE Floats prepare(const Product& p, int first, Floats x) const {
        if (p.norm.gain && first < p.x.count) {
            const Piece gain = load_piece(p.norm.gain + first);
            const Piece bias = p.norm.bias ? load_piece(p.norm.bias + first) : Piece{};
            for (int i = 0; i < 4; i++)
                x.values[i] = normalised(statistics, x.values[i], element<float>(gain, i), element<float>(bias, i));
        }
        for (int i = 0; i < 4; i++) x.values[i] = first + i < p.x.count ? x.values[i] : 0;
        return x;
    }
};

// The column of one of a one-row block's 16 outputs. In a gated matrix those are 8 gates and their 8 values.
DEVICE int column_of(const Product& p, int output) {
    const int block = blockIdx.y;
    return p.is_gated ? block / 4 * TILE_COLUMNS + block % 4 * 8 + output / 8 * 32 + output % 8
                      : block * LANES + output;
}

// The first 16 threads of a one-row block write its outputs. The others get a row past the end, which is dropped.
DEVICE int row_to_write(const Product& p) { return threadIdx.x < LANES ? blockIdx.x : p.rows; }

DEVICE float plus_bias_and_residual(const Product& p, int row, int column, float sum) {
    if (p.bias) sum += __ldg(&p.bias[column]);
    return p.accumulates && row < p.rows && column < p.y.count ? sum + p.y.row(row)[column] : sum;
}

// The whole warp must call this, and a gate's value must be in the thread eight places on. Padding is dropped.
DEVICE void write_output(const Product& p, int row, int column, float total) {
    float output = p.activation == Activation::Identity ? total : activate(p.activation, total);
    if (p.soft_cap != 0) output = soft_cap(p.soft_cap, output);
    if (p.is_gated) {
        output *= swap_lanes(total, 8);
        const bool holds_a_gate = column % TILE_COLUMNS < 32;
        if (!holds_a_gate) return;
        column = column / TILE_COLUMNS * 32 + column % 32;
    }
    if (row < p.rows && column < p.y.count) p.y.row(row)[column] = output;
}

// Operations on whole rows need the outputs of all of a band's blocks, so the last block to finish runs them.
DEVICE void run_fused_operations(const Product& p, int band_rows) {
    if (p.fused.count == 0) return;
    struct Memory {
        bool is_last;
    };
    Memory& memory = shared<Memory>();
    __syncthreads();  // Between blocks: this block's outputs must all be written before it counts as finished.
    if (threadIdx.x == 0) {
        __threadfence();
        // The count wraps to 0, ready for the next launch.
        memory.is_last = atomicInc(&p.finished_blocks[blockIdx.x], gridDim.y - 1) == gridDim.y - 1;
        __threadfence();
    }
    __syncthreads();
    const int first = blockIdx.x * band_rows;
    if (memory.is_last) apply_all(p.fused, Band{first, min(band_rows, p.rows - first)});
}

// In a tile, a thread has four neighbouring columns of `M` rows, which lie 16 apart.
template <int M> struct TileThread {
    int lane = threadIdx.x % LANES;
    int column = blockIdx.y * TILE_COLUMNS + 4 * lane;
    InputRow inputs[M];

    DEVICE explicit TileThread(const Product& p) {
#pragma unroll
        for (int m = 0; m < M; m++) {
            inputs[m].open(p, row(m));
            inputs[m].measure_for(p);
        }
    }
    DEVICE int row_in_tile(int m) const { return m * HALF_WARPS + threadIdx.x / LANES; }
    DEVICE int row(int m) const { return blockIdx.x * M * HALF_WARPS + row_in_tile(m); }

    template <class Work> DEVICE void for_each_output(Work work) const {
#pragma unroll
        for (int i = 0; i < 4 * M; i++) work(i / 4, i % 4);
    }
};
