// Matrices in 8-bit integers, with a scale for each column and each SCALED numbers of the depth.
//
// A few of a transformer's activations are hundreds of times the rest, and would leave those no digits. So both
// operands are first turned by a Hadamard matrix along the depth, which spreads each number over TURNED of them and
// leaves the product as it was (Ashkboos et al. 2024).
#pragma once
#include "panels.h"

#ifdef VNNI
constexpr bool ADDS_IN_16_BITS = false;
#else
constexpr bool ADDS_IN_16_BITS = true;  // to widen every sum would double the multiplications
#endif

constexpr Size TURNED = 64, SCALED = ADDS_IN_16_BITS ? 64 : 256;

// A sum of 32 products in 16 bits may wrap on the way, so long as its end fits. By Cauchy-Schwarz it does if the two
// sides' root mean squares, to which rounding adds at most a half, multiply to less than 2^15 / 32.
constexpr float LEFT_RMS = 32, RIGHT_RMS = 31;
static_assert((LEFT_RMS + 0.5) * (RIGHT_RMS + 0.5) < 32768 / 32);

// Turned numbers whose peak is this near their root mean square come of one outlier, beside which that limit would
// round the rest away. A left operand then takes the bytes' whole range, and its products are added in 32 bits.
constexpr float OUTLIER_CREST = 1.3;

// SCALED numbers of LANES columns, or fewer at the depth's end. A word holds four of one column. The instructions
// multiply unsigned bytes by signed ones, so a left operand has 128 added, which the right one's `sums` take off.
struct Quantised {
    Floats scales;
    union {
        Ints sums;          // of a right operand's bytes, as `add_byte_products` keeps them
        uint32_t outliers;  // of a left operand: a bit for each column
    };
    Words words[SCALED / 4];
};

// How many vectors a depth takes. `tunecli.kernels.cpu.products` has the same sum.
constexpr Size vectors_of(Size depth) { return pieces(depth, TURNED) * TURNED / 4 + 2 * pieces(depth, SCALED); }

template <Size COUNT, Size APART = 1> INLINE void hadamard(Floats* values) {
    UNROLLED for (Size at = 0; at < COUNT; at++)
        if (!(at & APART)) {
            Floats a = values[at], b = values[at + APART];
            values[at] = a + b, values[at + APART] = a - b;
        }
    if constexpr (2 * APART < COUNT) hadamard<COUNT, 2 * APART>(values);
}

INLINE Floats size_of(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

// Turns TURNED rows, and returns their peak. In 16 bits, a right operand's peak covers the sum of the two numbers in
// half a word too, or their products with 255 would saturate.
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
        UNROLLED for (Floats* two = own; two < own + SQUARES; two += 2) {
            Floats size = larger(size_of(two[0]), size_of(two[1]));
            peak = larger(IS_RIGHT && ADDS_IN_16_BITS ? larger(size, size_of(two[0] + two[1])) : size, peak);
        }
    }
    return peak;
}

// The larger root mean square of TURNED numbers' two parts, which go into the lower and the upper halves of words.
INLINE Floats rms_of(const Floats* turned) {
    Floats squares[4] = {};
    UNROLLED for (Size at = 0; at < TURNED; at++) squares[at % 4] += turned[at] * turned[at];
    Floats means = larger(squares[0] + squares[1], squares[2] + squares[3]) / (TURNED / 2);
    for (Size lane = 0; lane < LANES; lane++) means[lane] = sqrtf(means[lane]);
    return means;
}

template <bool IS_RIGHT> static void quantise(Quantised& to, const Matrix& matrix, Size start, Size first) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    Floats turned[SCALED], peak = {}, spoilt = {};
    Size depth = 0;
    for (; depth < SCALED && start + depth < matrix.depth; depth += TURNED) {
        peak = larger(turn<IS_RIGHT>(turned + depth, matrix, start + depth, first), peak);
        spoilt += turned[depth] * 0;  // NaN if any number was, or infinite, so that divergence still shows
    }
    peak = larger(peak, splat(1e-15f));  // far smaller numbers have squares that a float loses
    to.sums = Ints{};
    if (ADDS_IN_16_BITS) {
        const Floats rms = rms_of(turned);
        const Ints is_outlier = IS_RIGHT ? Ints{} : peak < OUTLIER_CREST * rms;
        peak = is_outlier ? peak : larger(peak, rms * (127 / (IS_RIGHT ? RIGHT_RMS : LEFT_RMS)));
        for (Size lane = 0; !IS_RIGHT && lane < LANES; lane++) to.outliers |= is_outlier[lane] & 1 << lane;
    }
    const Floats factor = 127 / peak;
    Ints sums = {};
    for (Size at = 0; at < depth; at += 4) {
        Words word = {};
        UNROLLED for (Size place = 0; place < 4; place++)
            word |= ((Words)(turned[at + place] * factor + ROUNDER) & 255) << 8 * place;
        to.words[at / 4] = word ^ (IS_RIGHT ? 0 : 0x80808080);
        if (IS_RIGHT) sums = add_byte_products(sums, 0x01010101 + Words{}, word);
    }
    if (IS_RIGHT) to.sums = sums;
    to.scales = peak / (127 * sqrtf(TURNED)) + spoilt;
}

// sums[ROWS, 2 * LANES] += the product of `depth` numbers of the left's lanes from `lane` on, and of two rights.
// Sums are exact in either width, so an outlier in one row changes no other.
template <Size ROWS, bool IN_16_BITS = ADDS_IN_16_BITS>
INLINE void add_quantised_tile(float* sums, Size stride, const Quantised& left, Size lane, const Quantised& first,
                               const Quantised& second, Size depth) {
    if constexpr (IN_16_BITS)
        if (__builtin_expect(left.outliers >> lane & ((1 << ROWS) - 1), 0))
            return add_quantised_tile<ROWS, false>(sums, stride, left, lane, first, second, depth);
    Ints totals[ROWS][2];
    UNROLLED for (Size side = 0; side < 2; side++) {
        const Ints own = (side ? second : first).sums;
        UNROLLED for (Size row = 0; row < ROWS; row++)
            totals[row][side] = IN_16_BITS ? (Ints)-((Shorts)own << 7) : whole_sums(own) * -128;
    }
    const uint32_t* lefts = (const uint32_t*)left.words + lane;
    const Size words = SCALED == TURNED ? TURNED / 4 : pieces(depth, TURNED) * (TURNED / 4);
    _Pragma("GCC unroll 2") for (Size at = 0; at < words; at++) {
        const Words rights[] = {first.words[at], second.words[at]};
        UNROLLED for (Size row = 0; row < ROWS; row++)
            UNROLLED for (Size side = 0; side < 2; side++) {
                const Words own = lefts[at * LANES + row] + Words{};
                Ints& total = totals[row][side];
                if (IN_16_BITS == ADDS_IN_16_BITS) total = add_byte_products(total, own, rights[side]);
                else total += whole_sums(add_byte_products(Ints{}, own, rights[side]));
            }
    }
    UNROLLED for (Size row = 0; row < ROWS; row++)
        UNROLLED for (Size side = 0; side < 2; side++) {
            float* own = sums + row * stride + side * LANES;
            const Ints total = IN_16_BITS ? whole_sums(totals[row][side]) : totals[row][side];
            Floats scales = (side ? second : first).scales * left.scales[lane + row];
            store(own, load(own) + __builtin_convertvector(total, Floats) * scales);
        }
}
