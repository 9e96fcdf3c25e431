// A sum of matrix products, such as x Wᵀ + (x Aᵀ) Bᵀ, in one pass over the output.
//
// A task takes a band of rows and a strip of columns. It packs its own part of each right matrix, and reads the left
// ones where they lie.
#include "matmul.h"
#include "threads.h"

#ifdef MULTIPLIER_BF16

constexpr Size STRIP = 64, MOST_ROWS = 1024, MOST_DEPTH = 1536;  // a task's buffers fit the second-level cache
constexpr Size FEWEST_ROWS = 64;                                 // for which packing pays
constexpr Size PANEL = 2 * LANES;

// Sides are multiples of 16. A transposed right matrix is stored as [columns, depth].
struct Term {
    const Number *left, *right;
    Size depth, left_stride, is_transposed;
};

// One task's part of the output, whose rows are `stride` long.
struct Patch {
    Size top, height, first, width, stride;
};

INLINE Size smaller(Size a, Size b) { return a < b ? a : b; }
INLINE Size pieces(Size whole, Size piece) { return (whole + piece - 1) / piece; }

// right[start : start + depth] as operands, each of PANEL of the patch's columns.
static void pack_panels(Operand* panels, const Term& term, Patch patch, Size start, Size depth) {
    for (Size at = 0; at < patch.width; at += PANEL) {
        Size first = patch.first + at, width = smaller(patch.width - at, PANEL);
        auto upright = [=](Size row, Size column) {
            return load(term.right + (start + row) * patch.stride + first + column);
        };
        if (term.is_transposed)
            transpose(panels + at * depth, term.right + first * term.depth + start, width, depth / PAIR,
                      term.depth / PAIR);
        else
            pack_right(panels + at * depth, depth, width, upright);
    }
}

// `sums` is [height, width].
static void add_term(float* sums, const Term& term, Patch patch) {
    SCRATCH Operand panels[MOST_DEPTH * STRIP];
    for (Size start = 0; start < term.depth; start += MOST_DEPTH) {
        Size depth = smaller(term.depth - start, MOST_DEPTH), width = patch.width, stride = term.left_stride;
        pack_panels(panels, term, patch, start, depth);
        for (Size row = 0; row < patch.height; row += HEIGHT)
            for (Size at = 0; at < width; at += PANEL) {
                const Operand *left = term.left + (patch.top + row) * stride + start, *right = panels + at * depth;
                float* tile = sums + row * width + at;
                if (width - at < PANEL) multiply_tile<true, 1>(tile, width, left, stride, right, LANES, depth);
                else multiply_tile<true, 2>(tile, width, left, stride, right, PANEL, depth);
            }
    }
}

static void fill_patch(Number* output, Size count, const Term* terms, Patch patch) {
    SCRATCH float sums[MOST_ROWS * STRIP];
    memset(sums, 0, patch.height * patch.width * sizeof(float));
    for (Size index = 0; index < count; index++) {
        if (index)  // as peft does, which rounds a layer's output before it adds the adapter's
            for (Size at = 0; at < patch.height * patch.width; at += LANES)
                store(sums + at, (Floats)(rounded(load(sums + at)) & 0xffff0000));
        add_term(sums, terms[index], patch);
    }
    for (Size row = 0; row < patch.height; row++)
        for (Size at = 0; at < patch.width; at += LANES)
            store(output + (patch.top + row) * patch.stride + patch.first + at, load(sums + row * patch.width + at));
}

extern "C" void add_products(Size rows, Size columns, Size threads, Size count, const Term* terms, Number* output) {
    Size strips = pieces(columns, STRIP), bands = pieces(rows, MOST_ROWS);
    while (strips * bands < 4 * threads && bands * FEWEST_ROWS < rows) bands++;  // so that threads finish together
    auto top_of = [=](Size band) { return rows / HEIGHT * band / bands * HEIGHT; };
    in_parallel(strips * bands, [=](Size task) {
        Size band = task / strips, top = top_of(band), first = task % strips * STRIP;
        Patch patch{top, top_of(band + 1) - top, first, smaller(columns - first, STRIP), columns};
        fill_patch(output, count, terms, patch);
    });
}

#endif
