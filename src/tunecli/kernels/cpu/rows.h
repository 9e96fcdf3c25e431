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

// Each byte of a 4-bit weight holds two indices into its 16 levels, the first in its upper half.
struct Levels {
    float pairs[256][2];

    Levels(const float* levels) {
        for (int byte = 0; byte < 256; byte++) pairs[byte][0] = levels[byte >> 4], pairs[byte][1] = levels[byte & 15];
    }

    INLINE void expand(const uint8_t* block, float scale, Number* output) const {
        ALIGNED float values[QUANTISED_BLOCK];
        for (Size at = 0; at < QUANTISED_BLOCK; at += 2) memcpy(values + at, pairs[block[at / 2]], 8);
        for (Size at = 0; at < QUANTISED_BLOCK; at += LANES) store(output + at, load(values + at) * scale);
    }
};
