// Reads a matrix a square at a time, whichever way round it is stored.
#pragma once
#include "matmul.h"

// [depth, columns]. A transposed one is stored as [columns, depth].
struct Matrix {
    const Number* data;
    Size depth, columns, stride, is_transposed;
};

// LANES vectors of the LANES columns from `first` on, with zeros beyond the matrix. They hold the rows from `start` on:
// one each as floats or, if PAIRED, two each as the multiplier takes them.
template <bool PAIRED> INLINE void read_square(Floats* square, const Matrix& matrix, Size start, Size first) {
    constexpr Size DEPTH = PAIRED ? PIECE : LANES, EACH = DEPTH / LANES;
    auto read = [&](Size depth, Size columns) __attribute__((always_inline)) {
        if (matrix.is_transposed) {
            UNROLLED for (Size column = 0; column < LANES; column++) {
                const Number* from = matrix.data + (first + column) * matrix.stride + start;
                square[column] = column >= columns ? Floats{} : PAIRED ? piece(from, depth) : load(from, depth);
            }
            return transpose_square(square);
        }
        UNROLLED for (Size place = 0; place < LANES; place++) {
            Floats rows[PAIR] = {};
            UNROLLED for (Size row = place * EACH; row < (place + 1) * EACH; row++)
                if (row < depth) rows[row % EACH] = load(matrix.data + (start + row) * matrix.stride + first, columns);
            square[place] = PAIRED ? (Floats)interleaved(rows) : rows[0];
        }
    };
    if (start + DEPTH <= matrix.depth && first + LANES <= matrix.columns) read(DEPTH, LANES);
    else if (start >= matrix.depth || first >= matrix.columns) read(0, 0);
    else read(smaller(matrix.depth - start, DEPTH), smaller(matrix.columns - first, LANES));
}
