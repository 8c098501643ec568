// Sampling, with no sort.
//
// A token's distance is (largest logit - its logit) / temperature. top_k and top_p each come down
// to the greatest distance that is kept.
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "vector.h"

#define DIGIT_BITS 11

typedef struct {
    View out, logits, temperature, top_k, top_p, keys;
} Draw;

// The first of the largest logits, or -1 if the row has no right token.
static int64_t find_largest(const float *logits, int64_t count) {
    Floats tops[2] = {splat(-INFINITY), splat(-INFINITY)};
    Integers broken = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        // Two maxima take turns, so that neither waits for itself.
        Floats x = load_some(logits + i, count - i, -INFINITY), top = larger(x, tops[0]);
        tops[0] = tops[1], tops[1] = top;
        broken |= x != x;
    }
    float largest = largest_of(larger(tops[0], tops[1]));
    if (any(broken) || !isfinite(largest)) return -1;
    int64_t i = 0;
    while (i + LANES < count && !any(load(logits + i) == largest)) i += LANES;
    while (logits[i] != largest) i++;
    return i;
}

// The greatest distance such that the strictly smaller ones weigh less than `limit`. With no
// weights, each weighs 1. Distances are not negative, so their bits sort as they do, and the
// answer is found a digit at a time from histograms.
static float find_cutoff(const float *distances, const float *weights, int64_t count,
                         double limit) {
    uint32_t found = 0, known = 0;
    double nearer = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        const uint32_t digits = (1 << DIGIT_BITS) - 1;
        double histogram[1 << DIGIT_BITS] = {0};
        for (int64_t i = 0; i < count; i += LANES) {
            Words bits = (Words)load(distances + i);
            Integers matches = ((bits & known) == found) & (LANE_INDEX < (int32_t)(count - i));
            if (!any(matches)) continue;
            for (int lane = 0; lane < LANES; lane++)
                if (matches[lane])
                    histogram[bits[lane] >> shift & digits] += weights ? weights[i + lane] : 1;
        }
        uint32_t chosen = 0;
        double sum = nearer;
        for (uint32_t digit = 0; digit <= digits && sum < limit; sum += histogram[digit++])
            if (histogram[digit] > 0) chosen = digit, nearer = sum;
        found |= chosen << shift, known |= digits << shift;
    }
    float cutoff;
    memcpy(&cutoff, &found, sizeof cutoff);
    return cutoff;
}

// Both buffers are scratch, padded to whole vectors.
static float find_nucleus(const float *distances, int64_t count, float cutoff, double share,
                          float *kept, float *masses) {
    int64_t survivors = 0;
    for (int64_t i = 0; i < count; i++) {
        kept[survivors] = distances[i];
        survivors += distances[i] <= cutoff;
    }
    save(kept + survivors, splat(INFINITY));
    double total = 0;
    for (int64_t i = 0; i < survivors; i += LANES) {
        Floats mass = exponential(-load(kept + i));
        save(masses + i, mass);
        total += sum_of(mass);
    }
    return find_cutoff(kept, masses, survivors, share * total);
}

// The kept token whose noise exceeds its distance by the most.
static int64_t race(const float *distances, int64_t count, float cutoff, uint32_t key0,
                    uint32_t key1) {
    int64_t winner = -1;
    float best = -INFINITY;
    for (int64_t i = 0; i < count; i += LANES) {
        Floats distance = load(distances + i);
        Words bits = (Words)LANE_INDEX + (uint32_t)i + key0;
        MIX(bits), bits += key1, MIX(bits);
        Floats uniform = (__builtin_convertvector((Integers)(bits >> 9), Floats) + 0.5f) * 0x1p-23f;
        // Noise is below -log(1 - u), and the exponent of 1 - u bounds that. Few tokens get past
        // this test to the logarithms.
        Integers halvings = 127 - ((Integers)(1 - uniform) >> 23);
        Floats bound = __builtin_convertvector(halvings, Floats) * 0.7f;
        Integers contends = (distance <= cutoff) & (bound - distance >= best);
        if (!any(contends)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!contends[lane]) continue;
            float noisy = -logf(-logf(uniform[lane])) - distance[lane];
            if (noisy > best) best = noisy, winner = i + lane;
        }
    }
    return winner;
}

static Fault draw_row(const Draw *op, int64_t row) {
    const float *logits = at(&op->logits, row, 0);
    int64_t count = op->logits.size[1], padded = count + LANES;
    float temperature = *(float *)at(&op->temperature, row, 0);
    int32_t *out = at(&op->out, row, 0);
    *out = find_largest(logits, count);
    if (*out < 0 || temperature == 0) return NULL;

    float *distances = malloc(3 * padded * sizeof(float)), largest = logits[*out];
    if (!distances) return NO_MEMORY;
    for (int64_t i = 0; i < count; i += LANES) {
        Floats distance = (largest - load_some(logits + i, count - i, -INFINITY)) / temperature;
        save(distances + i, distance + 0.0f);  // which turns -0 into 0
    }
    float cutoff = FLT_MAX, top_p = *(float *)at(&op->top_p, row, 0);
    int64_t top_k = int_at(&op->top_k, row, 0);
    if (top_k > 0 && top_k < count)
        cutoff = fminf(cutoff, find_cutoff(distances, NULL, count, top_k));
    if (top_p < 1)
        cutoff = find_nucleus(distances, count, cutoff, top_p, distances + padded,
                              distances + 2 * padded);
    *out = race(distances, count, cutoff, int_at(&op->keys, row, 0), int_at(&op->keys, row, 1));
    free(distances);
    return NULL;
}

static Fault draw_rows(const void *arguments, int64_t start, int64_t stop) {
    Fault fault = NULL;
    for (int64_t row = start; row < stop && !fault; row++) fault = draw_row(arguments, row);
    return fault;
}

Fault draw(const Draw *op, int threads) {
    return parallel(draw_rows, op, op->logits.size[0], op->logits.size[1], threads);
}
