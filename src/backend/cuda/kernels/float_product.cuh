// The product with weights in f32, f16 or bf16. They are in the CPU's slabs: 64 columns at a time, input by input.
//
// As in `src/kernels/matmul/slabs.rs`, the inputs are cut into *stretches*. An output's terms in one stretch are a
// chain of fused multiply-adds that no two threads can share, and the stretches' sums are added in order.
#pragma once
#include "product.cuh"

constexpr int SLAB_INPUTS = 32;
constexpr int SLABS_PER_STRETCH = 24;

template <class T> struct Slabs {
    const T* weights;
    int slabs;
    int stretches;

    DEVICE explicit Slabs(const Product& p) : weights(static_cast<const T*>(p.weights)) {
        slabs = ceil_div(p.x.count, SLAB_INPUTS);
        stretches = ceil_div(slabs, SLABS_PER_STRETCH);
    }
    DEVICE int inputs() const { return slabs * SLAB_INPUTS; }
    // A division is slow and delays the first load, so the first input and the end are found without one.
    DEVICE int first_input(int stretch) const {
        return (stretch == 0 ? 0 : stretch >= stretches ? slabs : slabs * stretch / stretches) * SLAB_INPUTS;
    }
    DEVICE const T* at(int input, int column) const {
        return weights + (size_t(column / TILE_COLUMNS) * inputs() + input) * TILE_COLUMNS + column % TILE_COLUMNS;
    }
};

// One row is bound by latency: that of memory, and then that of its chains. So the block splits into a *team* for each
// of up to four stretches. All of a team's threads fetch its weights, a round ahead, and 16 of them sum.
template <class T> DEVICE void float_product_of_row(const Product& p) {
    constexpr int MOST_TEAMS = 4, FETCHES = 6;
    constexpr int PIECES_PER_INPUT = LANES / PIECE_SIZE<T>, ROUND_INPUTS = FETCHES * THREADS / PIECES_PER_INPUT;
    struct Memory {
        Piece weights[ROUND_INPUTS * PIECES_PER_INPUT];
        Floats x[ROUND_INPUTS / 4];
        float sums[MOST_TEAMS][LANES];
    };
    Memory& memory = shared<Memory>();
    const Slabs<T> slabs(p);
    const int log2_teams = min(slabs.stretches - 1, 2), teams = 1 << log2_teams, team_size = THREADS >> log2_teams;
    const int team = (threadIdx.x << log2_teams) / THREADS, member = threadIdx.x - team * team_size;
    // A team takes `depth` inputs in a round. All go through as many rounds as the longest stretch could need.
    const int depth = ROUND_INPUTS >> log2_teams, longest = min(slabs.slabs, SLABS_PER_STRETCH) * SLAB_INPUTS;
    Piece* team_weights = memory.weights + team * depth * PIECES_PER_INPUT;
    Floats* team_x = memory.x + team * depth / 4;
    const T* own_weights = slabs.at(0, column_of(p, member % PIECES_PER_INPUT * PIECE_SIZE<T>));
    const int row = row_to_write(p), column = column_of(p, threadIdx.x % LANES);
    InputRow input;
    input.open(p, blockIdx.x);

    float total = 0;
    for (int first_stretch = 0; first_stretch < slabs.stretches; first_stretch += teams) {
        const int start = slabs.first_input(first_stretch + team), end = slabs.first_input(first_stretch + team + 1);
        Piece weights[FETCHES] = {};
        Floats x = {};
        auto fetch = [&](int first) {
#pragma unroll
            for (int i = 0; i < FETCHES; i++) {
                const int at = first + (i * team_size + member) / PIECES_PER_INPUT;
                if (at < end) weights[i] = load_piece(own_weights + at * TILE_COLUMNS);
            }
            if (4 * member < depth) x = input.fetch(p, first + 4 * member);
        };
        fetch(start);
        if (first_stretch == 0) input.measure_for(p);

        float sum = 0;
        for (int first = start; first < start + longest; first += depth) {
#pragma unroll
            for (int i = 0; i < FETCHES; i++) team_weights[i * team_size + member] = weights[i];
            if (4 * member < depth) team_x[member] = input.prepare(p, first + 4 * member, x);
            __syncthreads();
            if (first + depth < end) fetch(first + depth);
            if (member < LANES) {
                const T* terms = reinterpret_cast<const T*>(team_weights) + member;
                for (int slab = 0; slab < min(depth, end - first); slab += SLAB_INPUTS) {
#pragma unroll
                    for (int i = 0; i < SLAB_INPUTS; i++)
                        sum = fmaf(team_x[slab / 4 + i / 4].values[i % 4], widen(terms[(slab + i) * LANES]), sum);
                }
                memory.sums[team][member] = sum;
            }
            __syncthreads();
        }
        for (int i = 0; threadIdx.x < WARP && i < min(teams, slabs.stretches - first_stretch); i++) {
            const float stretch_sum = memory.sums[i][threadIdx.x % LANES];
            total = first_stretch + i == 0 ? plus_bias_and_residual(p, row, column, stretch_sum) : stretch_sum + total;
        }
    }
    if (threadIdx.x < WARP) write_output(p, row, column, total);
    run_fused_operations(p, 1);
}

// Many rows are bound by arithmetic. A round brings two slabs of the weights and of the rows into shared memory as f32,
// and the next round's are fetched meanwhile.
template <class T, int M> DEVICE void float_product_of_tile(const Product& p) {
    constexpr int DEPTH = 2 * SLAB_INPUTS, FETCHES = DEPTH * TILE_COLUMNS / PIECE_SIZE<T> / THREADS;
    struct Memory {
        Floats weights[DEPTH * LANES];
        // The spare piece puts the two rows that a warp reads into different banks.
        Floats x[M * HALF_WARPS][DEPTH / 4 + 1];
    };
    Memory& memory = shared<Memory>();
    const Slabs<T> slabs(p);
    const TileThread<M> thread(p);

    Piece weights[FETCHES] = {};
    Floats x[M];
    auto fetch = [&](int first) {
        const T* round = slabs.at(first, blockIdx.y * TILE_COLUMNS);
#pragma unroll
        for (int i = 0; i < FETCHES; i++) {
            const int at = (i * THREADS + threadIdx.x) * PIECE_SIZE<T>;
            if (first + at / TILE_COLUMNS < slabs.inputs()) weights[i] = load_piece(round + at);
        }
#pragma unroll
        for (int m = 0; m < M; m++) x[m] = thread.inputs[m].fetch(p, first + 4 * thread.lane);
    };
    fetch(0);

    float sums[M][4] = {}, totals[M][4] = {};
    int stretch = 0, stretch_end = slabs.first_input(1);
    for (int first = 0; first < slabs.inputs(); first += DEPTH) {
#pragma unroll
        for (int i = 0; i < FETCHES * PIECE_SIZE<T>; i += 4) {
            const int piece = i / PIECE_SIZE<T>, at = i % PIECE_SIZE<T>;
            Floats wide;
            for (int j = 0; j < 4; j++) wide.values[j] = element<T>(weights[piece], at + j);
            memory.weights[((piece * THREADS + threadIdx.x) * PIECE_SIZE<T> + at) / 4] = wide;
        }
#pragma unroll
        for (int m = 0; m < M; m++)
            memory.x[thread.row_in_tile(m)][thread.lane] = thread.inputs[m].prepare(p, first + 4 * thread.lane, x[m]);
        __syncthreads();
        fetch(first + DEPTH);
        for (int slab = 0; slab < min(DEPTH, slabs.inputs() - first); slab += SLAB_INPUTS) {
#pragma unroll
            for (int i = 0; i < SLAB_INPUTS; i++) {
                const Floats terms = memory.weights[(slab + i) * LANES + thread.lane];
                thread.for_each_output([&](int m, int c) {
                    const float input = memory.x[thread.row_in_tile(m)][slab / 4 + i / 4].values[i % 4];
                    sums[m][c] = fmaf(input, terms.values[c], sums[m][c]);
                });
            }
            if (first + slab + SLAB_INPUTS < stretch_end) continue;
            thread.for_each_output([&](int m, int c) {
                totals[m][c] = stretch == 0 ? plus_bias_and_residual(p, thread.row(m), thread.column + c, sums[m][c])
                                            : sums[m][c] + totals[m][c];
                sums[m][c] = 0;
            });
            stretch++;
            stretch_end = slabs.first_input(stretch + 1);
        }
        __syncthreads();
    }
    thread.for_each_output([&](int m, int c) { write_output(p, thread.row(m), thread.column + c, totals[m][c]); });
    run_fused_operations(p, M * HALF_WARPS);
}
