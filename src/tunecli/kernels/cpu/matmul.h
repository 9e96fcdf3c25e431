// Products of matrices small enough for the first-level cache, whose sides are multiples of BLOCK.
//
// A bf16 multiplier takes two numbers times two others and adds both to a float. A left operand is then row-major as
// usual, and a right one has its rows interleaved in pairs. The fp32 multiplier's operands are plain.
#pragma once
#include <utility>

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

// A piece of a row, as the multiplier takes it.
constexpr Size PIECE = PAIR * LANES;
template <class Stored> INLINE Floats piece(const Stored* from, Size count) {
    return PAIR == 1 ? load(from, count) : read_vector<Floats>(from, count * sizeof *from);
}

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
            write_vector(to + row * columns + column * PAIR, interleaved(pair));
        }
}

// Lanes from LANES on are the second vector's.
template <int... FROM> INLINE Floats shuffled(Floats a, Floats b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, FROM...);
#else
    return __builtin_shuffle(a, b, Ints{FROM...});
#endif
}

// Swaps the two off-diagonal parts, of SIDE by SIDE, in each part of twice that, and goes on with half the side.
template <int SIDE, int... LANE> INLINE void transpose_parts(Floats* rows, std::integer_sequence<int, LANE...> lanes) {
    UNROLLED for (Size row = 0; row < LANES; row++)
        if (!(row & SIDE)) {
            Floats a = rows[row], b = rows[row + SIDE];
            rows[row] = shuffled<(LANE & SIDE ? LANES + LANE - SIDE : LANE)...>(a, b);
            rows[row + SIDE] = shuffled<(LANE & SIDE ? LANES + LANE : LANE + SIDE)...>(a, b);
        }
    if constexpr (SIDE > 1) transpose_parts<SIDE / 2>(rows, lanes);
}

INLINE void transpose_square(Floats* rows) { transpose_parts<LANES / 2>(rows, std::make_integer_sequence<int, LANES>{}); }

// Of 32-bit words. So it also turns a left operand into the right operand of its transpose, and back.
static void transpose(void* to, const void* from, Size rows, Size columns, Size stride) {
    for (Size row = 0; row < rows; row += LANES)
        for (Size column = 0; column < columns; column += LANES) {
            Floats square[LANES];
            UNROLLED for (Size i = 0; i < LANES; i++) square[i] = load((const float*)from + (row + i) * stride + column);
            transpose_square(square);
            UNROLLED for (Size i = 0; i < LANES; i++) store((float*)to + (column + i) * rows + row, square[i]);
        }
}

INLINE Floats add_product(Floats sum, Words left, Words right) {
    if constexpr (PAIR == 2) return add_pair_products(sum, left, right);
    else return sum + (Floats)left * (Floats)right;
}

constexpr Size HEIGHT = LANES / 2;  // two vectors of sums for each of these rows fill half the registers
constexpr int STEPS_AT_ONCE = PAIR == 1 ? 2 : 1;  // with more in bf16, gcc moves the sums about and spills some

// result[ROWS, VECTORS * LANES] += left[ROWS, depth] right[depth, VECTORS * LANES], or = without ADD.
template <bool ADD, Size ROWS, Size VECTORS>
INLINE void multiply_tile(float* result, Size result_stride, const Operand* left, Size left_stride,
                          const Operand* right, Size right_stride, Size depth) {
    Floats sums[ROWS * VECTORS];
    auto place = [=](Size i) { return result + i / VECTORS * result_stride + i % VECTORS * LANES; };
    UNROLLED for (Size i = 0; i < ROWS * VECTORS; i++) sums[i] = ADD ? load(place(i)) : Floats{};
    _Pragma("GCC unroll STEPS_AT_ONCE") for (Size step = 0; step < depth; step += PAIR) {
        Words rights[VECTORS];
        UNROLLED for (Size i = 0; i < VECTORS; i++)
            rights[i] = read_vector<Words>(right + step * right_stride + i * LANES * PAIR);
        UNROLLED for (Size i = 0; i < ROWS * VECTORS; i++) {
            const uint32_t word = read_vector<uint32_t>(left + i / VECTORS * left_stride + step);
            sums[i] = add_product(sums[i], word + Words{}, rights[i % VECTORS]);
        }
    }
    UNROLLED for (Size i = 0; i < ROWS * VECTORS; i++) store(place(i), sums[i]);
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

// result[rows, columns] += left[rows, depth] right[depth, columns], or = without ADD.
template <bool ADD>
__attribute__((noinline)) static void multiply(float* result, const Operand* left, const Operand* right, Size rows,
                                               Size depth, Size columns) {
    for (Size row = 0; row < rows; row += HEIGHT)
        for (Size column = 0; column < columns; column += 2 * LANES)
            multiply_tile<ADD, HEIGHT, 2>(result + row * columns + column, columns, left + row * depth, depth,
                                          right + column * PAIR, columns, depth);
}

#endif
