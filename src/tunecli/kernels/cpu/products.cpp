// Shares out the work of `products.h`.
#include "products.h"

constexpr Size FEWEST_ROWS = 96;  // for which packing pays

extern "C" void add_products(Size rows, Size threads, Size count, const Term* terms, Number* output) {
    const Size columns = terms->right.columns, strips = pieces(columns, STRIP), units = pieces(rows, TOGETHER);
    // The last strips are cut into more bands, so that the threads finish together.
    const Size bands = pieces(rows, MOST_ROWS), whole = strips > threads ? strips - threads : 0;
    const Size cuts = bands * smaller(threads, pieces(rows, bands * FEWEST_ROWS));
    in_parallel(whole * bands + (strips - whole) * cuts, [=](Size task) {
        const bool is_cut = task >= whole * bands;
        const Size parts = is_cut ? cuts : bands, own = is_cut ? task - whole * bands : task;
        const Size first = (own / parts + is_cut * whole) * STRIP;
        auto top_of = [=](Size band) { return smaller(units * band / parts * TOGETHER, rows); };
        Size top = top_of(own % parts), height = top_of(own % parts + 1) - top;
        fill_patch(output, columns, count, terms, {top, height, first, smaller(columns - first, STRIP)},
                   first + threads * STRIP);
    });
}

// A left operand is given transposed. Both have room for a whole number of panels.
extern "C" void quantise_matrix(const Matrix* matrix, Size is_right, Words* output) {
    in_parallel(pieces(matrix->columns, PANEL), [=](Size task) {
        for (Size first = task * PANEL; first < (task + 1) * PANEL; first += LANES)
            for (Size start = 0; start < matrix->depth; start += SCALED) {
                auto* part = const_cast<Quantised*>(part_of(output, matrix->depth, first, start));
                (is_right ? quantise<true> : quantise<false>)(*part, *matrix, start, first);
            }
    });
}
