// Flash attention over a forest (Dao et al. 2022), in blocks of BLOCK queries and BLOCK keys.
//
// Scores are held as [keys, queries]. With queries along the lanes, softmax needs no sum across a vector.
#pragma once
#include "matmul.h"
#include "threads.h"

constexpr Size MOST_WIDTH = 256;
constexpr Size ROOM = BLOCK * MOST_WIDTH;

// `tunecli.kernels.cpu.attention` has the same fields. `tokens` is `present` rounded up to a multiple of BLOCK, with
// lone tokens that the states lack, and `width` is their `stored` one rounded up.
struct Attention {
    Size tokens, present, heads, key_heads, width, stored;
    float scale, softcap;                        // 0 for no cap
    const int32_t *positions, *horizons;         // [tokens]; a query sees the positions from its horizon on
    const int32_t *visible_from, *subtree_ends;  // [tokens]; a key is seen by the queries between the two
    const Number *query, *key, *value;           // [present, heads or key heads, stored]
    Operand* packed;                             // room for three times the keys
};

// BLOCK tokens of one head, as a source for packing.
static auto block_of(const Attention& a, const Number* states, Size heads, Size head, Size first) {
    const Size stored = a.stored, stride = heads * stored, present = a.present - first;
    const Number* start = states + first * stride + head * stored;
    return [=](Size token, Size column) {
        if (token >= present || column >= stored) return Floats{};
        const Number* own = start + token * stride + column;
        return __builtin_expect(column + LANES <= stored, 1) ? load(own) : load(own, stored - column);
    };
}

// [BLOCK, width] to an operand of [width, BLOCK].
template <class Source> void pack_left_transposed(Operand* to, Size width, Source source) {
    SCRATCH Operand upright[ROOM];
    pack_right(upright, BLOCK, width, source);
    transpose(to, upright, BLOCK / PAIR, width, width);
}

template <class Source> void pack_right_transposed(Operand* to, Size width, Source source) {
    SCRATCH Operand upright[ROOM];
    pack_left(upright, BLOCK, width, source);
    transpose(to, upright, BLOCK, width / PAIR, width / PAIR);
}

// Writes as much of a vector as a row has `room` for.
INLINE void put(Number* to, Floats values, Size room) { room >= LANES ? store(to, values) : store(to, values, room); }

// Writes sums of [width, BLOCK] to a block of queries, each times its factor.
static void put_queries(const Attention& a, Number* states, Size head, Size first, const float* sums,
                        const float* factors) {
    const Size width = a.stored, stride = a.heads * width, present = smaller(a.present - first, BLOCK);
    states += first * stride + head * width;
    for (Size token = 0; token < present; token += LANES)
        for (Size column = 0; column < width; column += LANES) {
            Floats square[LANES];
            UNROLLED for (Size i = 0; i < LANES; i++)
                square[i] = load(sums + (column + i) * BLOCK + token) * load(factors + token);
            transpose_square(square);
            UNROLLED for (Size i = 0; i < LANES; i++)
                if (token + i < present) put(states + (token + i) * stride + column, square[i], width - column);
        }
}

struct PackedBlock {
    Operand *key, *value, *transposed_key;  // left operands; the forward pass has the values transposed
};

static PackedBlock packed_block(const Attention& a, Size key_head, Size first) {
    Operand* start = a.packed + 3 * (key_head * a.tokens + first) * a.width;
    return {start, start + BLOCK * a.width, start + 2 * BLOCK * a.width};
}

static void pack_keys_and_values(const Attention& a, bool is_backward) {
    in_parallel(a.tokens / BLOCK * a.key_heads, [&](Size task) {
        Size head = task % a.key_heads, first = task / a.key_heads * BLOCK;
        auto keys = block_of(a, a.key, a.key_heads, head, first);
        auto values = block_of(a, a.value, a.key_heads, head, first);
        PackedBlock block = packed_block(a, head, first);
        pack_left(block.key, BLOCK, a.width, keys);
        if (is_backward) {
            pack_left(block.value, BLOCK, a.width, values);
            pack_left_transposed(block.transposed_key, a.width, keys);
        } else {
            pack_left_transposed(block.value, a.width, values);
        }
    });
}

INLINE Floats tanh_of(Floats x) {
    Floats size = larger(x, -x), small = exp2_of(size * (-2 * LOG2_E)), far = (1 - small) / (1 + small), square = x * x;
    Floats series = 1 + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
    return size < 0.25f ? x * series : x < 0 ? -far : far;  // near 0, the difference would lose its digits
}

// Scores times this are in bits.
INLINE float to_bits(const Attention& a) { return (a.softcap ? a.softcap : a.scale) * LOG2_E; }

// Calls body(first key, its packed block, scores) for each block of keys that these queries may see. The scores lack
// their scale, or their cap if they have one, and are -inf where the query doesn't see the key.
template <class Body> INLINE void for_each_block_of_scores(const Attention& a, Size head, Size first, Body body) {
    [[maybe_unused]] Tiles tiles;  // for every `multiply`, here and in the body
    SCRATCH Operand queries[ROOM];
    ALIGNED float scores[BLOCK * BLOCK];
    pack_right_transposed(queries, a.width, block_of(a, a.query, a.heads, head, first));
    Ints indices[BLOCK / LANES], horizons[BLOCK / LANES];
    int32_t lowest_horizon = INT32_MAX, highest_horizon = INT32_MIN, top = first, end = first + BLOCK;
    for (Size query = 0; query < BLOCK; query++) {
        int32_t horizon = a.horizons[first + query];
        indices[query / LANES][query % LANES] = first + query, horizons[query / LANES][query % LANES] = horizon;
        lowest_horizon = horizon < lowest_horizon ? horizon : lowest_horizon;
        highest_horizon = horizon > highest_horizon ? horizon : highest_horizon;
    }
    for (Size first_key = 0; first_key < a.tokens && a.visible_from[first_key] < end; first_key += BLOCK) {
        const int32_t *starts = a.visible_from + first_key, *ends = a.subtree_ends + first_key;
        const int32_t* positions = a.positions + first_key;
        int32_t is_seen = 0, needs_mask = 0;
        for (Size key = 0; key < BLOCK; key++) {
            is_seen |= (ends[key] > top) & (positions[key] >= lowest_horizon);
            needs_mask |= (starts[key] > top) | (ends[key] < end) | (positions[key] < highest_horizon);
        }
        if (!is_seen) continue;
        PackedBlock block = packed_block(a, head / (a.heads / a.key_heads), first_key);
        multiply<false>(scores, block.key, queries, BLOCK, a.width, BLOCK);
        if (a.softcap)
            for (float* own = scores; own < scores + BLOCK * BLOCK; own += LANES)
                store(own, tanh_of(load(own) * (a.scale / a.softcap)));
        for (Size key = 0; needs_mask && key < BLOCK; key++) {
            const int32_t start = starts[key], stop = ends[key], position = positions[key];
            UNROLLED for (Size part = 0; part < BLOCK / LANES; part++) {
                float* own = scores + key * BLOCK + part * LANES;
                Floats visible = load(own), hidden = splat(-INFINITY);
                visible = indices[part] >= start ? visible : hidden;
                visible = indices[part] < stop ? visible : hidden;
                store(own, horizons[part] <= position ? visible : hidden);
            }
        }
        body(first_key, block, scores);
    }
}

// A block of floats as the multiplier takes it. For the fp32 one, that is as it lies.
template <bool IS_RIGHT> INLINE const Operand* as_operand(Operand* room, const float* block) {
    if (PAIR == 1) return (const Operand*)block;
    auto source = [=](Size key, Size query) { return load(block + key * BLOCK + query); };
    IS_RIGHT ? pack_right(room, BLOCK, BLOCK, source) : pack_left(room, BLOCK, BLOCK, source);
    return room;
}

static void attend_block(const Attention& a, Size head, Size first, Number* output, float* log_masses) {
    constexpr Size PARTS = BLOCK / LANES;
    SCRATCH float mixed[ROOM];
    ALIGNED float peaks[BLOCK], masses[BLOCK] = {};
    ALIGNED Operand room[BLOCK * BLOCK];
    const float bits = to_bits(a);
    memset(mixed, 0, a.width * BLOCK * sizeof(float));
    for (float& peak : peaks) peak = -1e30f;  // finite, so that a hidden score less it is still -inf
    for_each_block_of_scores(a, head, first, [&](Size, PackedBlock block, float* scores) {
        Floats highest[PARTS], shrinks[PARTS];
        UNROLLED for (Size part = 0; part < PARTS; part++) highest[part] = load(scores + part * LANES);
        for (Size at = BLOCK; at < BLOCK * BLOCK; at += BLOCK)
            UNROLLED for (Size part = 0; part < PARTS; part++)
                highest[part] = larger(load(scores + at + part * LANES), highest[part]);
        UNROLLED for (Size part = 0; part < PARTS; part++) {
            const Size query = part * LANES;
            Floats peak = larger(highest[part] * bits, load(peaks + query)), mass = {};
            shrinks[part] = exp2_of(load(peaks + query) - peak);
            for (float* own = scores + query; own < scores + BLOCK * BLOCK; own += BLOCK) {
                Floats weight = exp2_of(load(own) * bits - peak);
                store(own, weight), mass += weight;
            }
            store(peaks + query, peak), store(masses + query, load(masses + query) * shrinks[part] + mass);
        }
        for (float *own = mixed, *end = own + a.width * BLOCK; own < end; own += BLOCK)
            UNROLLED for (Size part = 0; part < PARTS; part++)
                store(own + part * LANES, load(own + part * LANES) * shrinks[part]);
        multiply<true>(mixed, block.value, as_operand<true>(room, scores), a.width, BLOCK, BLOCK);
    });
    for (Size query = 0; query < BLOCK; query++) {
        log_masses[head * a.tokens + first + query] = peaks[query] + log2f(masses[query]);
        masses[query] = 1 / masses[query];
    }
    put_queries(a, output, head, first, mixed, masses);
}

// `log_masses` is [heads, tokens]: the base-2 logarithm of each softmax's denominator.
extern "C" void attend(const Attention& a, Number* output, float* log_masses) {
    pack_keys_and_values(a, false);
    Size blocks = a.tokens / BLOCK;
    in_parallel(a.heads * blocks, [&](Size task) {
        attend_block(a, task / blocks, (blocks - 1 - task % blocks) * BLOCK, output, log_masses);  // the longest first
    });
}

// Adds to `d_key` and `d_value`, which are this key head's [tokens, width]; `d_key` lacks the scale.
static void attend_block_backward(const Attention& a, Size head, Size first, const Number* output,
                                  const float* log_masses, const Number* d_output, Number* d_query, float* d_key,
                                  float* d_value) {
    SCRATCH Operand queries[ROOM], d_outputs[ROOM], transposed_d_outputs[ROOM];
    SCRATCH float d_queries[ROOM];
    ALIGNED Operand room[BLOCK * BLOCK];
    ALIGNED float d_scores[BLOCK * BLOCK], mean_d_weights[BLOCK], scales[BLOCK];
    auto own_output = block_of(a, output, a.heads, head, first);
    auto own_d_output = block_of(a, d_output, a.heads, head, first);
    pack_right(queries, BLOCK, a.width, block_of(a, a.query, a.heads, head, first));
    pack_right(d_outputs, BLOCK, a.width, own_d_output);
    pack_right_transposed(transposed_d_outputs, a.width, own_d_output);
    memset(d_queries, 0, a.width * BLOCK * sizeof(float));
    for (Size query = 0; query < BLOCK; query++) {
        Floats products = {};
        for (Size at = 0; at < a.width; at += LANES) products += own_output(query, at) * own_d_output(query, at);
        mean_d_weights[query] = sum_of(products), scales[query] = a.scale;
    }
    for_each_block_of_scores(a, head, first, [&](Size first_key, PackedBlock block, float* scores) {
        multiply<false>(d_scores, block.value, transposed_d_outputs, BLOCK, a.width, BLOCK);
        const float bits = to_bits(a), softcap = a.softcap;
        for (Size query = 0; query < BLOCK; query += LANES) {
            Floats log_mass = load(log_masses + head * a.tokens + first + query), mean = load(mean_d_weights + query);
            for (Size at = query; at < BLOCK * BLOCK; at += BLOCK) {
                Floats score = load(scores + at), weight = exp2_of(score * bits - log_mass);
                Floats d_score = weight * (load(d_scores + at) - mean);
                if (softcap) d_score *= larger(1 - score * score, Floats{});  // a hidden score's would be -inf
                store(scores + at, weight), store(d_scores + at, d_score);
            }
        }
        multiply<true>(d_value + first_key * a.width, as_operand<false>(room, scores), d_outputs, BLOCK, BLOCK, a.width);
        multiply<true>(d_key + first_key * a.width, as_operand<false>(room, d_scores), queries, BLOCK, BLOCK, a.width);
        multiply<true>(d_queries, block.transposed_key, as_operand<true>(room, d_scores), a.width, BLOCK, BLOCK);
    });
    put_queries(a, d_query, head, first, d_queries, scales);
}

// A key's gradient collects from many blocks of queries. Those are dealt out to `shares` tasks for each key head, each
// with sums of its own that are added up in a fixed order, so that a run can be repeated bit for bit.
// `sums` has room for [key heads, shares, 2, tokens, width].
extern "C" void attend_backward(const Attention& a, const Number* output, const float* log_masses,
                                const Number* d_output, Size shares, float* sums, Number* d_query, Number* d_key,
                                Number* d_value) {
    pack_keys_and_values(a, true);
    Size size = a.tokens * a.width, group = a.heads / a.key_heads;
    in_parallel(a.key_heads * shares, [&](Size task) {
        float* own = static_cast<float*>(memset(sums + task * 2 * size, 0, 2 * size * sizeof(float)));
        for (Size turn = task % shares; turn < a.tokens / BLOCK * group; turn += shares)
            attend_block_backward(a, task / shares * group + turn % group, turn / group * BLOCK, output, log_masses,
                                  d_output, d_query, own, own + size);
    });
    for_each_row(a.present * a.key_heads, a.width, [&](Size row) {
        const float* own = sums + row % a.key_heads * shares * 2 * size + row / a.key_heads * a.width;
        for (Size column = 0; column < a.stored; column += LANES) {
            Floats key = {}, value = {};
            for (Size share = 0; share < shares; share++)
                key += load(own + share * 2 * size + column), value += load(own + (share * 2 + 1) * size + column);
            put(d_key + row * a.stored + column, key * a.scale, a.stored - column);
            put(d_value + row * a.stored + column, value, a.stored - column);
        }
    });
}
