// The product with weights in `q8` or `q4`. A group's integer sum is exact, so any threads may share it. Only the
// groups are scaled and added in order, as in `add_scaled` on the CPU.
#pragma once
#include "rotated.cuh"

DEVICE int add_products(int sum, unsigned quad, unsigned other_quad) { return __dp4a(int(quad), int(other_quad), sum); }

// Each warp takes a group, and each of its threads one run of that group for eight columns.
template <class Format> DEVICE void integer_product_of_row(const Product& p) {
    struct Memory {
        int sums[WARPS][LANES];
        float scales[WARPS][LANES];
    };
    Memory& memory = shared<Memory>();
    const Panels<Format> panels(p);
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % LANES, first_output = threadIdx.x / LANES % 2 * 8;
    const int first_column = column_of(p, first_output), column = column_of(p, lane);
    InputRow input;
    input.open(p, blockIdx.x);

    float total = 0;
    for (int first_group = 0; first_group < panels.groups; first_group += WARPS) {
        const int group = first_group + warp;
        if (group < panels.groups) {
            const Run weights[2] = {panels.load(group, lane, first_column), panels.load(group, lane, first_column + 4)};
            const float weight_scale = panels.scale(group, column);
            if (first_group == 0) input.measure_for(p);
            const RoundedRun x = round_group(p, input, panels.first_block(group), panels.blocks_in(group));
#pragma unroll
            for (int c = 0; c < 8; c++) {
                int sum = 0;
                for (int quad = 0; quad < 4; quad++)
                    sum = add_products(sum, x.quads.words[quad], weights[c / 4].quads[quad].words[c % 4]);
                sum = sum_lanes(sum);
                if (lane == 0) memory.sums[warp][first_output + c] = sum;
            }
            if (first_output == 0) memory.scales[warp][lane] = weight_scale * x.scale;
        }
        __syncthreads();
        for (int i = 0; warp == 0 && i < min(WARPS, panels.groups - first_group); i++)
            total = fmaf(float(memory.sums[i][lane]), memory.scales[i][lane], total);
        __syncthreads();
    }
    const int row = row_to_write(p);
    if (warp == 0) write_output(p, row, column, plus_bias_and_residual(p, row, column, total));
    run_fused_operations(p, 1);
}

// A round brings one group of the weights and of the rows into shared memory as bytes.
template <class Format, int M> DEVICE void integer_product_of_tile(const Product& p) {
    constexpr int RUNS = GROUP_BLOCKS * BLOCK_RUNS;
    struct Memory {
        Piece weights[RUNS][4][LANES];
        // The spare piece puts the two rows that a warp reads into different banks.
        Piece x[M * HALF_WARPS][RUNS + 1];
    };
    Memory& memory = shared<Memory>();
    const Panels<Format> panels(p);
    const TileThread<M> thread(p);

    float totals[M][4] = {};
    for (int group = 0; group < panels.groups; group++) {
        const int own_run = threadIdx.x / LANES, blocks = panels.blocks_in(group);
        const Run weights = panels.load(group, own_run, thread.column);
        float weight_scales[4], input_scales[M];
        for (int c = 0; c < 4; c++) weight_scales[c] = panels.scale(group, thread.column + c);
#pragma unroll
        for (int m = 0; m < M; m++) {
            const RoundedRun x = round_group(p, thread.inputs[m], panels.first_block(group), blocks);
            memory.x[thread.row_in_tile(m)][thread.lane] = x.quads;
            input_scales[m] = x.scale;
        }
        for (int quad = 0; quad < 4; quad++) memory.weights[own_run][quad][thread.lane] = weights.quads[quad];
        __syncthreads();
        int sums[M][4] = {};
        for (int run = 0; run < blocks * BLOCK_RUNS; run++) {
#pragma unroll
            for (int quad = 0; quad < 4; quad++) {
                const Piece terms = memory.weights[run][quad][thread.lane];
                thread.for_each_output([&](int m, int c) {
                    sums[m][c] =
                        add_products(sums[m][c], memory.x[thread.row_in_tile(m)][run].words[quad], terms.words[c]);
                });
            }
        }
        thread.for_each_output([&](int m, int c) {
            totals[m][c] = fmaf(float(sums[m][c]), weight_scales[c] * input_scales[m], totals[m][c]);
        });
        __syncthreads();
    }
    thread.for_each_output([&](int m, int c) {
        const int row = thread.row(m), column = thread.column + c;
        write_output(p, row, column, plus_bias_and_residual(p, row, column, totals[m][c]));
    });
    run_fused_operations(p, M * HALF_WARPS);
}
