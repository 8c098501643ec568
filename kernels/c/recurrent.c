// The ops that keep one slot for each sequence: the convolution, and both recurrences.
//
// Each goes token by token, and a slot holds exactly what the next token starts from. So it makes
// no difference where a step ends.
#include <math.h>

#include "cache.h"
#include "tile.h"

// A state's columns do not affect each other. They go a band at a time through a chunk of tokens,
// so that the band stays in the first-level cache.
#define BAND_VECTORS 4
#define BAND (BAND_VECTORS * LANES)
#define CHUNK 16
// A decay below e**-40 counts as 0, since some processors take long over subnormal products.
#define LEAST_LOG_DECAY -40.0f
#define TOKENS_AHEAD 4

typedef struct {
    Paged cache;
    Batch batch;
} Slots;

// One head of one sequence. Neighbouring items are different sequences, so that threads share a
// long one.
typedef struct {
    Sequence sequence;
    int64_t head;
    char *slot;
} Item;

static Item item_at(const Slots *op, int64_t index) {
    int64_t sequences = op->batch.seats.size[0], head = index / sequences;
    Sequence sequence = sequence_at(&op->batch, index % sequences);
    return (Item){sequence, head, find_row(&op->cache, sequence.seat, head, 0).at};
}

// `op` begins with its Slots. `cost` is for one head of one token.
static Fault for_slots(Work *work, const Slots *op, int64_t cost, int threads) {
    Fault fault = check_batch(&op->batch);
    int64_t sequences = op->batch.seats.size[0], tokens = op->batch.positions.size[0];
    if (fault || sequences == 0) return fault;
    for (int64_t s = 0; s < sequences; s++) {
        Item item = item_at(op, s);
        if (item.sequence.tokens && !item.slot) return NO_SUCH_PAGE;
    }
    return parallel(work, op, sequences * op->cache.data.size[1], cost * tokens / sequences,
                    threads);
}

INLINE void prefetch_row(const void *row, int64_t size) {
    for (int64_t i = 0; i < 4 * size; i += CACHE_LINE) __builtin_prefetch((const char *)row + i);
}

typedef struct {
    Slots slots;
    View out, x, taps;
    View bias;  // or empty
} Convolve;

static void convolve_head(const Convolve *op, Item item) {
    Type type = op->slots.cache.data.type;
    int64_t taps = op->taps.size[0], size = op->x.size[2], bytes = size * item_size(type);
    _Alignas(CACHE_LINE) float inputs[taps][size], rounded[size];
    float *window[taps];  // oldest first
    for (int64_t w = 0; w < taps; w++) window[w] = inputs[w];
    if (item.sequence.position == 0) memset(item.slot, 0, (taps - 1) * bytes);
    read_row(inputs[0], type, (Cached){.at = item.slot}, (taps - 1) * size);

    const float *bias = op->bias.size[0] ? at(&op->bias, item.head, 0) : NULL;
    const float *weights = at(&op->taps, 0, item.head);
    for (int64_t t = 0, token = item.sequence.start; t < item.sequence.tokens; t++, token++) {
        prefetch_row(at(&op->x, token + TOKENS_AHEAD, item.head), size);
        // The last inputs are rounded into their places in the new tail.
        int64_t place = t - item.sequence.tokens + taps - 1;
        Cached kept = {.at = place < 0 ? (char *)rounded : item.slot + place * bytes};
        write_row(kept, type, 1, at(&op->x, token, item.head), size);
        read_row(window[taps - 1], type, kept, size);

        float *out = at(&op->out, token, item.head), *oldest = window[0];
        for (int64_t i = 0; i < size; i += LANES) {
            Floats sum = bias ? load(bias + i) : splat(0);
            for (int64_t w = 0; w < taps; w++)
                sum = multiply_add(load(weights + w * op->taps.stride[0] + i), load(window[w] + i),
                                   sum);
            save(out + i, times_sigmoid(sum, sum));
        }
        for (int64_t w = 1; w < taps; w++) window[w - 1] = window[w];
        window[taps - 1] = oldest;
    }
    // After a short step, some inputs of earlier steps remain.
    for (int64_t w = 0; w < taps - 1 - item.sequence.tokens; w++)
        write_row((Cached){.at = item.slot + w * bytes}, type, 1, window[w], size);
}

static Fault convolve_heads(const void *op, int64_t start, int64_t stop) {
    for (int64_t index = start; index < stop; index++) {
        Item item = item_at(op, index);
        if (item.sequence.tokens) convolve_head(op, item);
    }
    return NULL;
}

Fault convolve(const Convolve *op, int threads) {
    return for_slots(convolve_heads, &op->slots, 4 * op->x.size[2], threads);
}

typedef struct {
    Slots slots;
    View out, queries, keys, values, forget, rate, bias;
    double floor;
    View write, skip;  // the delta rule has only the first, and Mamba2 only the second
} Scan;

// One token, ready for any band. With S the state before it, both recurrences are:
//
//     u = strength * (v - (k * decay) @ S)      Mamba2 subtracts nothing
//     out = (q * decay) @ S + overlap * u       Mamba2 adds skip * v
//     S = decay[:, None] * S + outer(k, u)
typedef struct {
    const float *vectors;  // [4][K]: k * decay, q * decay, k, decay
    float strength, overlap;
    const float *values;
    float *out;
} Token;

static float dot(const float *a, const float *b, int64_t size) {
    Floats sum = splat(0);
    for (int64_t i = 0; i < size; i += LANES) sum = multiply_add(load(a + i), load(b + i), sum);
    return sum_of(sum);
}

static Floats decay_of(const Scan *op, float rate, Floats shifted) {
    Floats g = op->floor ? (float)op->floor * sigmoid(rate * shifted) : -rate * softplus(shifted);
    return choose(g < LEAST_LOG_DECAY, splat(0), exponential(g));
}

static Token prepare(const Scan *op, int64_t token, int64_t head, float *vectors) {
    int64_t size = op->keys.size[2], key_head = head / (op->values.size[1] / op->keys.size[1]);
    const float *q = at(&op->queries, token, key_head), *k = at(&op->keys, token, key_head);
    const float *forget = at(&op->forget, token, head), *bias = at(&op->bias, head, 0);
    prefetch_row(at(&op->queries, token + TOKENS_AHEAD, key_head), size);
    prefetch_row(at(&op->keys, token + TOKENS_AHEAD, key_head), size);
    prefetch_row(at(&op->values, token, head), op->values.size[2]);

    float rate = float_at(&op->rate, head, 0), query_scale = 1, key_scale = 1, strength;
    if (op->write.size[0]) {
        query_scale = 1 / sqrtf((dot(q, q, size) + 1e-6f) * size);
        key_scale = 1 / sqrtf(dot(k, k, size) + 1e-6f);
        strength = sigmoid(splat(float_at(&op->write, token, head)))[0];
    } else {
        strength = softplus(splat(*forget + *bias))[0];
    }
    Floats decay = decay_of(op, rate, splat(*forget + *bias));
    for (int64_t i = 0; i < size; i += LANES) {
        if (op->forget.size[2] > 1) decay = decay_of(op, rate, load(forget + i) + load(bias + i));
        Floats key = load(k + i) * key_scale;
        save(vectors + i, key * decay);
        save(vectors + size + i, load(q + i) * query_scale * decay);
        save(vectors + 2 * size + i, key);
        save(vectors + 3 * size + i, decay);
    }
    return (Token){vectors, strength, dot(q, k, size) * query_scale * key_scale,
                   at(&op->values, token, head), at(&op->out, token, head)};
}

// Some columns of a state.
typedef struct {
    float *at;
    int64_t stride;
} Band;

// Take a band of `vectors` vectors through one token. `to` may be `from`.
INLINE void step_band(int vectors, const Scan *op, int64_t head, const Token *token, int64_t column,
                      Band to, Band from, const char *ahead) {
    int64_t size = op->keys.size[2];
    Floats sums[2 * BAND_VECTORS], updates[BAND_VECTORS];
    UNROLLED_FOR (int i = 0; i < 2 * vectors; i++) sums[i] = splat(0);
    Walk rows = {(const char *)from.at, 4 * from.stride};
    accumulate(FLOAT32, 2, vectors, sums,
               (Factors){token->vectors, size, 1, rows, ahead ? (Walk){ahead, 4 * BAND} : rows,
                         4 * PANEL, size});
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        Floats value = load(token->values + column + v * LANES);
        updates[v] = (op->write.size[0] ? value - sums[v] : value) * token->strength;
        Floats out = multiply_add(splat(token->overlap), updates[v], sums[vectors + v]);
        if (op->skip.size[0]) out = multiply_add(splat(float_at(&op->skip, head, 0)), value, out);
        save(token->out + column + v * LANES, out);
    }
    const float *keys = token->vectors + 2 * size, *decays = keys + size;
    for (int64_t i = 0; i < size; i++, from.at += from.stride, to.at += to.stride) {
        Floats key = splat(keys[i]), decay = splat(decays[i]);
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            save(to.at + v * LANES,
                 multiply_add(key, updates[v], decay * load(from.at + v * LANES)));
    }
}

// `next` is the state that this thread will need after this one, or NULL.
static void scan_head(const Scan *op, Item item, const char *next) {
    int64_t rows = op->keys.size[2], columns = op->values.size[2];
    _Alignas(CACHE_LINE) float vectors[CHUNK][4 * rows], packed[rows * BAND];
    if (item.sequence.position == 0) memset(item.slot, 0, 4 * rows * columns);
    for (int64_t done = 0; done < item.sequence.tokens; done += CHUNK) {
        int count = min(CHUNK, item.sequence.tokens - done);
        Token tokens[CHUNK];
        for (int t = 0; t < count; t++)
            tokens[t] = prepare(op, item.sequence.start + done + t, item.head, vectors[t]);
        for (int64_t column = 0, width; column < columns; column += width) {
            width = column + BAND <= columns ? BAND : LANES;
            // In the slot, a band's rows lie so far apart that they evict each other.
            Band home = {(float *)item.slot + column, columns}, near = {packed, BAND};
            for (int t = 0; t < count; t++) {
                Band from = t ? near : home, to = t + 1 < count ? near : home;
                bool last = done + t + 1 == item.sequence.tokens;
                const char *ahead = last && next ? next + 4 * rows * column : NULL;
                if (width == BAND)
                    step_band(BAND_VECTORS, op, item.head, &tokens[t], column, to, from, ahead);
                else
                    step_band(1, op, item.head, &tokens[t], column, to, from, ahead);
            }
        }
    }
}

static Fault scan_heads(const void *op, int64_t start, int64_t stop) {
    for (int64_t index = start; index < stop; index++) {
        Item item = item_at(op, index);
        if (item.sequence.tokens)
            scan_head(op, item, index + 1 < stop ? item_at(op, index + 1).slot : NULL);
    }
    return NULL;
}

Fault scan(const Scan *op, int threads) {
    return for_slots(scan_heads, &op->slots, op->slots.cache.data.size[3] / 4, threads);
}
