// The kernels that the host launches. Each takes one struct, which `launch.rs` mirrors.
//
// They give the CPU's bits only if no multiplication is fused with an addition, which `nvcc.options` sees to.
#include "attention.cuh"
#include "candidates.cuh"
#include "float_product.cuh"
#include "integer_product.cuh"

#ifdef __CUDACC__
// Asking for room for two blocks gives each thread up to 128 registers.
#define KERNEL(name, Arguments, ...)                                                                             \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) name(const __grid_constant__ Arguments arguments) { \
        __VA_ARGS__(arguments);                                                                                  \
    }
#endif

DEVICE void run_on_one_row(const RowOperations& operations) { apply_all(operations, Band{int(blockIdx.x), 1}); }

// The number in a product's name is how many rows a block takes.
#define PRODUCTS(format, kind, Format)                                        \
    KERNEL(product_##format##_1, Product, kind##_product_of_row<Format>)      \
    KERNEL(product_##format##_16, Product, kind##_product_of_tile<Format, 1>) \
    KERNEL(product_##format##_64, Product, kind##_product_of_tile<Format, 4>)

PRODUCTS(f32, float, float)
PRODUCTS(f16, float, F16)
PRODUCTS(bf16, float, Bf16)
PRODUCTS(q8, integer, Q8)
PRODUCTS(q4, integer, Q4)
KERNEL(attention_f32, Attention, attend<float>)
KERNEL(attention_f16, Attention, attend<F16>)
KERNEL(rowwise, RowOperations, run_on_one_row)
KERNEL(block_copies, BlockCopies, copy_blocks)
KERNEL(candidates, Selection, select_candidates)
