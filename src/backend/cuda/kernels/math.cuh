// `exp` and the activations. Each takes the same steps as in `src/kernels/math.rs`, and so gives the same bits.
#pragma once
#include "common.cuh"

// Unlike `fmaxf` and `fminf`, these keep a NaN in `x`.
DEVICE float at_least(float floor, float x) { return floor > x ? floor : x; }
DEVICE float at_most(float ceiling, float x) { return ceiling < x ? ceiling : x; }

// Horner's rule, highest coefficient first. The first form rounds once for each term, and the second twice.
template <class... Terms> DEVICE float fused_polynomial(float x, float sum, Terms... terms) {
    ((sum = fmaf(sum, x, terms)), ...);
    return sum;
}
template <class... Terms> DEVICE float polynomial(float x, float sum, Terms... terms) {
    ((sum = sum * x + terms), ...);
    return sum;
}

// Adding this rounds to a whole number, and leaves it in the low bits.
constexpr float ROUNDER = 3 << 22;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float SQRT_HALF = 0.7071067811865476f;

DEVICE float exponential(float x) {
    constexpr float FLOOR = -80, CEILING = 88, EXPONENT_BIAS = 127;
    constexpr double LN_2 = 0.6931471805599453;
    constexpr float LN_2_HIGH = float(LN_2), LN_2_LOW = float(LN_2 - LN_2_HIGH);
    const float clamped = at_most(CEILING, at_least(FLOOR, x));
    const float rounded = fmaf(clamped, LOG2_E, ROUNDER + EXPONENT_BIAS);
    const float n = rounded - (ROUNDER + EXPONENT_BIAS);
    const float r = fmaf(n, -LN_2_LOW, fmaf(n, -LN_2_HIGH, clamped));
    const float series = fused_polynomial(r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f);
    return x < FLOOR ? 0 : series * __uint_as_float(__float_as_uint(rounded) << 23);
}

// The CPU takes `erff` from the `libm` crate, and CUDA's own differs from it in the last bits. So these two use the
// same approximations, whose coefficients come from Sun's fdlibm. The first is only for `x` from -40 to -0.001.
DEVICE float libm_exp(float x) {
    const int n = int(LOG2_E * x - .5f);
    const float high = x - n * 6.9314575195e-1f, low = n * 1.4286067653e-6f, r = high - low;
    const float c = r - r * r * polynomial(r * r, -2.7667332906e-3f, 1.6666625440e-1f);
    return (1 + (r * c / (2 - c) - low + high)) * __uint_as_float((127 + n) << 23);
}

DEVICE float libm_erf(float signed_x) {
    const float x = fabsf(signed_x);
    if (x < 0.84375f) {
        const float s = x * x;
        const float above =
            polynomial(s, -2.3763017452e-5f, -5.7702702470e-3f, -2.8481749818e-2f, -3.2504209876e-1f, 1.2837916613e-1f);
        const float below = polynomial(s, -3.9602282413e-6f, 1.3249473704e-4f, 5.0813062117e-3f, 6.5022252500e-2f,
                                       3.9791721106e-1f, 1.f);
        return signed_x + signed_x * (above / below);
    }
    float complement = 0;
    if (x < 1.25f) {
        const float above = polynomial(x - 1, -2.1663755178e-3f, 3.5478305072e-2f, -1.1089469492e-1f, 3.1834661961e-1f,
                                       -3.7220788002e-1f, 4.1485610604e-1f, -2.3621185683e-3f);
        const float below = polynomial(x - 1, 1.1984500103e-2f, 1.3637083583e-2f, 1.2617121637e-1f, 7.1828655899e-2f,
                                       5.4039794207e-1f, 1.0642088205e-1f, 1.f);
        complement = 1 - 8.4506291151e-1f - above / below;
    } else if (x < 6) {
        const float s = 1 / (x * x);
        const float ratio = x < __uint_as_float(0x4036db6d)  // 1 / 0.35
                                ? polynomial(s, -9.8143291473f, -81.287437439f, -184.60508728f, -162.39666748f,
                                             -62.375331879f, -10.558626175f, -0.69385856390f, -9.8649440333e-3f) /
                                      polynomial(s, -6.0424413532e-2f, 6.5702495575f, 108.63500214f, 429.00814819f,
                                                 645.38726807f, 434.56588745f, 137.65776062f, 19.651271820f, 1.f)
                                : polynomial(s, -483.51919556f, -1025.0950928f, -637.56646729f, -160.63638306f,
                                             -17.757955551f, -0.79928326607f, -9.8649431020e-3f) /
                                      polynomial(s, -22.440952301f, 474.52853394f, 2553.0502930f, 3199.8581543f,
                                                 1536.7296143f, 325.79251099f, 30.338060379f, 1.f);
        const float coarse = __uint_as_float(__float_as_uint(x) & 0xffffe000);
        complement = libm_exp(-coarse * coarse - 0.5625f) * libm_exp((coarse - x) * (coarse + x) + ratio) / x;
    }
    return copysignf(1 - complement, signed_x);
}

DEVICE float times_sigmoid(float x, float gate) { return x / (1 + exponential(at_most(50, 0 - gate))); }

enum class Activation : int { Identity, GeluTanh, GeluErf, GeluErfLibm, Relu, Silu };

// It is long, and a tile's threads call it 16 times, so it is not inlined.
__device__ __noinline__ float activate(Activation activation, float x) {
    constexpr float LINEAR = 2 * 1.1283791670955126f * SQRT_HALF;
    switch (activation) {
        case Activation::GeluTanh: return times_sigmoid(x, x * fmaf(x * x, LINEAR * 0.044715f, LINEAR));
        case Activation::GeluErf:
            return times_sigmoid(x, x * fused_polynomial(x * x, 3.6181615e-9f, -2.67271e-7f, 7.945896e-6f,
                                                         -1.1055371e-4f, -6.591604e-5f, 7.266783e-2f, 1.5957689f));
        case Activation::GeluErfLibm: return .5f * x * (1 + libm_erf(x * SQRT_HALF));
        case Activation::Relu: return at_least(0, x);
        case Activation::Silu: return times_sigmoid(x, x);
        default: return x;
    }
}

// `cap * tanh(x / cap)`.
DEVICE float soft_cap(float cap, float x) { return cap - 2 * cap / (1 + exponential(x * (2 / cap))); }
