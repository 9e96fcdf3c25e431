// A block's forward or backward pass in one call: between calls, Python would keep all threads but one waiting.
// `linear.py` and `blocks.py` in `tunecli.kernels` have the same maths in torch.
#include "attention.cpp"
#include "blocks.h"
#include "products.cpp"
#include "rows.cpp"

// Memory that the caller lends.
struct Room {
    char* data;
    Size bytes;  // taken so far

    template <class Type = Number> Type* take(Size count) {
        Type* start = (Type*)((uintptr_t)data + bytes);
        bytes += pieces(count * sizeof(Type), 64) * 64;
        return start;
    }
};

// `training.py` has the same fields. A call without scratch memory only measures both rooms.
struct Pass {
    Size rows, threads, in_int8, is_backward;
    Room kept, scratch;  // the first lasts from the forward pass to the backward one
    const Number* x;     // in the backward pass, the input of `norm` if that has a width
    Norm norm;
    Number* outputs[3];  // in the backward pass, their gradients
    Number* d_x;         // if it is needed
};

// Up to three linear layers that read the same input.
class Layers {
    static constexpr Size BANDS = 16;  // of rows, whose sums are added in a fixed order
    Pass& pass;
    const Linear* const layers;
    const Size count, rows = pass.rows, inputs = layers->inputs;
    Size ranks = 0, starts[3];
    Number *lows, *downs, *d_lows, *transposed_lows;  // of all adapters, side by side or stacked
    float *d_downs, *band_sums[3];
    Number *expanded[3], *ungained[3], *d_ungained[3];
    Words* quantised[3];

    // [inputs, outputs] in the forward pass, and the other way round in the backward one.
    Matrix weight(Size index) const {
        const Linear& layer = layers[index];
        if (!layer.weight) expand_4bit(inputs * layer.outputs / QUANTISED_BLOCK, layer.four_bit, expanded[index]);
        const Number* data = layer.weight ? layer.weight : expanded[index];
        return pass.is_backward ? Matrix{data, layer.outputs, inputs, inputs} : Matrix{data, inputs, layer.outputs, inputs, true};
    }

    const Words* in_int8(const Number* left, Size depth, Words* room) const {
        if (!pass.in_int8) return nullptr;
        const Matrix transposed{left, depth, rows, depth, true};
        quantise_matrix(&transposed, false, room);
        return room;
    }

    void transpose_lows(const Number* from) const {
        for (Size top = 0; top < rows; top += BLOCK)
            for (Size rank = 0; rank < ranks; rank++)
                for (Size row = top; row < smaller(top + BLOCK, rows); row++)
                    transposed_lows[rank * rows + row] = from[row * ranks + rank];
    }

    // DoRA: fills the magnitude's gradient, and returns that of the output before its gain.
    const Number* through_gain(Size index, const Number* d_output) const {
        const Linear& layer = layers[index];
        const Size width = layer.outputs;
        in_parallel(BANDS, [&](Size band) __attribute__((flatten)) {
            float* sums = static_cast<float*>(memset(band_sums[index] + band * width, 0, width * sizeof(float)));
            for (Size row = rows * band / BANDS; row < rows * (band + 1) / BANDS; row++)
                along(width, [&](Size at, Size lanes) {
                    Floats own = load(d_output + row * width + at, lanes);
                    store(sums + at, load(sums + at, lanes) + own * load(ungained[index] + row * width + at, lanes), lanes);
                    store(d_ungained[index] + row * width + at, own + own * load(layer.gain + at, lanes), lanes);
                });
        });
        along(width, [&](Size at, Size lanes) {
            Floats total = {};
            for (Size band = 0; band < BANDS; band++) total += load(band_sums[index] + band * width + at, lanes);
            store(layer.d_magnitude + at, total / load(layer.norms + at, lanes), lanes);
        });
        return d_ungained[index];
    }

    void stack_downs() const {
        for (Size index = 0; index < count; index++)
            if (const Linear& layer = layers[index]; layer.rank)
                memcpy(downs + starts[index] * inputs, layer.down, layer.rank * inputs * sizeof(Number));
    }

public:
    Layers(Pass& pass, const Linear* layers, Size count) : pass(pass), layers(layers), count(count) {
        const Size back = pass.is_backward;
        for (Size index = 0; index < count; index++) {
            const Linear& layer = layers[index];
            const Size gained = layer.gain ? rows * layer.outputs : 0, depth = back ? layer.outputs : index ? 0 : inputs;
            starts[index] = ranks, ranks += layer.rank;
            ungained[index] = pass.kept.take(gained), d_ungained[index] = pass.scratch.take(back * gained);
            band_sums[index] = pass.scratch.take<float>(back && layer.gain ? BANDS * layer.outputs : 0);
            expanded[index] = pass.scratch.take(layer.weight ? 0 : inputs * layer.outputs);
            quantised[index] = pass.scratch.take<Words>(pass.in_int8 * pieces(rows, PANEL) * 2 * vectors_of(depth));
        }
        lows = pass.kept.take(rows * ranks), downs = pass.scratch.take(ranks * inputs);
        d_lows = pass.scratch.take(back * rows * ranks), transposed_lows = pass.scratch.take(back * rows * ranks);
        d_downs = pass.scratch.take<float>(back * ranks * inputs);
    }

    void forward(const Number* x, Number* const* outputs) const {
        stack_downs();
        const Term down{x, inputs, {downs, inputs, ranks, inputs, true}};
        if (const Output output{lows, ranks}; ranks) add_products(pass.threads, &output, rows, 1, &down);
        const Words* left = in_int8(x, inputs, quantised[0]);
        Term terms[3][2];
        Sum sums[3];
        for (Size index = 0; index < count; index++) {
            const Linear& layer = layers[index];
            terms[index][0] = {x, inputs, weight(index), left};
            terms[index][1] = {lows + starts[index], ranks, {layer.up, layer.rank, layer.outputs, layer.rank, true}};
            sums[index] = {{layer.gain ? ungained[index] : outputs[index], layer.outputs}, rows, layer.rank ? 2 : 1, terms[index]};
        }
        add_side_by_side(pass.threads, count, sums);
        for (Size index = 0; index < count; index++)
            if (const Linear& layer = layers[index]; layer.gain || layer.bias)
                for_each_row(rows, layer.outputs, [&](Size row) {
                    along(layer.outputs, [&](Size at, Size lanes) {
                        Floats totals = load(sums[index].output.at(row, at), lanes);
                        store(outputs[index] + row * layer.outputs + at, finished(layer, totals, at, lanes), lanes);
                    });
                });
    }

    // Fills every gradient but those of A, which need the input: `down_gradients` follows once that is made again.
    void backward(const Number* const* d_outputs, Number* d_x) const {
        stack_downs(), transpose_lows(lows);
        Term of_adapters[6], of_input[4];
        Sum sums[6];
        Size made = 0;
        for (Size index = 0; index < count; index++) {
            const Linear& layer = layers[index];
            const Size rank = layer.rank, outputs = layer.outputs;
            const Number* d_output = layer.gain ? through_gain(index, d_outputs[index]) : d_outputs[index];
            if (d_x) of_input[index] = {d_output, outputs, weight(index), in_int8(d_output, outputs, quantised[index])};
            if (!rank) continue;
            of_adapters[made] = {d_output, outputs, {layer.up, outputs, rank, rank}};
            sums[made] = {{d_lows + starts[index], ranks}, rows, 1, of_adapters + made}, made++;
            of_adapters[made] = {transposed_lows + starts[index] * rows, rows, {d_output, rows, outputs, outputs}};
            sums[made] = {{layer.d_up, 1, rank, layer.scale}, rank, 1, of_adapters + made}, made++;
        }
        add_side_by_side(pass.threads, made, sums);
        of_input[count] = {d_lows, ranks, {downs, ranks, inputs, inputs}};
        if (const Output output{d_x, inputs}; d_x) add_products(pass.threads, &output, rows, count + (ranks > 0), of_input);
    }

    void down_gradients(const Number* x) const {
        if (!ranks) return;
        transpose_lows(d_lows);
        const Term term{transposed_lows, rows, {x, rows, inputs, inputs}};
        const Output output{d_downs, inputs, 1, 1};
        add_products(pass.threads, &output, ranks, 1, &term);
        for (Size index = 0; index < count; index++)
            if (const Linear& layer = layers[index]; layer.rank)
                memcpy(layer.d_down, d_downs + starts[index] * inputs, layer.rank * inputs * sizeof(float));
    }
};

// The layers that read a block's input. A norm before them is run again, and its backward pass follows theirs.
struct InputLayers : Layers {
    const Pass& pass;
    Number* const normalised;
    float* const inverse_rms;

    InputLayers(Pass& pass, const Linear* layers, Size count)
        : Layers(pass, layers, count), pass(pass), normalised(pass.scratch.take(pass.rows * pass.norm.width)),
          inverse_rms(pass.scratch.take<float>(pass.rows)) {}

    void backward(const Number* const* d_outputs) const {
        const Norm& norm = pass.norm;
        Layers::backward(d_outputs, pass.d_x);
        if (norm.width) rms_norm(pass.rows, norm.width, pass.x, norm.weight, norm.epsilon, norm.offset, normalised, inverse_rms);
        down_gradients(norm.width ? normalised : pass.x);
        if (norm.width && pass.d_x)
            rms_norm_backward(pass.rows, norm.width, pass.d_x, pass.x, norm.weight, inverse_rms, norm.offset, pass.d_x);
    }
};

// A block's output layer never works while its input layers do, so it has the same scratch memory. They come first.
static Layers output_layer(Pass& pass, const Linear& linear) {
    const Size of_inputs = std::exchange(pass.scratch.bytes, 0);
    const Layers layer(pass, &linear, 1);
    if (pass.scratch.bytes < of_inputs) pass.scratch.bytes = of_inputs;
    return layer;
}

extern "C" void train_linears(Pass& pass, const Linear* linears, Size count) {
    const InputLayers layers(pass, linears, count);
    if (pass.scratch.data) pass.is_backward ? layers.backward(pass.outputs) : layers.forward(pass.x, pass.outputs);
}

extern "C" void train_mlp(Pass& pass, const Mlp& mlp) {
    const Size rows = pass.rows, width = mlp.output.inputs, size = rows * width;
    const InputLayers inputs(pass, mlp.inputs, 2);
    const Layers output = output_layer(pass, mlp.output);
    Number *halves[] = {pass.kept.take(size), pass.kept.take(size)}, *product = pass.scratch.take(size);
    Number* d_halves[] = {pass.scratch.take(pass.is_backward * size), pass.scratch.take(pass.is_backward * size)};
    if (!pass.scratch.data) return;
    if (!pass.is_backward) {
        inputs.forward(pass.x, halves);
        glu(rows, width, mlp.is_gelu, halves[0], halves[1], product);
        return output.forward(product, pass.outputs);
    }
    output.backward(pass.outputs, d_halves[0]);
    glu_backward(rows, width, mlp.is_gelu, halves[0], halves[1], d_halves[0], d_halves[1], product);
    output.down_gradients(product);
    inputs.backward(d_halves);
}

// `forest` lacks its states and its room. `cos` and `sin` are [tokens, a head's width], or null without rotary; for
// the backward pass, the halves of the sines have changed places. `shares` is as `attend_backward` takes it.
extern "C" void train_attention(Pass& pass, const AttentionBlock& block, const Attention& forest, Size shares,
                                const Number* cos, const Number* sin) {
    Attention a = forest;
    const Size rows = pass.rows, back = pass.is_backward, heads[] = {a.heads, a.key_heads, a.key_heads};
    const InputLayers inputs(pass, block.inputs, 3);
    const Layers output = output_layer(pass, block.output);
    Number *projected[3], *states[3], *d_states[3];
    float* inverse_rms[3];
    for (Size index = 0; index < 3; index++) {
        const Size size = rows * block.inputs[index].outputs, normalised = index < 2 ? block.norms[index].width : 0;
        states[index] = pass.kept.take(size), d_states[index] = pass.scratch.take(back * size);
        projected[index] = normalised ? pass.kept.take(size) : states[index];
        inverse_rms[index] = pass.kept.take<float>(normalised ? size / normalised : 0);
    }
    Number *mixed = pass.kept.take(rows * block.output.inputs), *d_mixed = pass.scratch.take(back * rows * block.output.inputs);
    const Size keys = a.tokens * a.key_heads * a.width;
    float *log_masses = pass.kept.take<float>(a.heads * a.tokens), *sums = pass.scratch.take<float>(back * shares * 2 * keys);
    a.query = states[0], a.key = states[1], a.value = states[2], a.packed = pass.scratch.take<Operand>(3 * keys);
    if (!pass.scratch.data) return;

    if (!back) {
        inputs.forward(pass.x, projected);
        for (Size index = 0; index < 2; index++) {
            if (const Norm& norm = block.norms[index]; norm.width)
                rms_norm(rows * heads[index] * a.stored / norm.width, norm.width, projected[index], norm.weight,
                         norm.epsilon, norm.offset, states[index], inverse_rms[index]);
            if (cos) rotary(rows, heads[index], a.stored, states[index], cos, sin, 1, states[index]);
        }
        attend(a, mixed, log_masses);
        return output.forward(mixed, pass.outputs);
    }
    output.backward(pass.outputs, d_mixed), output.down_gradients(mixed);
    attend_backward(a, mixed, log_masses, d_mixed, shares, sums, d_states[0], d_states[1], d_states[2]);
    for (Size index = 0; index < 2; index++) {
        if (cos) rotary(rows, heads[index], a.stored, d_states[index], cos, sin, -1, d_states[index]);
        if (const Norm& norm = block.norms[index]; norm.width)
            rms_norm_backward(rows * heads[index] * a.stored / norm.width, norm.width, d_states[index], projected[index],
                              norm.weight, inverse_rms[index], norm.offset, d_states[index]);
    }
    inputs.backward(d_states);
}
