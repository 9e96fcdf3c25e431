// Shares out the work of `products.h`.
#pragma once
#include "products.h"

constexpr Size FEWEST_ROWS = 96;  // for which packing pays

struct Sum {
    Output output;
    Size rows, count;
    const Term* terms;
};

// Strips of columns by bands of rows. The last strips are cut into more bands, so that the threads finish together.
struct Tasks {
    const Sum& sum;
    const Size threads, columns = sum.terms->right.columns, strips = pieces(columns, STRIP);
    const Size bands = pieces(sum.rows, MOST_ROWS), whole = strips > threads ? strips - threads : 0;
    const Size cuts = bands * smaller(threads, pieces(sum.rows, bands * FEWEST_ROWS));
    const Size count = whole * bands + (strips - whole) * cuts;

    void run(Size task) const {
        const bool is_cut = task >= whole * bands;
        const Size parts = is_cut ? cuts : bands, own = is_cut ? task - whole * bands : task;
        const Size first = (own / parts + is_cut * whole) * STRIP, units = pieces(sum.rows, TOGETHER);
        auto top_of = [&](Size band) { return smaller(units * band / parts * TOGETHER, sum.rows); };
        Size top = top_of(own % parts), height = top_of(own % parts + 1) - top;
        fill_patch(sum.output, sum.count, sum.terms, {top, height, first, smaller(columns - first, STRIP)});
    }
};

// The sums are worked on side by side, so none may read another's output.
static void add_side_by_side(Size threads, Size count, const Sum* sums) {
    Size tasks = 0;
    for (const Sum* sum = sums; count--; sum++) tasks += Tasks{*sum, threads}.count;
    in_parallel(tasks, [=](Size task) {
        for (const Sum* sum = sums;; sum++) {
            const Tasks own{*sum, threads};
            if (task < own.count) return own.run(task);
            task -= own.count;
        }
    });
}

extern "C" void add_products(Size threads, const Output* output, Size rows, Size count, const Term* terms) {
    const Sum sum{*output, rows, count, terms};
    add_side_by_side(threads, 1, &sum);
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
