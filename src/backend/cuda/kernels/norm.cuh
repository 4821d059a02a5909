// Layer and RMS normalisation, with the sums of `src/kernels/norm.rs`.
#pragma once
#include "common.cuh"

// Without a bias it is RMS norm, which leaves the mean in.
struct Norm {
    const float* gain;
    const float* bias;
    float epsilon;
    int size;
};

struct Statistics {
    float mean;
    float scale;
};

// Half a warp measures the values at `x`. The other half must call this too, with the same values or others.
DEVICE Statistics measure(const Norm& norm, const float* x) {
    auto for_each_value = [&](auto use) {
        in_batches<16>(threadIdx.x % LANES, norm.size, LANES, [&](int i) { return x[i]; }, use);
    };
    float mean = 0, squares = 0;
    if (norm.bias) {
        for_each_value([&](int, float value) { mean += value; });
        mean = sum_lanes(mean) / norm.size;
    }
    for_each_value([&](int, float value) { squares = fmaf(value - mean, value - mean, squares); });
    return {mean, 1 / sqrtf(sum_lanes(squares) / norm.size + norm.epsilon)};
}

DEVICE float normalised(Statistics of_row, float x, float gain, float bias) {
    return fmaf((x - of_row.mean) * of_row.scale, gain, bias);
}
