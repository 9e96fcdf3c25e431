// A sum of matrix products, such as x Wᵀ + (x Aᵀ) Bᵀ, in one pass over the output.
//
// A task takes a band of rows and a strip of columns. It packs its own part of each right matrix into the cache, so no
// weight has a second copy, and reads the left ones where they lie.
#pragma once
#include "int8.h"
#include "threads.h"

constexpr Size STRIP = 64, MOST_ROWS = 1056;
constexpr Size CACHED_ROWS = 128;              // an output no taller, as in decoding, is worth keeping in the cache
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

// Some rows and up to STRIP columns of the output.
struct Patch {
    Size top, height, first, width;
};

// A gradient of weights is scaled and kept in floats, with steps of its own across a row. Also in `products.py`.
struct Output {
    void* data;
    Size stride, gradient_step;
    double scale;

    INLINE Number* at(Size row, Size column) const { return (Number*)data + row * stride + column; }
    // A patch has a few cache lines in each of many rows. Fetching them, only to write over them, stalls the products.
    INLINE bool is_streamed(Patch patch) const {
        const bool has_whole_lines = patch.width == STRIP && ((uintptr_t)data | stride * sizeof(Number)) % 64 == 0;
        return !gradient_step && has_whole_lines && patch.top + patch.height > CACHED_ROWS;
    }
    INLINE void put(Size row, Size column, Floats sums, Size lanes) const {
        if (!gradient_step) return store(at(row, column), sums, lanes);
        for (Size lane = 0; lane < lanes; lane++)
            ((float*)data)[row * stride + (column + lane) * gradient_step] = sums[lane] * (float)scale;
    }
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

// A packed strip is its panels in turn, each [depth, PANEL] as the multiplier takes a right operand.
INLINE Floats* packed_column(const Run& run, Size column) {
    return run.packed + column / PANEL * pieces(run.depth, PIECE) * PANEL + column / LANES % 2;
}

// A whole strip of a matrix that isn't transposed is read a row at a time. The CPU's own prefetcher doesn't follow
// such short pieces from page to page.
static void pack_rows(const Run run, Size first) {
    constexpr Size AHEAD = 8;
    const Size stride = run.term->right.stride;
    const Number* from = run.term->right.data + run.start * stride + first;
    for (Size row = 0; row < run.depth; row += PAIR)
        UNROLLED for (Size at = 0; at < STRIP; at += LANES) {
            Floats rows[PAIR] = {};
            for (Size member = 0; member < PAIR && row + member < run.depth; member++) {
                const Number* own = from + (row + member) * stride + at;
                if (at * sizeof(Number) % 64 == 0) __builtin_prefetch(own + AHEAD * stride);
                rows[member] = load(own);
            }
            packed_column(run, at)[2 * (row / PAIR)] = (Floats)interleaved(rows);
        }
}

static void pack_panels(const Run& run, Patch patch) {
    const Matrix& right = run.term->right;
    if (!right.is_transposed && patch.width == STRIP) return pack_rows(run, patch.first);
    for (Size at = 0; at < patch.width; at += LANES) {
        Floats* to = packed_column(run, at);
        for (Size start = 0; start < run.depth; start += PIECE, to += PANEL) {
            Floats square[LANES];
            read_square<true>(square, right, run.start + start, patch.first + at);
            UNROLLED for (Size row = 0; row < LANES; row++) to[2 * row] = square[row];
        }
    }
}

static void quantise_panels(const Run& run, Patch patch) {
    const Matrix& right = run.term->right;
    const Size parts = pieces(run.depth, SCALED), vectors = pieces(patch.width, PANEL) * PANEL / LANES;
    for (Size index = 0; index < parts * vectors; index++) {  // in the order of memory
        const Size start = (right.is_transposed ? index % parts : index / vectors) * SCALED;
        const Size at = (right.is_transposed ? index / parts : index % vectors) * LANES;
        auto* part = const_cast<Quantised*>(part_of((const Words*)run.packed, run.depth, at, start));
        quantise<true>(*part, right, run.start + start, patch.first + at);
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
            const Operand* right = (const Operand*)packed_column(run, at);
            float* tile = sums + row * STRIP + at;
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

static void fill_patch(const Output output, Size count, const Term* terms, Patch patch) {
    SCRATCH float kept[MOST_ROWS * STRIP];
    SCRATCH Floats packed[PACKED];
    const bool is_streamed = output.is_streamed(patch);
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
            for (const Run* run = runs; run < end; run++) {
                // As peft does, which rounds a layer's output before it adds the adapter's.
                for (Size at = 0; sizeof(Number) == 2 && run->term != terms && !run->start && at < TOGETHER * STRIP; at += LANES)
                    store(sums + at, as_number(load(sums + at)));
                (run->term->quantised_left ? add_quantised_run : add_run)(sums, *run, rows);
            }
            for (Size line = 0; is_last && line < rows.height; line++)
                along(rows.width, [&](Size at, Size lanes) {
                    const Floats own = load(sums + line * STRIP + at);
                    if (is_streamed) stream(output.at(rows.top + line, rows.first + at), own);
                    else output.put(rows.top + line, rows.first + at, own, lanes);
                });
        }
    }
    if (is_streamed) __builtin_ia32_sfence();  // before another thread reads it
}
