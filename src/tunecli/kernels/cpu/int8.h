// Matrices in 8-bit integers, with a scale for each column and each SCALED numbers of the depth.
//
// A few of a transformer's activations are hundreds of times the rest, and would leave those no digits. So both
// operands are first turned by a Hadamard matrix along the depth, which spreads each number over TURNED of them and
// leaves the product as it was (Ashkboos et al. 2024).
#pragma once
#include "panels.h"

constexpr Size TURNED = 64, SCALED = 256;

// SCALED numbers of LANES columns, or fewer at the depth's end. A word holds four of one column. The instructions
// multiply unsigned bytes by signed ones, so a left operand has 128 added, which the right one's `starts` take off.
struct Quantised {
    Floats scales;
    Ints starts;
    Words words[SCALED / 4];
};

// How many vectors a depth takes. `tunecli.kernels.cpu.products` has the same sum.
INLINE Size vectors_of(Size depth) { return pieces(depth, TURNED) * TURNED / 4 + 2 * pieces(depth, SCALED); }

#ifdef VNNI
constexpr bool ADDS_IN_16_BITS = false;
#else
constexpr bool ADDS_IN_16_BITS = true;  // four products at a time, which saves a quarter of the multiplications
#endif

template <Size COUNT, Size APART = 1> INLINE void hadamard(Floats* values) {
    UNROLLED for (Size at = 0; at < COUNT; at++)
        if (!(at & APART)) {
            Floats a = values[at], b = values[at + APART];
            values[at] = a + b, values[at + APART] = a - b;
        }
    if constexpr (2 * APART < COUNT) hadamard<COUNT, 2 * APART>(values);
}

INLINE Floats size_of(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

// Turns TURNED rows, and returns the size that becomes 127. Four products with bytes of up to 255 fit 16 bits only
// if the right operand's four, of either sign, come to 128 at the most, of which rounding may take 2.
template <bool IS_RIGHT> INLINE Floats turn(Floats* turned, const Matrix& matrix, Size start, Size first) {
    constexpr Size SQUARES = TURNED / LANES;
    for (Size index = 0; index < SQUARES; index++) {
        Floats square[LANES];
        read_square<false>(square, matrix, start + index * LANES, first);
        hadamard<LANES>(square);
        UNROLLED for (Size row = 0; row < LANES; row++) turned[row * SQUARES + index] = square[row];
    }
    Floats peak = {};
    for (Floats* own = turned; own < turned + TURNED; own += SQUARES) {
        hadamard<SQUARES>(own);
        UNROLLED for (Floats* four = own; four < own + SQUARES; four += 4) {
            Floats a = size_of(four[0]), b = size_of(four[1]), c = size_of(four[2]), d = size_of(four[3]);
            Floats of_one_sign = (a + b + (c + d) + size_of(four[0] + four[1] + (four[2] + four[3]))) * (127 / 252.f);
            peak = larger(IS_RIGHT && ADDS_IN_16_BITS ? of_one_sign : larger(larger(a, b), larger(c, d)), peak);
        }
    }
    return peak;
}

template <bool IS_RIGHT> static void quantise(Quantised& to, const Matrix& matrix, Size start, Size first) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    Floats turned[SCALED], peak = {}, spoilt = {};
    Size depth = 0;
    for (; depth < SCALED && start + depth < matrix.depth; depth += TURNED) {
        peak = larger(turn<IS_RIGHT>(turned + depth, matrix, start + depth, first), peak);
        spoilt += turned[depth] * 0;  // NaN if any number was, or infinite, so that divergence still shows
    }
    Floats factor = 127 / larger(peak, splat(1e-30f));
    Ints offsets = {};
    const Words added[] = {0x80808080 + Words{}, 0x80808080 + Words{}};
    for (Size at = 0; at < depth; at += 8) {
        Words words[2] = {};
        UNROLLED for (Size place = 0; place < 8; place++) {  // each four lie in the same halves of the two words
            Words byte = (Words)(turned[at + place] * factor + ROUNDER) & 255;
            words[place / 2 % 2] |= byte << 8 * (place % 2 + place / 4 * 2);
        }
        UNROLLED for (Size word = 0; word < 2; word++) to.words[at / 4 + word] = words[word] ^ (IS_RIGHT ? 0 : 0x80808080);
        if (IS_RIGHT) offsets = add_byte_products(offsets, added, words);
    }
    to.scales = peak / (127 * sqrtf(TURNED)) + spoilt, to.starts = -offsets;
}

// sums[ROWS, 2 * LANES] += the product of `depth` numbers of the left's lanes from `lane` on, and of two rights.
template <Size ROWS>
INLINE void add_quantised_tile(float* sums, Size stride, const Quantised& left, Size lane, const Quantised& first,
                               const Quantised& second, Size depth) {
    Ints totals[ROWS][2];
    UNROLLED for (Size row = 0; row < ROWS; row++) totals[row][0] = first.starts, totals[row][1] = second.starts;
    const uint32_t* lefts = (const uint32_t*)left.words + lane;
    for (Size at = 0, end = pieces(depth, TURNED) * (TURNED / 4); at < end; at += 2) {
        Words rights[2][2] = {{first.words[at], first.words[at + 1]}, {second.words[at], second.words[at + 1]}};
        UNROLLED for (Size row = 0; row < ROWS; row++) {
            Words own[] = {lefts[at * LANES + row] + Words{}, lefts[(at + 1) * LANES + row] + Words{}};
            UNROLLED for (Size side = 0; side < 2; side++)
                totals[row][side] = add_byte_products(totals[row][side], own, rights[side]);
        }
    }
    UNROLLED for (Size row = 0; row < ROWS; row++)
        UNROLLED for (Size side = 0; side < 2; side++) {
            float* own = sums + row * stride + side * LANES;
            Floats scales = (side ? second : first).scales * left.scales[lane + row];
            store(own, load(own) + __builtin_convertvector(totals[row][side], Floats) * scales);
        }
}
