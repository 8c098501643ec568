// Ops that keep one state for each sequence: the causal convolution, the gated delta rule and
// Mamba2's selective scan.
//
// Each op goes token by token, and a state holds exactly what the next token starts from. So the
// result does not depend on how a prompt is chunked.
#include <math.h>

#include "cache.h"
#include "tile.h"

// A state's columns are independent. One band of columns at a time goes through a chunk of tokens,
// so that the band stays in the first-level cache.
#define BAND_VECTORS 4
#define BAND (BAND_VECTORS * LANES)
#define CHUNK 16
// A decay below e**-40 counts as 0, since subnormal products are slow on some processors.
#define MIN_LOG_DECAY -40.0f
#define PREFETCH_TOKENS 4

typedef struct {
    PagedCache cache;
    ForwardBatch batch;
    TensorView save_offsets;  // or empty
} States;

// A work item, which is one head of one sequence. Consecutive items belong to different sequences,
// so that the heads of a long sequence are spread over the threads.
typedef struct {
    Sequence sequence;
    int64_t head;
    char *state;
    int64_t seq_index;
} HeadState;

static HeadState head_state_at(const States *op, int64_t index) {
    int64_t num_seqs = op->batch.req_slots.size[0];
    int64_t head = index / num_seqs;
    Sequence sequence = sequence_at(&op->batch, index % num_seqs);
    char *state = find_row(&op->cache, sequence.req_slot, head, 0).at;
    return (HeadState){sequence, head, state, index % num_seqs};
}

// After how many of its tokens an item saves its state for the k-th time, or 0 if it does not.
static int64_t save_offset(const States *op, HeadState item, int64_t k) {
    if (!op->save_offsets.size[0] || k >= op->save_offsets.size[1]) return 0;
    return int_at(&op->save_offsets, item.seq_index, k);
}

static char *saved_row(const States *op, HeadState item, int64_t k) {
    return find_row(&op->cache, item.sequence.req_slot, item.head, 1 + k).at;
}

static Error check_pages(const States *op, HeadState item) {
    if (!item.state) return NO_SUCH_PAGE;
    for (int64_t k = 0, done = 0, offset; (offset = save_offset(op, item, k)); k++, done = offset) {
        if (offset <= done || offset >= item.sequence.num_tokens) {
            return "a state is to be saved outside its sequence, or out of order";
        }
        if (!saved_row(op, item, k)) return NO_SUCH_PAGE;
    }
    return NULL;
}

// Advances an item's state over its tokens. `next` is the state needed after this one, or NULL.
typedef void AdvanceFn(const States *op, HeadState item, const char *next);

// Run `advance` on the items [start, stop), stretch by stretch, and save a state between stretches.
INLINE Error advance_heads(AdvanceFn *advance, const States *op, int64_t start, int64_t stop) {
    for (int64_t index = start; index < stop; index++) {
        HeadState item = head_state_at(op, index);
        if (!item.sequence.num_tokens) continue;
        HeadState stretch = item;
        int64_t done = 0;
        for (int64_t k = 0, offset; (offset = save_offset(op, item, k)); k++, done = offset) {
            stretch.sequence.num_tokens = offset - done;
            advance(op, stretch, NULL);
            memcpy(saved_row(op, item, k), item.state,
                   op->cache.data.size[3] * op->cache.data.item_size);
            stretch.sequence.start = item.sequence.start + offset;
            stretch.sequence.position = item.sequence.position + offset;
        }
        stretch.sequence.num_tokens = item.sequence.num_tokens - done;
        advance(op, stretch, index + 1 < stop ? head_state_at(op, index + 1).state : NULL);
    }
    return NULL;
}

// Check the batch, then run `work` on every head of every sequence. `op` must be the first field of
// the op's struct. `cost` is for one head of one token.
static Error for_each_state(WorkFn *work, const States *op, int64_t cost, int num_threads) {
    Error error = check_batch(&op->batch);
    int64_t num_seqs = op->batch.req_slots.size[0];
    int64_t num_tokens = op->batch.positions.size[0];
    if (error || num_seqs == 0) return error;
    for (int64_t s = 0; s < num_seqs; s++) {
        HeadState item = head_state_at(op, s);
        error = item.sequence.num_tokens ? check_pages(op, item) : NULL;
        if (error) return error;
    }
    return parallel_for(work, op, num_seqs * op->cache.data.size[1], cost * num_tokens / num_seqs,
                        num_threads);
}

INLINE void prefetch_row(const void *row, int64_t size) {
    for (int64_t i = 0; i < 4 * size; i += CACHE_LINE) {
        __builtin_prefetch((const char *)row + i);
    }
}

typedef struct {
    States states;
    TensorView out;
    TensorView x;
    TensorView taps;
    TensorView bias;  // or empty
} CausalConv1d;

static void convolve_head(const States *states, HeadState item, const char *next) {
    (void)next;
    const CausalConv1d *op = (const CausalConv1d *)states;
    Type type = op->states.cache.data.type;
    int64_t taps = op->taps.size[0];
    int64_t size = op->x.size[2];
    int64_t bytes = size * type_size(type);
    _Alignas(CACHE_LINE) float inputs[taps][size];
    _Alignas(CACHE_LINE) float rounded[size];
    float *window[taps];  // oldest first
    for (int64_t w = 0; w < taps; w++) {
        window[w] = inputs[w];
    }
    if (item.sequence.position == 0) {
        memset(item.state, 0, (taps - 1) * bytes);
    }
    read_row(inputs[0], type, (CacheRow){.at = item.state}, (taps - 1) * size);

    const float *bias = op->bias.size[0] ? at(&op->bias, item.head, 0) : NULL;
    const float *weights = at(&op->taps, 0, item.head);
    for (int64_t t = 0, token = item.sequence.start; t < item.sequence.num_tokens; t++, token++) {
        prefetch_row(at(&op->x, token + PREFETCH_TOKENS, item.head), size);
        // Round the input to the state's dtype. The step's last inputs go straight into the new
        // state.
        int64_t state_row = t - item.sequence.num_tokens + taps - 1;
        CacheRow kept = {.at = state_row < 0 ? (char *)rounded : item.state + state_row * bytes};
        write_row(kept, type, 1, at(&op->x, token, item.head), size);
        read_row(window[taps - 1], type, kept, size);

        float *out = at(&op->out, token, item.head);
        float *oldest = window[0];
        for (int64_t i = 0; i < size; i += LANES) {
            FloatVec sum = bias ? vec_load(bias + i) : splat(0);
            for (int64_t w = 0; w < taps; w++) {
                sum = fmadd(vec_load(weights + w * op->taps.stride[0] + i), vec_load(window[w] + i),
                            sum);
            }
            vec_store(out + i, times_sigmoid(sum, sum));
        }
        for (int64_t w = 1; w < taps; w++) {
            window[w - 1] = window[w];
        }
        window[taps - 1] = oldest;
    }
    // After a short step, some inputs of earlier steps remain.
    for (int64_t w = 0; w < taps - 1 - item.sequence.num_tokens; w++) {
        write_row((CacheRow){.at = item.state + w * bytes}, type, 1, window[w], size);
    }
}

static Error convolve_heads(const void *op, int64_t start, int64_t stop) {
    return advance_heads(convolve_head, op, start, stop);
}

Error causal_conv1d(const CausalConv1d *op, int num_threads) {
    return for_each_state(convolve_heads, &op->states, 4 * op->x.size[2], num_threads);
}

typedef struct {
    States states;
    TensorView out;
    TensorView queries;
    TensorView keys;
    TensorView values;
    TensorView forget;
    TensorView rate;
    TensorView bias;
    double floor;
    TensorView beta;  // empty for Mamba2
    TensorView skip;  // empty for the delta rule
} Scan;

// The values of one token that all bands share. With S the state before the token, both recurrences
// are:
//
//     u = strength * (v - (k * decay) @ S)      Mamba2 subtracts nothing
//     out = (q * decay) @ S + overlap * u       Mamba2 adds skip * v
//     S = decay[:, None] * S + outer(k, u)
typedef struct {
    const float *vectors;  // [4][K]: k * decay, q * decay, k, decay
    float strength;
    float overlap;
    const float *values;
    float *out;
} PreparedToken;

static float dot(const float *a, const float *b, int64_t size) {
    FloatVec sum = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        sum = fmadd(vec_load(a + i), vec_load(b + i), sum);
    }
    return reduce_sum(sum);
}

static FloatVec decay_of(const Scan *op, float rate, FloatVec shifted) {
    FloatVec g = op->floor ? (float)op->floor * sigmoid(rate * shifted) : -rate * softplus(shifted);
    return blend(g < MIN_LOG_DECAY, splat(0), vec_exp(g));
}

static PreparedToken prepare_token(const Scan *op, int64_t token, int64_t head, float *vectors) {
    int64_t size = op->keys.size[2];
    int64_t key_head = head / (op->values.size[1] / op->keys.size[1]);
    const float *q = at(&op->queries, token, key_head);
    const float *k = at(&op->keys, token, key_head);
    const float *forget = at(&op->forget, token, head);
    const float *bias = at(&op->bias, head, 0);
    prefetch_row(at(&op->queries, token + PREFETCH_TOKENS, key_head), size);
    prefetch_row(at(&op->keys, token + PREFETCH_TOKENS, key_head), size);
    prefetch_row(at(&op->values, token, head), op->values.size[2]);

    float rate = float_at(&op->rate, head, 0);
    float query_scale = 1;
    float key_scale = 1;
    float strength;
    if (op->beta.size[0]) {
        query_scale = 1 / sqrtf((dot(q, q, size) + 1e-6f) * size);
        key_scale = 1 / sqrtf(dot(k, k, size) + 1e-6f);
        strength = sigmoid(splat(float_at(&op->beta, token, head)))[0];
    } else {
        strength = softplus(splat(*forget + *bias))[0];
    }
    FloatVec decay = decay_of(op, rate, splat(*forget + *bias));
    for (int64_t i = 0; i < size; i += LANES) {
        if (op->forget.size[2] > 1) {
            decay = decay_of(op, rate, vec_load(forget + i) + vec_load(bias + i));
        }
        FloatVec key = vec_load(k + i) * key_scale;
        vec_store(vectors + i, key * decay);
        vec_store(vectors + size + i, vec_load(q + i) * query_scale * decay);
        vec_store(vectors + 2 * size + i, key);
        vec_store(vectors + 3 * size + i, decay);
    }
    return (PreparedToken){vectors, strength, dot(q, k, size) * query_scale * key_scale,
                           at(&op->values, token, head), at(&op->out, token, head)};
}

// A band is some consecutive columns of a state.
typedef struct {
    float *at;
    int64_t stride;
} Band;

// Advance a band of `vectors` vectors by one token. `dst` may be `src`.
INLINE void step_band(int vectors, const Scan *op, int64_t head, const PreparedToken *token,
                      int64_t column, Band dst, Band src, const char *prefetch) {
    int64_t size = op->keys.size[2];
    FloatVec sums[2 * BAND_VECTORS];
    FloatVec updates[BAND_VECTORS];
    UNROLLED_FOR (int i = 0; i < 2 * vectors; i++) {
        sums[i] = splat(0);
    }
    StridedPtr rows = {(const char *)src.at, 4 * src.stride};
    accumulate(FLOAT32, 2, vectors, sums,
               (Operands){token->vectors, size, 1, rows,
                          prefetch ? (StridedPtr){prefetch, 4 * BAND} : rows, 4 * PANEL, size});
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        FloatVec value = vec_load(token->values + column + v * LANES);
        updates[v] = (op->beta.size[0] ? value - sums[v] : value) * token->strength;
        FloatVec out = fmadd(splat(token->overlap), updates[v], sums[vectors + v]);
        if (op->skip.size[0]) {
            out = fmadd(splat(float_at(&op->skip, head, 0)), value, out);
        }
        vec_store(token->out + column + v * LANES, out);
    }
    const float *keys = token->vectors + 2 * size;
    const float *decays = keys + size;
    for (int64_t i = 0; i < size; i++, src.at += src.stride, dst.at += dst.stride) {
        FloatVec key = splat(keys[i]);
        FloatVec decay = splat(decays[i]);
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            vec_store(dst.at + v * LANES,
                      fmadd(key, updates[v], decay * vec_load(src.at + v * LANES)));
        }
    }
}

static void scan_head(const States *states, HeadState item, const char *next) {
    const Scan *op = (const Scan *)states;
    int64_t rows = op->keys.size[2];
    int64_t columns = op->values.size[2];
    _Alignas(CACHE_LINE) float vectors[CHUNK][4 * rows];
    _Alignas(CACHE_LINE) float packed[rows * BAND];
    if (item.sequence.position == 0) {
        memset(item.state, 0, 4 * rows * columns);
    }
    for (int64_t done = 0; done < item.sequence.num_tokens; done += CHUNK) {
        int count = min(CHUNK, item.sequence.num_tokens - done);
        PreparedToken tokens[CHUNK];
        for (int t = 0; t < count; t++) {
            tokens[t] = prepare_token(op, item.sequence.start + done + t, item.head, vectors[t]);
        }
        for (int64_t column = 0, width; column < columns; column += width) {
            width = column + BAND <= columns ? BAND : LANES;
            // In the paged cache, a band's rows lie so far apart that they evict each other from
            // the CPU cache.
            Band in_cache = {(float *)item.state + column, columns};
            Band in_scratch = {packed, BAND};
            for (int t = 0; t < count; t++) {
                Band src = t ? in_scratch : in_cache;
                Band dst = t + 1 < count ? in_scratch : in_cache;
                bool last = done + t + 1 == item.sequence.num_tokens;
                const char *prefetch = last && next ? next + 4 * rows * column : NULL;
                if (width == BAND) {
                    step_band(BAND_VECTORS, op, item.head, &tokens[t], column, dst, src, prefetch);
                } else {
                    step_band(1, op, item.head, &tokens[t], column, dst, src, prefetch);
                }
            }
        }
    }
}

static Error scan_heads(const void *op, int64_t start, int64_t stop) {
    return advance_heads(scan_head, op, start, stop);
}

Error scan(const Scan *op, int num_threads) {
    return for_each_state(scan_heads, &op->states, op->states.cache.data.size[3] / 4, num_threads);
}
