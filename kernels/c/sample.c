// Token sampling without a sort.
//
// A token's distance is (max logit - its logit) / temperature. top_k and top_p each reduce to a
// cutoff, which is the greatest distance that is kept.
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "vector.h"

#define DIGIT_BITS 11

typedef struct {
    TensorView out;
    TensorView logits;
    TensorView temperature;
    TensorView top_k;
    TensorView top_p;
    TensorView noise_keys;
} Sample;

// The index of the first maximum, or -1 if the row holds NaN or +inf, or nothing finite.
static int64_t find_argmax(const float *logits, int64_t count) {
    FloatVec maxima[2] = {splat(-INFINITY), splat(-INFINITY)};
    IntVec has_nan = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        // Alternate between two running maxima, to shorten the dependency chain.
        FloatVec x = load_partial(logits + i, count - i, -INFINITY);
        FloatVec new_max = vec_max(x, maxima[0]);
        maxima[0] = maxima[1];
        maxima[1] = new_max;
        has_nan |= x != x;
    }
    float max_logit = reduce_max(vec_max(maxima[0], maxima[1]));
    if (any_lane(has_nan) || !isfinite(max_logit)) return -1;
    int64_t i = 0;
    while (i + LANES < count && !any_lane(vec_load(logits + i) == max_logit)) {
        i += LANES;
    }
    while (logits[i] != max_logit) {
        i++;
    }
    return i;
}

// Find the greatest distance such that the strictly smaller ones weigh less than `limit`. Without
// `weights`, each weighs 1. This is a radix select: distances are not negative, so their bits sort
// as they do, and histograms give the answer one digit at a time.
static float find_cutoff(const float *distances, const float *weights, int64_t count,
                         double limit) {
    uint32_t prefix = 0;
    uint32_t prefix_mask = 0;
    double weight_below = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        const uint32_t digit_mask = (1 << DIGIT_BITS) - 1;
        double histogram[1 << DIGIT_BITS] = {0};
        for (int64_t i = 0; i < count; i += LANES) {
            UintVec bits = (UintVec)vec_load(distances + i);
            IntVec matches = ((bits & prefix_mask) == prefix) & (LANE_INDEX < (int32_t)(count - i));
            if (!any_lane(matches)) continue;
            for (int lane = 0; lane < LANES; lane++) {
                if (matches[lane]) {
                    histogram[bits[lane] >> shift & digit_mask] += weights ? weights[i + lane] : 1;
                }
            }
        }
        uint32_t chosen = 0;
        double sum = weight_below;
        for (uint32_t digit = 0; digit <= digit_mask && sum < limit; sum += histogram[digit++]) {
            if (histogram[digit] > 0) {
                chosen = digit;
                weight_below = sum;
            }
        }
        prefix |= chosen << shift;
        prefix_mask |= digit_mask << shift;
    }
    float cutoff;
    memcpy(&cutoff, &prefix, sizeof cutoff);
    return cutoff;
}

// Apply top_p to the tokens within `cutoff`, and return the new cutoff. `kept` and `masses` are
// scratch memory, padded to whole vectors.
static float find_top_p_cutoff(const float *distances, int64_t count, float cutoff, double top_p,
                               float *kept, float *masses) {
    int64_t num_kept = 0;
    for (int64_t i = 0; i < count; i++) {
        kept[num_kept] = distances[i];
        num_kept += distances[i] <= cutoff;
    }
    vec_store(kept + num_kept, splat(INFINITY));
    double total = 0;
    for (int64_t i = 0; i < num_kept; i += LANES) {
        FloatVec mass = vec_exp(-vec_load(kept + i));
        vec_store(masses + i, mass);
        total += reduce_sum(mass);
    }
    return find_cutoff(kept, masses, num_kept, top_p * total);
}

// Return the token within `cutoff` whose Gumbel noise exceeds its distance by the most.
static int64_t gumbel_argmax(const float *distances, int64_t count, float cutoff, uint32_t key0,
                             uint32_t key1) {
    int64_t winner = -1;
    float best = -INFINITY;
    for (int64_t i = 0; i < count; i += LANES) {
        FloatVec distance = vec_load(distances + i);
        UintVec bits = (UintVec)LANE_INDEX + (uint32_t)i + key0;
        MIX(bits);
        bits += key1;
        MIX(bits);
        FloatVec uniform =
            (__builtin_convertvector((IntVec)(bits >> 9), FloatVec) + 0.5f) * 0x1p-23f;
        // Noise is below -log(1 - u), and the exponent of 1 - u bounds that. Few tokens get past
        // this test to the logarithms.
        IntVec halvings = 127 - ((IntVec)(1 - uniform) >> 23);
        FloatVec bound = __builtin_convertvector(halvings, FloatVec) * 0.7f;
        IntVec may_win = (distance <= cutoff) & (bound - distance >= best);
        if (!any_lane(may_win)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!may_win[lane]) continue;
            float noisy = -logf(-logf(uniform[lane])) - distance[lane];
            if (noisy > best) {
                best = noisy;
                winner = i + lane;
            }
        }
    }
    return winner;
}

static Error sample_row(const Sample *op, int64_t row) {
    const float *logits = at(&op->logits, row, 0);
    int64_t count = op->logits.size[1];
    int64_t padded = count + LANES;
    float temperature = *(float *)at(&op->temperature, row, 0);
    int32_t *out = at(&op->out, row, 0);
    *out = find_argmax(logits, count);
    if (*out < 0 || temperature == 0) return NULL;

    float *distances = malloc(3 * padded * sizeof(float));
    float max_logit = logits[*out];
    if (!distances) return NO_MEMORY;
    for (int64_t i = 0; i < count; i += LANES) {
        FloatVec distance =
            (max_logit - load_partial(logits + i, count - i, -INFINITY)) / temperature;
        vec_store(distances + i, distance + 0.0f);  // adding 0 turns -0 into 0
    }
    float cutoff = FLT_MAX;
    float top_p = *(float *)at(&op->top_p, row, 0);
    int64_t top_k = int_at(&op->top_k, row, 0);
    if (top_k > 0 && top_k < count) {
        cutoff = fminf(cutoff, find_cutoff(distances, NULL, count, top_k));
    }
    if (top_p < 1) {
        cutoff = find_top_p_cutoff(distances, count, cutoff, top_p, distances + padded,
                                   distances + 2 * padded);
    }
    *out = gumbel_argmax(distances, count, cutoff, int_at(&op->noise_keys, row, 0),
                         int_at(&op->noise_keys, row, 1));
    free(distances);
    return NULL;
}

static Error sample_rows(const void *arguments, int64_t start, int64_t stop) {
    Error error = NULL;
    for (int64_t row = start; row < stop && !error; row++) {
        error = sample_row(arguments, row);
    }
    return error;
}

Error sample(const Sample *op, int num_threads) {
    return parallel_for(sample_rows, op, op->logits.size[0], op->logits.size[1], num_threads);
}
