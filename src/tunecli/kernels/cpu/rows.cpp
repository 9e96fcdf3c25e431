// Kernels that go over each row of a matrix once or twice. `tunecli.kernels.ops.Ops` says what each computes.
#pragma once
#include "rows.h"

extern "C" void rms_norm(Size rows, Size width, const Number* x, const Number* weight, float epsilon, float offset,
                         Number* output, float* inverse_rms) {
    for_each_row(rows, width, [=](Size row) {
        const Number* own = x + row * width;
        Floats squares = {};
        along(width, [&](Size at, Size count) { squares += load(own + at, count) * load(own + at, count); });
        float factor = inverse_rms[row] = 1 / sqrtf(sum_of(squares) / width + epsilon);
        along(width, [&](Size at, Size count) {
            Floats gain = load(weight + at, count) + offset;
            store(output + row * width + at, load(own + at, count) * factor * gain, count);
        });
    });
}

extern "C" void rms_norm_backward(Size rows, Size width, const Number* d_output, const Number* x, const Number* weight,
                                  const float* inverse_rms, float offset, Number* d_x) {
    for_each_row(rows, width, [=](Size row) {
        const Number *own = x + row * width, *d_own = d_output + row * width;
        auto d_unit = [=](Size at, Size count) {
            return load(d_own + at, count) * (load(weight + at, count) + offset);
        };
        Floats products = {};
        along(width, [&](Size at, Size count) { products += d_unit(at, count) * load(own + at, count); });
        float factor = inverse_rms[row], along_x = sum_of(products) * factor * factor / width;
        along(width, [&](Size at, Size count) {
            store(d_x + row * width + at, (d_unit(at, count) - load(own + at, count) * along_x) * factor, count);
        });
    });
}

extern "C" void rotary(Size tokens, Size heads, Size width, const Number* x, const Number* cos, const Number* sin,
                       float direction, Number* output) {
    for_each_row(tokens, heads * width, [=](Size token) {
        along(width / 2, [=](Size at, Size count) {
            Size low = token * width + at, high = low + width / 2;
            Floats cos_low = load(cos + low, count), sin_low = load(sin + low, count) * direction;
            Floats cos_high = load(cos + high, count), sin_high = load(sin + high, count) * direction;
            for (Size head = 0; head < heads; head++) {
                Size first = (token * heads + head) * width + at, second = first + width / 2;
                Floats a = load(x + first, count), b = load(x + second, count);
                store(output + first, a * cos_low - b * sin_low, count);
                store(output + second, b * cos_high + a * sin_high, count);
            }
        });
    });
}

extern "C" void gelu(Size rows, Size width, const Number* input, Number* output) {
    for_each_row(rows, width, [=](Size row) {
        along(width, [=](Size column, Size count) {
            Floats x = load(input + row * width + column, count);
            store(output + row * width + column, x * opening(x, true), count);
        });
    });
}

extern "C" void glu(Size rows, Size width, Size is_gelu, const Number* gate, const Number* up, Number* product) {
    for_each_row(rows, width, [=](Size row) {
        along(width, [=](Size column, Size count) {
            Size at = row * width + column;
            Floats x = load(gate + at, count);
            store(product + at, x * opening(x, is_gelu) * load(up + at, count), count);
        });
    });
}

// `d_gate` comes in holding the product's gradient.
extern "C" void glu_backward(Size rows, Size width, Size is_gelu, const Number* gate, const Number* up, Number* d_gate,
                             Number* d_up, Number* product) {
    for_each_row(rows, width, [=](Size row) {
        along(width, [=](Size column, Size count) {
            Size at = row * width + column;
            Floats x = load(gate + at, count), open = opening(x, is_gelu), activated = x * open;
            Floats other = load(up + at, count), d_product = load(d_gate + at, count);
            Floats steepened = is_gelu ? activated * (LINEAR + 3 * CUBIC * x * x) : activated;
            store(product + at, activated * other, count);
            store(d_up + at, d_product * activated, count);
            store(d_gate + at, d_product * other * (open + steepened * (1 - open)), count);
        });
    });
}

// The factors replace the logits.
extern "C" void exponentiate(Size rows, Size width, Number* logits, float scale, const float* floors, float* peaks,
                             float* masses) {
    for_each_row(rows, width, [=](Size row) {
        Number* own = logits + row * width;
        auto scaled = [=](Size at, Size count) {
            Floats values = load(own + at, count) * scale;
            for (Size lane = count; lane < LANES; lane++) values[lane] = -INFINITY;
            return values;
        };
        Floats highest = splat(floors[row]), mass = {};
        along(width, [&](Size at, Size count) { highest = larger(scaled(at, count), highest); });
        float peak = highest[0];
        for (Size lane = 1; lane < LANES; lane++) peak = highest[lane] > peak ? highest[lane] : peak;
        along(width, [&](Size at, Size count) {
            Floats factors = exp2_of((scaled(at, count) - peak) * LOG2_E);
            mass += factors;
            store(own + at, factors, count);
        });
        peaks[row] = peak, masses[row] = sum_of(mass);
    });
}

extern "C" void expand_4bit(Size blocks, const FourBit& weight, Number* output) {
    const Levels levels(weight);
    for_each_row(blocks, QUANTISED_BLOCK, [&](Size block) { levels.expand(block, output + block * QUANTISED_BLOCK); });
}
