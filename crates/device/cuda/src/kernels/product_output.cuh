// The end of the product kernel: the scales, the bias, the activation, and the store.
#pragma once
#include "product.cuh"

// linear/product.rs has the same numbers. UNGATED plus that of a gate applies the gate's function to each sum.
enum Activation { NO_ACTIVATION, CAPPED, SQUARED_RELU, SILU, GELU_TANH, CLAMPED, GELU, UNGATED };
constexpr int FUNCTION = ACTIVATION % UNGATED;
constexpr bool IS_GATED = SILU <= ACTIVATION && ACTIVATION < UNGATED;
enum Output { OVERWRITE, ADD, ENCODE };

DEVICE float sigmoid(float value) { return fast_reciprocal(1.0f + fast_exp2(-LOG2_E * value)); }

// Returns (1 + erf(value / sqrt(2))) / 2 to within 3e-7, by formula 26.2.17 of Abramowitz and Stegun. The end of a narrow
// product has no time for `erff`.
DEVICE float normal_distribution(float value) {
    const float t = fast_reciprocal(fmaf(fabsf(value), 0.2316419f, 1.0f));
    const float series = fmaf(fmaf(fmaf(fmaf(0.53070271f, t, -0.72657601f), t, 0.71070687f), t, -0.14224837f), t,
                              0.12741480f);
    const float tail = series * t * fast_exp2(-0.5f * LOG2_E * value * value);
    return value < 0.0f ? tail : 1.0f - tail;
}

// Comparisons do the clamping, since fminf would hide a NaN.
DEVICE float gated(float gate, float value, const float (&parameters)[2]) {
    if constexpr (FUNCTION == GELU) return gate * normal_distribution(gate) * value;
    if constexpr (FUNCTION == SILU) return gate * sigmoid(gate) * value;
    if constexpr (FUNCTION == GELU_TANH) {
        // This uses 1 + tanh(x) = 2 sigmoid(2x).
        return gate * sigmoid(gate * fmaf(gate * gate, 0.044715f * 1.5957691f, 1.5957691f)) * value;
    }
    float limit = parameters[1];
    gate = gate > limit ? limit : gate;
    value = value > limit ? limit : value < -limit ? -limit : value;
    return gate * sigmoid(parameters[0] * gate) * (value + 1.0f);
}

// This is the activation of a layer without a gate.
DEVICE float ungated(float value, const float (&parameters)[2]) {
    if constexpr (ACTIVATION > UNGATED) return gated(value, 1.0f, parameters);
    if constexpr (ACTIVATION == CAPPED) return parameters[0] * tanhf(value / parameters[0]);
    if constexpr (ACTIVATION == SQUARED_RELU) return value < 0.0f ? 0.0f : value * value;
    return value;
}

// What a warp multiplies its sums by. Reading it all before the first store lets the reads overlap.
struct Scales {
    RowFactors of_strips[WARP_STRIPS];
    // Lane i has those of tokens i, i + 32, and so on.
    float of_tokens[divide_up(TOKENS, 32)];

    METHOD void read(const Arguments& arguments, const TokenTile& tokens, int first_strip) {
        UNROLL for (int i = 0; i < WARP_STRIPS; i++) {
            int strips = arguments.layer.strips;
            u64 strip = (u64)tokens.expert * strips + lesser(first_strip + i, strips - 1);
            of_strips[i] = arguments.layer.factors[8 * strip + lane_index() / 4];
        }
        UNROLL for (int i = 0; i < divide_up(TOKENS, 32); i++) {
            int token = 32 * i + lane_index();
            bool has_scale = arguments.input.scales && token < tokens.rows;
            of_tokens[i] = has_scale ? arguments.input.scales[tokens.first_row + token] : 1.0f;
        }
    }
};

// Stores the results of two weight rows for the token `token` and the next, as far as the tile has those.
DEVICE void store_results(const Arguments& arguments, const TokenTile& tokens, int token, int strip,
                          const float (&results)[2][2]) {
    int pair = 8 * strip + lane_index() / 4;
    int row = tokens.first_row + token;
    if constexpr (OUTPUT == ENCODE && IS_GATED) {
        // Two lanes trade results, so that each has two neighbouring outputs of one token.
        float first = gated(results[0][0], results[0][1], arguments.activation);
        float second = gated(results[1][0], results[1][1], arguments.activation);
        int is_odd = pair & 1;
        float traded = shuffle_xor(is_odd ? first : second, 4);
        u32 word = pack_pair<BF16>(is_odd ? traded : first, is_odd ? second : traded);
        if (token + is_odd < tokens.rows) *(u32*)arguments.encoded_output.at(row + is_odd, 2 * (pair & ~1)) = word;
    }
    UNROLL for (int i = 0; i < 2; i++) {
        if ((OUTPUT == ENCODE && IS_GATED) || token + i >= tokens.rows) continue;
        float* output = arguments.output + (u64)(row + i) * arguments.output_stride;
        Floats2 values = {results[i][0], results[i][1]};
        UNROLL for (float& value : values.at) value = ungated(value, arguments.activation);
        if constexpr (IS_GATED) {
            float value = gated(values.at[0], values.at[1], arguments.activation);
            output[pair] = OUTPUT == ADD ? output[pair] + value : value;
        } else if constexpr (OUTPUT == ENCODE) {
            *(u32*)arguments.encoded_output.at(row + i, 4 * pair) = pack_pair<BF16>(values.at[0], values.at[1]);
        } else if constexpr (OUTPUT == ADD) {
            add_pair_to(output + 2 * pair, values.at[0], values.at[1]);
        } else {
            *(Floats2*)(output + 2 * pair) = values;
        }
    }
}

DEVICE void store_sums(const Arguments& arguments, const TokenTile& tokens, int first_strip, const Scales& scales,
                       const Sums& sums) {
    UNROLL for (int strip = 0; strip < WARP_STRIPS; strip++) {
        if (first_strip + strip >= arguments.layer.strips) break;
        const RowFactors& factors = scales.of_strips[strip];
        UNROLL for (int group = 0; group < TOKEN_GROUPS; group++) {
            // This branch also keeps the compiler from starting on all groups at once, which spills registers.
            if (8 * group >= tokens.rows) break;
            int token = 8 * group + lane_index() % 4 * 2;
            float results[2][2];
            UNROLL for (int i = 0; i < 2; i++) {
                float scale = shuffle(scales.of_tokens[group / 4], (token + i) % 32);
                UNROLL for (int j = 0; j < 2; j++) {
                    float sum = sums[strip][4 * group + 2 * j + i];
                    results[i][j] = fmaf(sum, scale * factors.scales[j], factors.biases[j]);
                }
            }
            store_results(arguments, tokens, token, first_strip + strip, results);
        }
    }
}
