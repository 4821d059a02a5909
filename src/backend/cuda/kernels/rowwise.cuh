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
struct Gather {
    Columns from;
    const int* indices;
};
struct Scale {
    float factor;
};
struct Multiply {
    Columns factors;
};
struct Add {
    Columns y;
    float factor;
};
struct Rotate {
    const float* cosines;
    const float* sines;
    int stride;
    int pairs;
    int head_size;
};
// Takes a row apart for a split head, as `Centring::divide` does.
struct SplitOutliers {
    Columns outliers;
    const float* centre;
    const int* channels;
};

struct RowOperation {
    enum class Kind : long long { Gather, Normalise, Scale, Multiply, Add, Rotate, Store, SplitOutliers } kind;
    // What it changes, or for `Store`, what it stores.
    Columns x;
    union {
        Gather gather;
        Norm norm;
        Scale scale;
        Multiply multiply;
        Add add;
        Rotate rotate;
        CacheLayer cache;
        SplitOutliers split;
    };
};

struct RowOperations {
    long long count;
    RowOperation list[6];
};

// The rows that a block works on.
struct Band {
    int first;
    int rows;

    // Shares `width` elements of each row among the block's threads: `use(row, i, load(row, i))`.
    template <class Load, class Use> DEVICE void for_each(int width, Load load, Use use) const {
        in_batches<4>(
            threadIdx.x, rows * width, THREADS, [&](int i) { return load(first + i / width, i % width); },
            [&](int i, auto loaded) { use(first + i / width, i % width, loaded); });
    }
    template <class Value> DEVICE void set(Columns x, Value value) const {
        for_each(x.count, value, [&](int row, int i, float result) { x.row(row)[i] = result; });
    }
};

// A row that is longer than the norm is normalised in runs of its size, half a warp for each.
DEVICE void normalise(Band band, Columns x, Norm norm) {
    const int runs_per_row = x.count / norm.size, runs = band.rows * runs_per_row;
    for (int pair = threadIdx.x / WARP * 2; pair < runs; pair += HALF_WARPS) {
        const int own = pair + threadIdx.x / LANES % 2, run = min(own, runs - 1);
        float* values = x.row(band.first + run / runs_per_row) + run % runs_per_row * norm.size;
        const Statistics of_run = measure(norm, values);
        struct Terms {
            float x, gain, bias;
        };
        in_batches<8>(
            threadIdx.x % LANES, own < runs ? norm.size : 0, LANES,
            [&](int i) { return Terms{values[i], norm.gain[i], norm.bias ? norm.bias[i] : 0}; },
            [&](int i, Terms terms) { values[i] = normalised(of_run, terms.x, terms.gain, terms.bias); });
    }
}

// Element `i` of a head turns with element `pairs + i`, by angle `i`.
DEVICE void rotate(Band band, Columns x, Rotate by) {
    struct Pair {
        float* first;
        float a, b, cos, sin;
    };
    auto load = [&](int row, int i) {
        float* first = x.row(row) + i / by.pairs * by.head_size + i % by.pairs;
        const int angle = row * by.stride + i % by.pairs;
        return Pair{first, first[0], first[by.pairs], by.cosines[angle], by.sines[angle]};
    };
    band.for_each(x.count / by.head_size * by.pairs, load, [&](int, int, Pair pair) {
        pair.first[0] = pair.a * pair.cos - pair.b * pair.sin;
        pair.first[by.pairs] = pair.b * pair.cos + pair.a * pair.sin;
    });
}

// `x` is the heads of the keys, and then those of the values.
template <class T> DEVICE void store_heads(Band band, Columns x, CacheLayer layer) {
    const int size = layer.padded_size();
    struct Entry {
        float value;
        T* slot;
    };
    auto load = [&](int row, int i) {
        const int head = i / size, dimension = i % size;
        const bool is_key = head < layer.kv_heads;
        const CachedHead<T> cached(layer, row, is_key ? head : head - layer.kv_heads);
        const int position = cached.row.position;
        return Entry{dimension < layer.head_size ? x.row(row)[head * layer.head_size + dimension] : 0,
                     is_key ? cached.key(position, dimension) : cached.value(position, dimension)};
    };
    band.for_each(2 * layer.kv_heads * size, load, [](int, int, Entry entry) { narrow(entry.value, entry.slot); });
}

DEVICE void split_outliers(Band band, Columns x, SplitOutliers into) {
    struct Memory {
        double products[THREADS];
    };
    double* products = shared<Memory>().products;
    const int thread = threadIdx.x, channels = into.outliers.count - 1;
    for (int row = band.first; row < band.first + band.rows; row++) {
        float *values = x.row(row), *outliers = into.outliers.row(row);
        double centre_logit = 0;
        for (int first = 0; first < x.count; first += THREADS) {
            if (first + thread < x.count)
                products[thread] = double(values[first + thread]) * into.centre[first + thread];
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
__device__ __noinline__ void apply_all(const RowOperations& operations, Band band) {
    using Kind = RowOperation::Kind;
    for (int index = 0; index < operations.count; index++) {
        const RowOperation& op = operations.list[index];
        const Columns x = op.x;
        switch (op.kind) {
            case Kind::Gather:
                band.set(x,
                         [g = op.gather](int row, int i) { return g.from.row(g.indices ? g.indices[row] : row)[i]; });
                break;
            case Kind::Scale:
                band.set(x, [x, s = op.scale](int row, int i) { return x.row(row)[i] * s.factor; });
                break;
            case Kind::Multiply:
                band.set(x, [x, m = op.multiply](int row, int i) { return x.row(row)[i] * m.factors.row(row)[i]; });
                break;
            case Kind::Add:
                band.set(x, [x, a = op.add](int row, int i) { return x.row(row)[i] + a.factor * a.y.row(row)[i]; });
                break;
            case Kind::Normalise: normalise(band, x, op.norm); break;
            case Kind::Rotate: rotate(band, x, op.rotate); break;
            case Kind::Store:
                if (op.cache.is_f16) store_heads<F16>(band, x, op.cache);
                else store_heads<float>(band, x, op.cache);
                break;
            case Kind::SplitOutliers: split_outliers(band, x, op.split); break;
        }
        __syncthreads();
    }
}
