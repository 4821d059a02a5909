// The operations that treat each row alone. A block runs a short list of them on some rows: either as a kernel of its
// own, or at the end of the product that made those rows.
#pragma once
#include "cache.cuh"
#include "norm.cuh"

// Some columns of a buffer of activations.
struct Columns {
    float* first;
    int stride;
    int count;

    DEVICE float* row(int index) const { return first + size_t(index) * stride; }
};

// A null `indices` takes every row.
struct Gather { Columns from; const int* indices; };
struct Scale { float factor; };
struct Multiply { Columns factors; };
struct Add { Columns y; float factor; };
struct Rotate { const float* cosines; const float* sines; int stride; int pairs; int head_size; };
// Takes a row apart for a split head, as `Centring::divide` does.
struct Divide { Columns outliers; const float* centre; const int* channels; };

struct RowOperation {
    enum class Kind : long long { Gather, Normalise, Scale, Multiply, Add, Rotate, Store, Divide } kind;
    // What it changes, or for `Store`, what it stores.
    Columns x;
    union { Gather gather; Norm norm; Scale scale; Multiply multiply; Add add; Rotate rotate; CacheLayer cache; Divide divide; };
};

struct RowOperations {
    long long count;
    RowOperation list[6];
};

// The rows that a block works on.
struct Band {
    int first;
    int rows;

    // Shares `width` calls of `work(row, column)` for each row among the block's threads.
    template <class Work> DEVICE void for_each(int width, Work work) const {
        for (int i = threadIdx.x; i < rows * width; i += THREADS) work(first + i / width, i % width);
    }

    // Sets each element of `x` to `value(row, column)`. The compiler cannot move a load past a store that might change
    // it, so several values are loaded before any is stored.
    template <class Value> DEVICE void set(const Columns& x, Value value) const {
        constexpr int AT_ONCE = 8;
        for (int start = threadIdx.x; start < rows * x.count; start += AT_ONCE * THREADS) {
            float values[AT_ONCE];
            auto for_each_own = [&](auto work) {
#pragma unroll
                for (int n = 0, i = start; n < AT_ONCE; n++, i += THREADS)
                    if (i < rows * x.count) work(values[n], first + i / x.count, i % x.count);
            };
            for_each_own([&](float& own, int row, int column) { own = value(row, column); });
            for_each_own([&](float& own, int row, int column) { x.row(row)[column] = own; });
        }
    }
};

// A row that is longer than the norm is normalised in runs of its size, half a warp for each.
DEVICE void normalise(Band band, const Columns& x, const Norm& norm) {
    const int runs_per_row = x.count / norm.size, runs = band.rows * runs_per_row;
    for (int pair = threadIdx.x / WARP * 2; pair < runs; pair += HALF_WARPS) {
        const int own = pair + threadIdx.x / LANES % 2, run = min(own, runs - 1);
        float* values = x.row(band.first + run / runs_per_row) + run % runs_per_row * norm.size;
        const Statistics statistics = measure(norm, values);
        for (int i = threadIdx.x % LANES; own < runs && i < norm.size; i += LANES)
            values[i] = normalised(statistics, values[i], __ldg(&norm.gain[i]), norm.bias ? __ldg(&norm.bias[i]) : 0);
    }
}

DEVICE void rotate(Band band, const Columns& x, const Rotate& by) {
    band.for_each(x.count / by.head_size * by.pairs, [&](int row, int i) {
        const int pair = i % by.pairs;
        float* head = x.row(row) + i / by.pairs * by.head_size;
        const float a = head[pair], b = head[by.pairs + pair];
        const float cos = by.cosines[row * by.stride + pair], sin = by.sines[row * by.stride + pair];
        head[pair] = a * cos - b * sin;
        head[by.pairs + pair] = b * cos + a * sin;
    });
}

DEVICE void store_heads(Band band, const Columns& x, const CacheLayer& layer) {
    const int size = layer.padded_size();
    band.for_each(2 * layer.kv_heads * size, [&](int row, int i) {
        const int head = i / size, dimension = i % size;
        const float value = dimension < layer.head_size ? x.row(row)[head * layer.head_size + dimension] : 0;
        if (layer.is_f16) store<F16>(layer, row, head, dimension, value);
        else store<float>(layer, row, head, dimension, value);
    });
}

DEVICE void divide(Band band, const Columns& x, const Divide& into) {
    struct Memory { double products[THREADS]; };
    double* products = shared<Memory>().products;
    const int thread = threadIdx.x, channels = into.outliers.count - 1;
    for (int row = band.first; row < band.first + band.rows; row++) {
        float *values = x.row(row), *outliers = into.outliers.row(row);
        double centre_logit = 0;
        for (int first = 0; first < x.count; first += THREADS) {
            if (first + thread < x.count) products[thread] = double(values[first + thread]) * into.centre[first + thread];
            __syncthreads();
            for (int i = 0; thread == 0 && i < min(THREADS, x.count - first); i++) centre_logit += products[i];
            __syncthreads();
        }
        if (thread == 0) outliers[channels] = float(centre_logit);
        if (thread < channels) {
            outliers[thread] = values[into.channels[thread]];
            values[into.channels[thread]] = 0;
        }
    }
}

// Most products have this at their end, so it is not inlined.
__device__ __noinline__ void run(const RowOperations& operations, Band band) {
    using Kind = RowOperation::Kind;
    for (int index = 0; index < operations.count; index++) {
        const RowOperation& op = operations.list[index];
        const Columns x = op.x;
        switch (op.kind) {
            case Kind::Gather:
                band.set(x, [g = op.gather](int row, int i) { return g.from.row(g.indices ? g.indices[row] : row)[i]; });
                break;
            case Kind::Scale: band.set(x, [x, s = op.scale](int row, int i) { return x.row(row)[i] * s.factor; }); break;
            case Kind::Multiply:
                band.set(x, [x, m = op.multiply](int row, int i) { return x.row(row)[i] * m.factors.row(row)[i]; });
                break;
            case Kind::Add:
                band.set(x, [x, a = op.add](int row, int i) { return x.row(row)[i] + a.factor * a.y.row(row)[i]; });
                break;
            case Kind::Normalise: normalise(band, x, op.norm); break;
            case Kind::Rotate: rotate(band, x, op.rotate); break;
            case Kind::Store: store_heads(band, x, op.cache); break;
            case Kind::Divide: divide(band, x, op.divide); break;
        }
        __syncthreads();
    }
}
