// Products of matrices small enough for the first-level cache, whose sides are multiples of BLOCK.
//
// A bf16 multiplier takes two numbers times two others and adds both to a float. A left operand is then row-major as
// usual, and a right one has its rows interleaved in pairs. The fp32 multiplier's operands are plain.
#pragma once
#include "vectors.h"

constexpr Size BLOCK = 32;

#ifdef MULTIPLIER_FP32
using Operand = float;
constexpr Size PAIR = 1;
INLINE Words interleaved(const Floats* rows) { return (Words)rows[0]; }
#else
using Operand = uint16_t;
constexpr Size PAIR = 2;
INLINE Words interleaved(const Floats* rows) { return rounded(rows[0]) >> 16 | (rounded(rows[1]) & 0xffff0000); }
#endif

// Writes `vector_at(row, column)`, which holds LANES columns, as a left operand.
template <class Source> INLINE void pack_left(Operand* to, Size rows, Size columns, Source vector_at) {
    for (Size row = 0; row < rows; row++)
        for (Size column = 0; column < columns; column += LANES)
            store(to + row * columns + column, vector_at(row, column));
}

// The same as a right operand.
template <class Source> INLINE void pack_right(Operand* to, Size rows, Size columns, Source vector_at) {
    for (Size row = 0; row < rows; row += PAIR)
        for (Size column = 0; column < columns; column += LANES) {
            Floats pair[PAIR];
            UNROLLED for (Size member = 0; member < PAIR; member++) pair[member] = vector_at(row + member, column);
            Words words = interleaved(pair);
            memcpy(to + row * columns + column * PAIR, &words, sizeof words);
        }
}

// Of 32-bit words. So it also turns a left operand into the right operand of its transpose, and back.
static void transpose(void* to, const void* from, Size rows, Size columns, Size stride) {
    using Four = uint32_t __attribute__((vector_size(16), aligned(4), may_alias));
    for (Size row = 0; row < rows; row += 4)
        for (Size column = 0; column < columns; column += 4) {
            Four in[4];
            UNROLLED for (Size i = 0; i < 4; i++)
                in[i] = *(const Four*)((const uint32_t*)from + (row + i) * stride + column);
            UNROLLED for (Size i = 0; i < 4; i++)
                *(Four*)((uint32_t*)to + (column + i) * rows + row) = Four{in[0][i], in[1][i], in[2][i], in[3][i]};
        }
}

#ifdef MULTIPLIER_AMX
#include "tiles.h"

// result[rows, columns] += left[rows, depth] right[depth, columns], or = without ADD. Tiles 0 to 3 hold the quarters
// of a block of the result.
template <bool ADD>
static void multiply(float* result, const Operand* left, const Operand* right, Size rows, Size depth, Size columns) {
    constexpr Size HALF = BLOCK / 2;
    const Size wide = columns * sizeof(float), deep = depth * sizeof(Operand);
    for (Size row = 0; row < rows; row += BLOCK)
        for (Size column = 0; column < columns; column += BLOCK) {
            float *upper = result + row * columns + column, *lower = upper + HALF * columns;
            if (ADD) {
                load_tile<0>(upper, wide), load_tile<1>(upper + HALF, wide);
                load_tile<2>(lower, wide), load_tile<3>(lower + HALF, wide);
            } else {
                zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
            }
            for (Size step = 0; step < depth; step += BLOCK) {
                const Operand *lefts = left + row * depth + step, *rights = right + step * columns + column * PAIR;
                load_tile<4>(lefts, deep), load_tile<5>(lefts + HALF * depth, deep);
                load_tile<6>(rights, wide), load_tile<7>(rights + HALF * PAIR, wide);
                add_tile_product<0, 4, 6>(), add_tile_product<1, 4, 7>();
                add_tile_product<2, 5, 6>(), add_tile_product<3, 5, 7>();
            }
            store_tile<0>(upper, wide), store_tile<1>(upper + HALF, wide);
            store_tile<2>(lower, wide), store_tile<3>(lower + HALF, wide);
        }
}

#else
struct Tiles {};

INLINE Floats add_product(Floats sum, Words left, Words right) {
#ifdef MULTIPLIER_BF16
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));  // its header takes longer to compile than we do
    return sum;
#else
    return sum + (Floats)left * (Floats)right;
#endif
}

constexpr Size HEIGHT = LANES / 2;  // two vectors of sums for each of these rows fill half the registers

// result[HEIGHT, VECTORS * LANES] += left[HEIGHT, depth] right[depth, VECTORS * LANES], or = without ADD.
template <bool ADD, Size VECTORS>
INLINE void multiply_tile(float* result, Size result_stride, const Operand* left, Size left_stride,
                          const Operand* right, Size right_stride, Size depth) {
    Floats sums[HEIGHT * VECTORS];
    auto place = [=](Size i) { return result + i / VECTORS * result_stride + i % VECTORS * LANES; };
    UNROLLED for (Size i = 0; i < HEIGHT * VECTORS; i++) sums[i] = ADD ? load(place(i)) : Floats{};
    for (Size step = 0; step < depth; step += PAIR) {
        Words rights[VECTORS];
        UNROLLED for (Size i = 0; i < VECTORS; i++)
            memcpy(rights + i, right + step * right_stride + i * LANES * PAIR, 4 * LANES);
        UNROLLED for (Size i = 0; i < HEIGHT * VECTORS; i++) {
            uint32_t word;
            memcpy(&word, left + i / VECTORS * left_stride + step, sizeof word);
            sums[i] = add_product(sums[i], word + Words{}, rights[i % VECTORS]);
        }
    }
    UNROLLED for (Size i = 0; i < HEIGHT * VECTORS; i++) store(place(i), sums[i]);
}

// result[rows, columns] += left[rows, depth] right[depth, columns], or = without ADD.
template <bool ADD>
__attribute__((noinline)) static void multiply(float* result, const Operand* left, const Operand* right, Size rows,
                                               Size depth, Size columns) {
    for (Size row = 0; row < rows; row += HEIGHT)
        for (Size column = 0; column < columns; column += 2 * LANES)
            multiply_tile<ADD, 2>(result + row * columns + column, columns, left + row * depth, depth,
                                  right + column * PAIR, columns, depth);
}

#endif
