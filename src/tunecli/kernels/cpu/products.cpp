// Shares out the work of `products.h`.
#include "products.h"

constexpr Size FEWEST_ROWS = 96;  // for which packing pays

// In a table, its terms follow it. `products.py` has the same fields.
struct Sum {
    Output output;
    Size rows, count;

    const Term* terms() const { return (const Term*)(this + 1); }
    const Sum* next() const { return (const Sum*)(terms() + count); }
};

// Strips of columns by bands of rows. The last strips are cut into more bands, so that the threads finish together.
struct Tasks {
    const Sum& sum;
    const Size threads, columns = sum.terms()->right.columns, strips = pieces(columns, STRIP);
    const Size bands = pieces(sum.rows, MOST_ROWS), whole = strips > threads ? strips - threads : 0;
    const Size cuts = bands * smaller(threads, pieces(sum.rows, bands * FEWEST_ROWS));
    const Size count = whole * bands + (strips - whole) * cuts;

    void run(Size task) const {
        const bool is_cut = task >= whole * bands;
        const Size parts = is_cut ? cuts : bands, own = is_cut ? task - whole * bands : task;
        const Size first = (own / parts + is_cut * whole) * STRIP, units = pieces(sum.rows, TOGETHER);
        auto top_of = [&](Size band) { return smaller(units * band / parts * TOGETHER, sum.rows); };
        Size top = top_of(own % parts), height = top_of(own % parts + 1) - top;
        fill_patch(sum.output, sum.count, sum.terms(), {top, height, first, smaller(columns - first, STRIP)},
                   first + threads * STRIP);
    }
};

// The sums are worked on side by side, so none may read another's output.
extern "C" void add_products(Size threads, Size count, const Sum* sums) {
    Size tasks = 0;
    for (const Sum* sum = sums; count--; sum = sum->next()) tasks += Tasks{*sum, threads}.count;
    in_parallel(tasks, [=](Size task) {
        for (const Sum* sum = sums;; sum = sum->next()) {
            const Tasks own{*sum, threads};
            if (task < own.count) return own.run(task);
            task -= own.count;
        }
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
