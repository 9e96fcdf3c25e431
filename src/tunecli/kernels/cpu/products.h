// A sum of matrix products, such as x Wᵀ + (x Aᵀ) Bᵀ, in one pass over the output.
//
// A task takes a band of rows and a strip of columns. It packs its own part of each right matrix into the cache, so no
// weight has a second copy, and reads the left ones where they lie.
#pragma once
#include "int8.h"
#include "threads.h"

constexpr Size STRIP = 64, MOST_ROWS = 1056;
constexpr Size PACKED = 936 * STRIP / LANES;  // vectors of right matrices, which stay in the second-level cache
constexpr Size MOST_DEPTH = 768 * PAIR, MOST_IN_INT8 = 3072;  // of one matrix among them, as it is and in int8
constexpr Size PANEL = 2 * LANES, TALL = LANES == 8 ? 6 : 8;  // a tile, whose sums fit the registers
constexpr Size TOGETHER = LANES == 8 ? 12 : 8;                // rows: a multiple of TALL and of HEIGHT
static_assert(STRIP / LANES * vectors_of(MOST_IN_INT8) < PACKED);

// In int8, the left operand is quantised already, and the right one may be. `products.py` has the same fields.
struct Term {
    const Number* left;
    Size left_stride;
    Matrix right;
    const Words *quantised_left, *quantised_right;
};

// A gradient of weights is scaled and kept in floats, with steps of its own across a row. Also in `products.py`.
struct Output {
    void* data;
    Size stride, gradient_step;
    double scale;

    INLINE Number* at(Size row, Size column) const { return (Number*)data + row * stride + column; }
    INLINE void put(Size row, Size column, Floats sums, Size lanes) const {
        if (!gradient_step) return store(at(row, column), sums, lanes);
        for (Size lane = 0; lane < lanes; lane++)
            ((float*)data)[row * stride + (column + lane) * gradient_step] = sums[lane] * (float)scale;
    }
};

// Some rows and up to STRIP columns of the output.
struct Patch {
    Size top, height, first, width;
};

// A run of a term's depth, with its right matrix packed for one patch.
struct Run {
    const Term* term;
    Size start, depth;
    Floats* packed;
};

extern "C" void quantise_matrix(const Matrix* matrix, Size is_right, Words* output);

// The part of a whole quantised matrix that has this column, from `start` in the depth on.
INLINE const Quantised* part_of(const Words* matrix, Size depth, Size column, Size start) {
    return (const Quantised*)(matrix + column / LANES * vectors_of(depth) + vectors_of(start));
}

INLINE Size packed_vectors(const Run& run) {
    if (run.term->quantised_right) return 0;
    return STRIP / LANES * (run.term->quantised_left ? vectors_of(run.depth) : pieces(run.depth, PIECE) * LANES);
}

static void pack_panels(const Run& run, Patch patch) {
    const Matrix& right = run.term->right;
    Size steps = pieces(run.depth, PIECE), vectors = pieces(patch.width, LANES);
    for (Size outer = 0; outer < (right.is_transposed ? vectors : steps); outer++)  // in the order of memory
        for (Size inner = 0; inner < (right.is_transposed ? steps : vectors); inner++) {
            Size step = right.is_transposed ? inner : outer, vector = right.is_transposed ? outer : inner;
            Floats square[LANES], *to = run.packed + (vector / 2 * steps + step) * PANEL + vector % 2;
            read_square<true>(square, right, run.start + step * PIECE, patch.first + vector * LANES);
            UNROLLED for (Size row = 0; row < LANES; row++) to[2 * row] = square[row];
        }
}

static void quantise_panels(const Run& run, Patch patch) {
    for (Size start = 0; start < run.depth; start += SCALED)
        for (Size at = 0; at < pieces(patch.width, PANEL) * PANEL; at += LANES) {
            auto* part = const_cast<Quantised*>(part_of((const Words*)run.packed, run.depth, at, start));
            quantise<true>(*part, run.term->right, run.start + start, patch.first + at);
        }
}

// `sums` is [TOGETHER, STRIP], and the patch no higher.
static void add_run(float* sums, const Run& run, Patch patch) {
    SCRATCH Operand copied[TALL * MOST_DEPTH];
    for (Size row = 0; row < patch.height; row += TALL) {
        Size stride = run.term->left_stride;
        const Number* own = run.term->left + (patch.top + row) * stride + run.start;
        const Operand* left = (const Operand*)own;
        if (sizeof(Number) != sizeof(Operand) || row + TALL > patch.height) {
            for (Size line = 0; line < smaller(patch.height - row, TALL); line++)
                along(run.depth, [&](Size at, Size count) {
                    store(copied + line * MOST_DEPTH + at, load(own + line * stride + at, count), count);
                });
            left = copied, stride = MOST_DEPTH;
        }
        for (Size at = 0; at < patch.width; at += PANEL) {
            const Operand* right = (const Operand*)run.packed + at * pieces(run.depth, PIECE) * PIECE;
            float* tile = sums + row * STRIP + at;
            // The start of each row of the next tile, from where the CPU's own prefetcher goes on.
            for (Size line = at * TALL / STRIP; line < (at + PANEL) * TALL / STRIP; line++)
                for (Size byte = 0; byte < smaller(run.depth * sizeof(Number), 512); byte += 64)
                    __builtin_prefetch((const char*)(own + (TALL + line) * run.term->left_stride) + byte, 0, 2);
            if (patch.width - at > LANES) multiply_tile<true, TALL, 2>(tile, STRIP, left, stride, right, PANEL, run.depth);
            else multiply_tile<true, TALL, 1>(tile, STRIP, left, stride, right, PANEL, run.depth);
        }
    }
}

static void add_quantised_run(float* sums, const Run& run, Patch patch) {
    const Term& term = *run.term;
    const Quantised *lefts[TOGETHER / HEIGHT], *rights[STRIP / LANES];
    for (Size row = 0; row < patch.height; row += HEIGHT)
        lefts[row / HEIGHT] = part_of(term.quantised_left, term.right.depth, patch.top + row, run.start);
    for (Size at = 0; at < pieces(patch.width, PANEL) * PANEL; at += LANES)
        rights[at / LANES] = term.quantised_right ? part_of(term.quantised_right, term.right.depth, patch.first + at, run.start)
                                                  : part_of((const Words*)run.packed, run.depth, at, 0);
    for (size_t part = 0, parts = pieces(run.depth, SCALED); part < parts; part++)
        for (size_t at = 0, depth = smaller(run.depth - part * SCALED, SCALED); at < patch.width; at += PANEL) {
            const Quantised &first = rights[at / LANES][part], &second = rights[at / LANES + 1][part];
            for (size_t row = 0; row < patch.height; row += HEIGHT) {
                const Quantised& left = lefts[row / HEIGHT][part];
                const Size lane = (patch.top + row) % LANES;
                float* tile = sums + row * STRIP + at;
                if (patch.height > 1) add_quantised_tile<HEIGHT>(tile, STRIP, left, lane, first, second, depth);
                else add_quantised_tile<1>(tile, STRIP, left, lane, first, second, depth);
            }
        }
}

// Asks for a share of the strip of a right matrix that will be packed later, so that memory is read meanwhile.
INLINE void prefetch_share(const Matrix& right, Size first, Size share, Size shares) {
    Size width = smaller(right.columns - first, STRIP), rows = right.is_transposed ? width : right.depth;
    Size bytes = (right.is_transposed ? right.depth : width) * sizeof(Number), lines = pieces(bytes, 64);
    const Number* start = right.data + first * (right.is_transposed ? right.stride : 1);
    Size from = rows * lines * share / shares, row = from / lines, line = from % lines;
    for (Size count = rows * lines * (share + 1) / shares - from; count > 0; count--) {
        __builtin_prefetch((const char*)(start + row * right.stride) + 64 * line, 0, 1);
        if (++line == lines) line = 0, row++;
    }
}

// `next` is the first column of a patch that is still to come.
static void fill_patch(const Output output, Size count, const Term* terms, Patch patch, Size next) {
    SCRATCH float kept[MOST_ROWS * STRIP];
    SCRATCH Floats packed[PACKED];
    for (Size index = 0, start = 0; index < count;) {
        const bool is_first = !index && !start;
        Run runs[8], *end = runs;
        for (Floats* free = packed; index < count && end < runs + 8; end++) {
            const Term& term = terms[index];
            Size most = term.quantised_left ? MOST_IN_INT8 : MOST_DEPTH;
            *end = {&term, start, smaller(term.right.depth - start, most), free};
            if ((free += packed_vectors(*end)) > packed + PACKED) break;
            if (!term.quantised_right) (term.quantised_left ? quantise_panels : pack_panels)(*end, patch);
            if ((start += most) >= term.right.depth) index++, start = 0;
        }
        const bool is_last = index == count;
        for (Size row = 0; row < patch.height; row += TOGETHER) {
            Patch rows{patch.top + row, smaller(patch.height - row, TOGETHER), patch.first, patch.width};
            float* sums = is_first && is_last ? kept : kept + row * STRIP;
            if (is_first) memset(sums, 0, TOGETHER * STRIP * sizeof(float));
            for (Size line = 0; is_last && !output.gradient_step && line < rows.height; line++)
                for (Size at = 0; at < STRIP; at += 64 / sizeof(Number))
                    __builtin_prefetch(output.at(rows.top + line, rows.first + at), 1);
            for (const Run* run = runs; run < end; run++) {
                // As peft does, which rounds a layer's output before it adds the adapter's.
                for (Size at = 0; sizeof(Number) == 2 && run->term != terms && !run->start && at < TOGETHER * STRIP; at += LANES)
                    store(sums + at, as_number(load(sums + at)));
                if (Matrix right = run->term->right; next < right.columns && patch.height > 4 * TOGETHER) {
                    right.data += run->start * (right.is_transposed ? 1 : right.stride), right.depth = run->depth;
                    prefetch_share(right, next, row / TOGETHER, pieces(patch.height, TOGETHER));
                }
                (run->term->quantised_left ? add_quantised_run : add_run)(sums, *run, rows);
            }
            for (Size line = 0; is_last && line < rows.height; line++)
                along(rows.width, [&](Size at, Size lanes) {
                    output.put(rows.top + line, rows.first + at, load(sums + line * STRIP + at), lanes);
                });
        }
    }
}
