// The activations and the 4-bit weights, which training and decoding share.
#pragma once
#include "threads.h"

INLINE Floats sigmoid(Floats x) {
    Floats small = exp2_of(larger(x, -x) * -LOG2_E);  // exp(-|x|), which can't overflow
    return (x < 0 ? small : splat(1)) / (1 + small);
}

// SiLU is x * sigmoid(x), and GELU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x^2)).
constexpr float LINEAR = 1.5957691216f, CUBIC = LINEAR * 0.044715f;

INLINE Floats opening(Floats x, bool is_gelu) { return sigmoid(is_gelu ? x * (LINEAR + CUBIC * x * x) : x); }

constexpr Size QUANTISED_BLOCK = 64;  // weights that have one scale

// As bitsandbytes stores it; `four_bit.py` has the same fields. With `scale_codes`, the blocks' scales are themselves
// quantised, and `scales` has one number for each `scales_block` of them.
struct FourBit {
    const uint8_t *packed, *scale_codes;
    const float *levels, *scales, *scale_levels;
    Size scales_block;
    float offset;

    INLINE float scale(Size block) const {
        if (!scale_codes) return scales[block];
        volatile float product = scale_levels[scale_codes[block]] * scales[block / scales_block];  // rounded, not fused
        return product + offset;
    }
};

// Each byte of a 4-bit weight holds two indices into its 16 levels, the first in its upper half.
struct Levels {
    const FourBit weight;
    float pairs[256][2];

    Levels(const FourBit& weight) : weight(weight) {
        const float* levels = weight.levels;
        for (int byte = 0; byte < 256; byte++) pairs[byte][0] = levels[byte >> 4], pairs[byte][1] = levels[byte & 15];
    }

    INLINE void expand(Size index, Number* output) const {
        const uint8_t* block = weight.packed + index * QUANTISED_BLOCK / 2;
        const float scale = weight.scale(index);
        ALIGNED float values[QUANTISED_BLOCK];
        for (Size at = 0; at < QUANTISED_BLOCK; at += 2) memcpy(values + at, pairs[block[at / 2]], 8);
        for (Size at = 0; at < QUANTISED_BLOCK; at += LANES) store(output + at, load(values + at) * scale);
    }
};
