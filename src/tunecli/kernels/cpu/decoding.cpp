// Whole blocks of a layer on a few rows, each in one call. Weights are read once, where they lie.
//
// A row's sums are taken in the same order whatever other rows there are, so its bits don't depend on them.
#include <stdlib.h>

#include "blocks.h"
#include "products.h"
#include "rows.h"

// One pass of `CachedPass`, under one window.
struct Cached {
    Size tokens, table_width;
    const Size *table, *owners, *positions, *slots, *horizons;
};

struct Numbers {
    Number* data;
    Numbers(Size count) : data(static_cast<Number*>(aligned_alloc(64, (count * sizeof(Number) | 63) + 1))) {}
    ~Numbers() { free(data); }
};

INLINE float total_of(Floats values) {
    using Four = float __attribute__((vector_size(16)));
    Four parts[LANES / 4];
    memcpy(parts, &values, sizeof values);
    UNROLLED for (Size part = 1; part < LANES / 4; part++) parts[0] += parts[part];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

constexpr Size TILE_ROWS = 4, TILE_COLUMNS = LANES == 16 ? 4 : 3, TASK_COLUMNS = 24;  // a tile's sums fit the registers

// Adds the products of ROWS rows of `left` with the tile's rows of a weight. Meanwhile it fetches from `next` on,
// `pace` bytes further for each piece.
template <Size ROWS, class Stored>
INLINE void add_dots(Floats (&sums)[ROWS][TILE_COLUMNS], const Number* left, Size stride, const Stored* const* weights,
                     Size depth, const char* next, Size pace) {
    auto step = [&](Size at, Size count) __attribute__((always_inline)) {
        Floats right[TILE_COLUMNS];
        UNROLLED for (Size column = 0; column < TILE_COLUMNS; column++) right[column] = piece(weights[column] + at, count);
        UNROLLED for (Size row = 0; row < ROWS; row++) {
            Floats own = piece(left + row * stride + at, count);
            UNROLLED for (Size column = 0; column < TILE_COLUMNS; column++)
                sums[row][column] = add_product(sums[row][column], (Words)own, (Words)right[column]);
        }
    };
    Size at = 0;
    for (; at + PIECE <= depth; at += PIECE, next += pace) {
        __builtin_prefetch(next);
        for (Size line = 64; line < pace; line += 64) __builtin_prefetch(next + line);
        step(at, PIECE);
    }
    if (at < depth) step(at, depth - at);
}

// The rows that some layers read and write. `lows` are their products with the adapters' A.
struct Rows {
    Size count;
    const Number *x, *lows;
    Size low_stride;
    Number* output;
    Size stride;
};

template <Size ROWS, class Stored>
static void fill_tile(const Linear& layer, const Rows& rows, Size top, Size first, const Stored* weight) {
    Size width = layer.outputs - first < TILE_COLUMNS ? layer.outputs - first : TILE_COLUMNS;
    const Stored* weights[TILE_COLUMNS];
    const Number* ups[TILE_COLUMNS];
    UNROLLED for (Size column = 0; column < TILE_COLUMNS; column++) {
        Size own = column < width ? column : 0;
        weights[column] = weight + own * layer.inputs, ups[column] = layer.up + (first + own) * layer.rank;
    }
    Floats sums[ROWS][TILE_COLUMNS] = {};
    // Each row fetches its share of the next columns, so that memory is read all the while.
    Size bytes = TILE_COLUMNS * sizeof(Stored), ahead = bytes * layer.inputs * (rows.count + top) / rows.count;
    add_dots(sums, rows.x + top * layer.inputs, layer.inputs, weights, layer.inputs, (const char*)weight + ahead,
             bytes * PIECE * ROWS / rows.count);
    add_dots(sums, rows.lows + top * rows.low_stride, rows.low_stride, ups, layer.rank,
             (const char*)(ups[0] + TILE_COLUMNS * layer.rank), TILE_COLUMNS * PIECE * sizeof(Number));
    UNROLLED for (Size row = 0; row < ROWS; row++) {
        Floats totals = {};
        UNROLLED for (Size column = 0; column < TILE_COLUMNS; column++) totals[column] = total_of(sums[row][column]);
        Number* to = rows.output + (top + row) * rows.stride + first;
        if (width == TILE_COLUMNS) store(to, finished(layer, totals, first, TILE_COLUMNS), TILE_COLUMNS);
        else store(to, finished(layer, totals, first, width), width);
    }
}

template <class Stored>
static void fill_tiles(const Linear& layer, const Rows& rows, Size first, Size last, const Stored* weight) {
    for (; first < last; first += TILE_COLUMNS, weight += TILE_COLUMNS * layer.inputs) {
        Size top = 0;
        for (; top + TILE_ROWS <= rows.count; top += TILE_ROWS) fill_tile<TILE_ROWS>(layer, rows, top, first, weight);
        if (rows.count - top >= 2) fill_tile<2>(layer, rows, top, first, weight), top += 2;
        if (top < rows.count) fill_tile<1>(layer, rows, top, first, weight);
    }
}

static void fill_columns(const Linear& layer, const Rows& rows, Size first) {
    Size last = first + TASK_COLUMNS < layer.outputs ? first + TASK_COLUMNS : layer.outputs, start = first * layer.inputs;
    if (layer.narrow && rows.count <= TILE_ROWS) return fill_tiles(layer, rows, first, last, layer.narrow + start);
    if (!layer.four_bit.packed) return fill_tiles(layer, rows, first, last, layer.weight + start);
    Numbers expanded((last - first) * layer.inputs);
    Levels levels(layer.four_bit);
    for (Size at = 0; at < (last - first) * layer.inputs; at += QUANTISED_BLOCK)
        levels.expand((start + at) / QUANTISED_BLOCK, expanded.data + at);
    fill_tiles(layer, rows, first, last, expanded.data);
}

// Writes the outputs of up to three layers side by side, by fill(layer, its rows, first column) for each `width`.
template <class Fill> void in_pieces_of_columns(Size count, const Linear* layers, Rows rows, Size width, Fill fill) {
    Size tasks = 0;
    for (Size index = 0; index < count; index++) tasks += pieces(layers[index].outputs, width);
    in_parallel(tasks, [=](Size task) {
        const Linear* layer = layers;
        Rows own = rows;
        for (; task >= pieces(layer->outputs, width); layer++)
            task -= pieces(layer->outputs, width), own.output += layer->outputs, own.lows += layer->rank;
        fill(*layer, own, task * width);
    });
}

static void multiply_layers(Size count, const Linear* layers, Rows rows) {
    in_pieces_of_columns(count, layers, rows, TASK_COLUMNS, fill_columns);
}

// The same on the int8 kernels of training.
static void multiply_quantised_layers(Size count, const Linear* layers, Rows rows) {
    const Matrix x{rows.x, layers->inputs, rows.count, layers->inputs, true};
    Numbers room(pieces(rows.count, PANEL) * 2 * vectors_of(x.depth) * sizeof(Words) / sizeof(Number));
    const Words* left = (const Words*)room.data;
    quantise_matrix(&x, false, (Words*)room.data);
    in_pieces_of_columns(count, layers, rows, STRIP, [=](const Linear& layer, const Rows& own, Size first) {
        Term terms[] = {{nullptr, 0, {nullptr, layer.inputs, layer.outputs}, left, layer.quantised},
                        {own.lows, own.low_stride, {layer.up, layer.rank, layer.outputs, layer.rank, true}}};
        Size width = smaller(layer.outputs - first, STRIP);
        fill_patch({own.output, own.stride}, layer.rank ? 2 : 1, terms, {0, own.count, first, width});
        for (Size row = 0; row < own.count && (layer.gain || layer.bias); row++)
            along(width, [&](Size at, Size lanes) {
                Number* to = own.output + row * own.stride + first + at;
                store(to, finished(layer, load(to, lanes), first + at, lanes), lanes);
            });
    });
}

static void project(Size count, const Linear* layers, Size rows, const Number* x, Number* output) {
    Linear downs[3];
    Size ranks = 0, outputs = 0;
    for (Size index = 0; index < count; index++) {
        downs[index] = {layers[index].inputs, layers[index].rank, 0, layers[index].down};
        ranks += layers[index].rank, outputs += layers[index].outputs;
    }
    Numbers lows(rows * ranks);
    multiply_layers(count, downs, {rows, x, nullptr, 0, lows.data, ranks});
    auto multiply = layers->quantised ? multiply_quantised_layers : multiply_layers;
    multiply(count, layers, {rows, x, lows.data, ranks, output, outputs});
}

extern "C" void decode_linear(const Linear* layer, Size rows, const Number* x, Number* output) {
    project(1, layer, rows, x, output);
}

static void normalise(const Norm& norm, const Number* x, Number* output) {
    Floats squares = {};
    along(norm.width, [&](Size at, Size count) { squares += load(x + at, count) * load(x + at, count); });
    float factor = 1 / sqrtf(total_of(squares) / norm.width + norm.epsilon);
    along(norm.width, [&](Size at, Size count) {
        store(output + at, load(x + at, count) * factor * (load(norm.weight + at, count) + norm.offset), count);
    });
}

extern "C" void decode_norm(const Norm* norm, Size rows, const Number* x, Number* output) {
    for (Size row = 0; row < rows; row++) normalise(*norm, x + row * norm->width, output + row * norm->width);
}

extern "C" void decode_mlp(const Mlp* mlp, Size rows, const Number* x, Number* output) {
    Size width = mlp->output.inputs;
    Numbers halves(rows * 2 * width), product(rows * width);
    project(mlp->count, mlp->inputs, rows, x, halves.data);
    for_each_row(rows, 4 * width, [&](Size row) {
        const Number* own = halves.data + row * 2 * width;
        along(width, [&](Size at, Size count) {
            Floats gate = load(own + at, count), up = load(own + width + at, count);
            store(product.data + row * width + at, gate * opening(gate, mlp->is_gelu) * up, count);
        });
    });
    project(1, &mlp->output, rows, product.data, output);
}

// One head of one token, with a running softmax over runs of keys.
static void attend_head(const Heads& heads, const Cached& step, Size token, Size head, const Number* query,
                        const Number* keys, const Number* values, Number* output) {
    constexpr Size RUN = 64, WIDEST = 512, AT_ONCE = 8;  // sums that don't wait for each other
    const Size width = heads.width, stride = heads.key_heads * width, end = step.positions[token] + 1;
    const Size offset = head / (heads.heads / heads.key_heads) * width;
    const bool is_first = head % (heads.heads / heads.key_heads) == 0;  // of those that share these keys
    const Size* slots = step.table + step.owners[token] * step.table_width;
    ALIGNED float sums[WIDEST + LANES], scores[RUN];
    memset(sums, 0, (width + LANES) * sizeof(float));
    float peak = heads.sinks ? heads.sinks[head] * LOG2_E : -3e38f, mass = heads.sinks ? 1 : 0;
    for (Size first = step.horizons[token] > 0 ? step.horizons[token] : 0; first < end; first += RUN) {
        Size count = end - first < RUN ? end - first : RUN;
        float highest = peak;
        Size starts[RUN];  // of each key, and of its value
        for (Size place = 0; place < RUN; place++)
            starts[place] = slots[first + (place < count ? place : 0)] * stride + offset;
        for (Size place = 0; place < count; place += AT_ONCE) {
            Floats products[AT_ONCE] = {};
            along(width, [&](Size at, Size lanes) {
                Floats own = load(query + at, lanes);
                UNROLLED for (Size next = 0; next < AT_ONCE; next++) {
                    if (is_first) __builtin_prefetch(values + starts[place + next] + at);
                    products[next] += own * load(keys + starts[place + next] + at, lanes);
                }
            });
            UNROLLED for (Size next = 0; next < AT_ONCE; next++)
                scores[place + next] = total_of(products[next]) * heads.scale;
        }
        for (Size place = 0; place < count; place++) {
            float score = scores[place];
            scores[place] = LOG2_E * (heads.softcap ? heads.softcap * tanhf(score / heads.softcap) : score);
            highest = scores[place] > highest ? scores[place] : highest;
        }
        for (Size place = count; place < RUN; place++) scores[place] = -INFINITY;
        Floats masses = {};
        for (Size at = 0; at < count; at += LANES) {
            Floats factors = exp2_of(load(scores + at) - highest);
            masses += factors, store(scores + at, factors);
        }
        float shrink = exp2_of(splat(peak - highest))[0];
        mass = mass * shrink + total_of(masses), peak = highest;
        auto add_values = [&](auto&& totals, Size at, Size lanes) __attribute__((always_inline)) {
            constexpr Size VECTORS = sizeof totals / sizeof(Floats);
            UNROLLED for (Size next = 0; next < VECTORS; next++) totals[next] = load(sums + at + next * LANES) * shrink;
            for (Size place = 0; place < count; place++)
                UNROLLED for (Size next = 0; next < VECTORS; next++)
                    totals[next] += scores[place] * load(values + starts[place] + at + next * LANES, lanes);
            UNROLLED for (Size next = 0; next < VECTORS; next++) store(sums + at + next * LANES, totals[next]);
        };
        Floats many[64 / LANES], one[1];
        for (Size at = 0; at + 64 <= width; at += 64) add_values(many, at, LANES);
        along(width % 64, [&](Size at, Size lanes) { add_values(one, width / 64 * 64 + at, lanes); });
    }
    along(width, [&](Size at, Size lanes) { store(output + at, load(sums + at) / mass, lanes); });
}

// A token's queries start every `stride` numbers. Heads that share keys go together, and find them in the cache.
extern "C" void attend_cached(const Heads* heads, const Cached* step, const Number* query, Size stride,
                              const Number* keys, const Number* values, Number* output) {
    Size group = heads->heads / heads->key_heads, width = heads->width;
    in_parallel(step->tokens * heads->key_heads, [=](Size task) {
        Size token = task % step->tokens, first = task / step->tokens * group;
        for (Size head = first; head < first + group; head++)
            attend_head(*heads, *step, token, head, query + token * stride + head * width, keys, values,
                        output + (token * heads->heads + head) * width);
    });
}

// `cos` and `sin` have `angles` numbers for each token, which is none without rotary.
extern "C" void decode_attention(const AttentionBlock* block, const Cached* step, const Number* x, Size angles,
                                 const Number* cos, const Number* sin, Number* keys, Number* values, Number* output) {
    const Heads& heads = block->heads;
    const Size width = heads.width, queries = heads.heads * width, others = heads.key_heads * width;
    const Size stride = queries + 2 * others, half = block->repeats_angles ? angles / 2 : angles;
    Numbers states(step->tokens * stride), mixed(step->tokens * queries);
    project(block->count, block->inputs, step->tokens, x, states.data);
    for_each_row(step->tokens, 4 * stride, [&](Size token) {
        Number* own = states.data + token * stride;
        for (Number* head = own; head < own + queries + others; head += width) {
            if (const Norm& norm = block->norms[head >= own + queries]; norm.width) normalise(norm, head, head);
            along(half, [&](Size at, Size count) {
                Size low = token * angles + at, high = low + angles - half;
                Floats a = load(head + at, count), b = load(head + half + at, count);
                store(head + at, a * load(cos + low, count) - b * load(sin + low, count), count);
                store(head + half + at, b * load(cos + high, count) + a * load(sin + high, count), count);
            });
        }
        memcpy(keys + step->slots[token] * others, own + queries, others * sizeof(Number));
        memcpy(values + step->slots[token] * others, own + queries + others, others * sizeof(Number));
    });
    attend_cached(&heads, step, states.data, stride, keys, values, mixed.data);
    project(1, &block->output, step->tokens, mixed.data, output);
}
