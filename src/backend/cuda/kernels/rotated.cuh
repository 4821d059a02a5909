// Reads the formats `q8` and `q4`, and rotates and rounds activations for them. `src/kernels/formats/rotated` draws the
// layouts: panels of 16 columns, made of groups of up to four blocks of 64 inputs. A *run* is 16 inputs, and a *quad*
// is four, whose bytes fill a word.
#pragma once
#include "product.cuh"

constexpr int BLOCK_INPUTS = 64;
constexpr int GROUP_BLOCKS = 4;
constexpr int RUN_INPUTS = 16;
constexpr int BLOCK_RUNS = BLOCK_INPUTS / RUN_INPUTS;

// The weights of one run for four columns, as signed bytes. Word `c` of a quad belongs to column `c`.
struct Run {
    Piece quads[4];
};

struct Q8 {
    static DEVICE int group_words(int blocks) { return (1 + blocks * BLOCK_INPUTS / 4) * LANES; }
    static DEVICE float scale(const unsigned* group, int lane) { return __uint_as_float(__ldg(&group[lane])); }
    static DEVICE Run load(const unsigned* group, int, int run, int first_lane) {
        Run loaded;
        for (int quad = 0; quad < 4; quad++) {
            loaded.quads[quad] = load_piece(group + (1 + 4 * run + quad) * LANES + first_lane);
            for (unsigned& word : loaded.quads[quad].words) word ^= 0x80808080;
        }
        return loaded;
    }
};

struct Q4 {
    static DEVICE int header_words(int blocks) { return (1 + ceil_div(blocks * BLOCK_RUNS, 3)) * LANES / 2; }
    static DEVICE int group_words(int blocks) { return header_words(blocks) + blocks * BLOCK_INPUTS / 8 * LANES; }
    static DEVICE unsigned short header(const unsigned* group, int line, int lane) {
        return __ldg(reinterpret_cast<const unsigned short*>(group) + line * LANES + lane);
    }
    static DEVICE float scale(const unsigned* group, int lane) { return widen(Bf16{header(group, 0, lane)}); }
    static DEVICE Run load(const unsigned* group, int blocks, int run, int first_lane) {
        const unsigned* lines = group + header_words(blocks) + 2 * run * LANES + first_lane;
        const Piece nibbles[2] = {load_piece(lines), load_piece(lines + LANES)};
        Run loaded;
        for (int c = 0; c < 4; c++) {
            // The multiplier has five bits and a sign. Each `(nibble - 8) * multiplier + 128` fits in its byte, so one
            // multiplication widens four.
            const unsigned multiplier = ((header(group, 1 + run / 3, first_lane + c) >> run % 3 * 5 & 31) ^ 16) - 16;
            for (int quad = 0; quad < 4; quad++) {
                const unsigned four = nibbles[quad / 2].words[c] >> quad % 2 * 4 & 0x0f0f0f0f;
                loaded.quads[quad].words[c] = (four * multiplier + (128 - 8 * multiplier) * 0x01010101) ^ 0x80808080;
            }
        }
        return loaded;
    }
};

// The blocks are shared evenly among the groups, so a group has either `fewest` of them or one more.
template <class Format> struct Panels {
    const unsigned* words;
    int blocks;
    int groups;
    int fewest;

    DEVICE explicit Panels(const Product& p) : words(static_cast<const unsigned*>(p.weights)) {
        blocks = ceil_div(p.x.count, BLOCK_INPUTS);
        groups = ceil_div(blocks, GROUP_BLOCKS);
        fewest = blocks / groups;
    }
    DEVICE int first_block(int group) const { return blocks * group / groups; }
    DEVICE int blocks_in(int group) const { return first_block(group + 1) - first_block(group); }
    DEVICE int words_before(int group) const {
        const int larger = first_block(group) - fewest * group;
        return (group - larger) * Format::group_words(fewest) + larger * Format::group_words(fewest + 1);
    }
    DEVICE const unsigned* at(int group, int column) const {
        return words + size_t(column / LANES) * words_before(groups) + words_before(group);
    }
    DEVICE float scale(int group, int column) const { return Format::scale(at(group, column), column % LANES); }
    // A run past the group's end is zeros.
    DEVICE Run load(int group, int run, int first_column) const {
        const int count = blocks_in(group);
        return run < count * BLOCK_RUNS ? Format::load(at(group, first_column), count, run, first_column % LANES)
                                        : Run{};
    }
};

// One run of a row's activations as signed bytes, and the scale of its group.
struct RoundedRun {
    Piece quads;
    float scale;
};

// Half a warp rotates and rounds one group of a row, and each thread gets one run. The whole warp must call this.
DEVICE RoundedRun round_group(const Product& p, const InputRow& row, int first_block, int blocks) {
    const int run = threadIdx.x % LANES, first = first_block * BLOCK_INPUTS + run * RUN_INPUTS;
    float x[RUN_INPUTS] = {};
#pragma unroll
    for (int i = 0; i < RUN_INPUTS; i += 4) {
        if (run >= blocks * BLOCK_RUNS) continue;
        const Floats four = row.prepare(p, first + i, row.fetch(p, first + i));
        const Piece multipliers = load_piece(p.multipliers + first + i);
        for (int j = 0; j < 4; j++) x[i + j] = four.values[j] * element<float>(multipliers, j);
    }
    // The Walsh-Hadamard transform: four rounds within the run, and two among the four runs of a block.
#pragma unroll
    for (int round = 0; round < 4; round++) {
#pragma unroll
        for (int i = 0; i < RUN_INPUTS; i++) {
            if (i >> round & 1) continue;
            const float a = x[i], b = x[i | 1 << round];
            x[i] = a + b;
            x[i | 1 << round] = a - b;
        }
    }
    // As integers, the bits of magnitudes keep their order, and those of a NaN are the highest.
    unsigned largest_bits = 0;
#pragma unroll
    for (int i = 0; i < RUN_INPUTS; i++) {
        for (int distance = 1; distance < BLOCK_RUNS; distance *= 2)
            x[i] = swap_lanes(x[i], distance) + (run & distance ? -x[i] : x[i]);
        largest_bits = max(largest_bits, __float_as_uint(fabsf(x[i])));
    }
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        largest_bits = max(largest_bits, swap_lanes(largest_bits, distance));

    const float largest = __uint_as_float(largest_bits), inverse = largest < 1e-30f ? 0 : 127 / largest;
    // The difference is 0 unless an activation is not finite, and then it makes the scale NaN.
    RoundedRun rounded = {{}, largest * (1.f / 127) + (largest - largest)};
#pragma unroll
    for (int i = 0; i < RUN_INPUTS; i++)
        rounded.quads.words[i / 4] |= (__float_as_uint(fmaf(x[i], inverse, ROUNDER)) & 255) << i % 4 * 8;
    return rounded;
}
