// The blocks of a layer, which training and decoding each run in one call.
#pragma once
#include "rows.h"

// The structs are as in blocks.py. A linear layer has `weight` or else `four_bit`, and an adapter if it has a rank.
struct Linear {
    Size inputs, outputs, rank;
    const Number *weight, *bias, *down, *up, *gain;
    FourBit four_bit;
    const uint16_t* narrow;  // `weight` again, if bf16 holds it exactly: half as much to read
    const Words* quantised;  // in int8, which is then read instead
    // For the backward pass. `up` is B times the scale, and `gain` is DoRA's magnitude over `norms`, less one.
    double scale;
    const float* norms;
    float *d_down, *d_up, *d_magnitude;
};

struct Norm {
    Size width;
    float epsilon, offset;
    const Number* weight;
};

struct Mlp {
    Size count, is_gelu;
    Linear inputs[3], output;
};

struct Heads {
    Size heads, key_heads, width;
    float scale, softcap;
    const float* sinks;
};

struct AttentionBlock {
    Size count, repeats_angles;
    Linear inputs[3], output;
    Heads heads;
    Norm norms[2];
};

INLINE Floats finished(const Linear& layer, Floats totals, Size first, Size count) {
    if (layer.gain) totals = as_number(totals + totals * load(layer.gain + first, count));  // as torch rounds it
    return layer.bias ? totals + load(layer.bias + first, count) : totals;
}
