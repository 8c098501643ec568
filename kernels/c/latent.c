// The ops in which many heads share one cached row: latent attention, and the index that chooses
// its rows.
//
// Lanes hold heads. A token works by itself through a list of rows, which are widened a stretch at
// a time. So rows may lie anywhere, the cost follows their number, and the result depends on
// nothing else in the step.
#include <float.h>
#include <stdlib.h>

#include "cache.h"
#include "rank.h"
#include "tile.h"

#define LISTED (8 * TILE_ROWS)
// Widened rows lie this many floats apart beyond their width, so that they do not evict each other.
#define SPACING 16

// One float for each of a panel's heads.
typedef struct {
    Floats half[2];
} Heads;

// sums[rows] += left[rows][depth] @ right[depth]
INLINE void add_tile(int rows, Heads *sums, Factors factors) {
    Floats held[2 * TILE_ROWS];
    UNROLLED_FOR (int i = 0; i < 2 * rows; i++) held[i] = sums[i / 2].half[i % 2];
    accumulate(FLOAT32, rows, 2, held, factors);
    UNROLLED_FOR (int i = 0; i < 2 * rows; i++) sums[i / 2].half[i % 2] = held[i];
}

// The same for any even number of rows.
static void add_product(Heads *sums, int64_t rows, const float *left, int64_t stride, int64_t step,
                        const Heads *right, int64_t depth) {
    Walk walk = {(const char *)right, sizeof *right};
    int64_t r = 0;
    for (; r + TILE_ROWS <= rows; r += TILE_ROWS)
        add_tile(TILE_ROWS, sums + r,
                 (Factors){left + r * stride, stride, step, walk, walk, 0, depth});
    for (; r < rows; r += 2)
        add_tile(2, sums + r, (Factors){left + r * stride, stride, step, walk, walk, 0, depth});
}

// to[D] = x[token, first : first + PANEL].T * scale, with zeros for heads that x lacks.
static void transpose_heads(Heads *to, const View *x, int64_t token, int64_t first, float scale) {
    memset(to, 0, x->size[2] * sizeof *to);
    for (int64_t h = 0; h < min(PANEL, x->size[1] - first); h++) {
        const float *from = at(x, token, first + h);
        for (int64_t d = 0; d < x->size[2]; d++) ((float *)(to + d))[h] = from[d] * scale;
    }
}

// Up to LISTED rows of one seat.
typedef struct {
    const Paged *cache;
    int64_t seat, count;
    float *rows;  // [LISTED][width + SPACING]
    int32_t indices[LISTED];
} List;

static Fault widen_list(const List *list) {
    const View *data = &list->cache->data;
    int64_t width = data->size[3];
    Cached next = find_row(list->cache, list->seat, 0, list->indices[0]);
    for (int64_t r = 0; r < list->count; r++) {
        Cached row = next;
        if (!row.at) return NO_SUCH_PAGE;
        if (r + 1 < list->count) next = find_row(list->cache, list->seat, 0, list->indices[r + 1]);
        for (int64_t i = 0; i < width * data->item; i += CACHE_LINE)
            __builtin_prefetch(next.at + i);
        read_row(list->rows + r * (width + SPACING), data->type, row, width);
    }
    if (list->count % 2) memset(list->rows + list->count * (width + SPACING), 0, 4 * width);
    return NULL;
}

static void score_list(Heads *scores, const List *list, const Heads *queries) {
    int64_t width = list->cache->data.size[3], count = round_up(list->count, 2);
    memset(scores, 0, count * sizeof *scores);
    add_product(scores, count, list->rows, width + SPACING, 1, queries, width);
}

typedef struct {
    View out, queries;
    View extra;  // or empty
    Paged latents;
    Batch batch;
    double scale;
    View pools;
    int64_t pool_size;  // 0 if every token is seen
    View totals;        // or empty
} AttendLatent;

// The running softmax of one panel of a token's heads.
typedef struct {
    List list;
    int64_t size;  // of a value
    Heads *queries, *sums;
    Heads largest, total;
} Reader;

static Fault absorb_list(Reader *reader) {
    List *list = &reader->list;
    Fault fault = list->count ? widen_list(list) : NULL;
    if (fault || list->count == 0) return fault;
    Heads scores[LISTED];
    score_list(scores, list, reader->queries);
    for (int half = 0; half < 2; half++) {
        Floats largest = reader->largest.half[half], total = splat(0);
        for (int64_t r = 0; r < list->count; r++) largest = larger(scores[r].half[half], largest);
        for (int64_t r = 0; r < list->count; r++)
            total += scores[r].half[half] = exponential(scores[r].half[half] - largest);
        Floats shrink = exponential(reader->largest.half[half] - largest);
        if (any(shrink != 1))
            for (int64_t d = 0; d < reader->size; d++) reader->sums[d].half[half] *= shrink;
        reader->largest.half[half] = largest;
        reader->total.half[half] = multiply_add(reader->total.half[half], shrink, total);
    }
    int64_t stride = list->cache->data.size[3] + SPACING;
    add_product(reader->sums, reader->size, list->rows, 1, stride, scores, list->count);
    list->count = 0;
    return NULL;
}

// Attend to those of tokens [start, stop) that the cache holds.
static Fault visit(Reader *reader, int32_t start, int32_t stop) {
    List *list = &reader->list;
    int32_t last = held_before(list->cache, stop);
    Fault fault = NULL;
    for (int32_t index = held_before(list->cache, start); index < last && !fault; index++) {
        list->indices[list->count++] = index;
        if (list->count == LISTED) fault = absorb_list(reader);
    }
    return fault;
}

static Fault visit_seen(Reader *reader, const AttendLatent *op, int64_t token) {
    int64_t stop = int_at(&op->batch.positions, token, 0) + 1, size = op->pool_size;
    int64_t ended = size ? stop / size : 0;
    for (int64_t b = 0; b < op->pools.size[1]; b++) {
        int64_t pool = int_at(&op->pools, token, b);
        if (pool >= ended) return "a token chose a pool that lies outside its past";
        Fault fault = pool < 0 ? NULL : visit(reader, pool * size, (pool + 1) * size);
        if (fault) return fault;
    }
    return visit(reader, ended * size, stop) ?: absorb_list(reader);
}

static Fault attend_panel(const AttendLatent *op, int64_t token, int64_t first) {
    int64_t seat = int_at(&op->batch.token_seats, token, 0);
    if (seat < 0) return NULL;
    int64_t size = op->queries.size[2], width = op->latents.data.size[3];
    _Alignas(CACHE_LINE) float rows[LISTED * (width + SPACING)];
    _Alignas(CACHE_LINE) Heads queries[width], sums[size];
    transpose_heads(queries, &op->queries, token, first, op->scale);
    transpose_heads(queries + size, &op->extra, token, first, op->scale);
    memset(sums, 0, sizeof sums);
    Reader reader = {{.cache = &op->latents, .seat = seat, .rows = rows},
                     size,
                     queries,
                     sums,
                     .largest = {{splat(-FLT_MAX), splat(-FLT_MAX)}}};
    Fault fault = visit_seen(&reader, op, token);
    if (fault) return fault;

    for (int64_t h = 0; h < min(PANEL, op->out.size[1] - first); h++) {
        float total = ((float *)&reader.total)[h], *out = at(&op->out, token, first + h);
        if (op->totals.size[0])
            *(float *)at(&op->totals, token, first + h) =
                ((float *)&reader.largest)[h] + logf(total);
        float share = total == 0 ? 0 : 1 / total;
        for (int64_t d = 0; d < size; d++) out[d] = ((float *)(sums + d))[h] * share;
    }
    return NULL;
}

// The last tokens see the most, so they go first and threads finish together.
static Fault attend_panels(const void *arguments, int64_t start, int64_t stop) {
    const AttendLatent *op = arguments;
    int64_t panels = divide_up(op->out.size[1], PANEL);
    Fault fault = NULL;
    for (int64_t item = start; item < stop && !fault; item++)
        fault = attend_panel(op, op->out.size[0] - 1 - item / panels, item % panels * PANEL);
    return fault;
}

Fault attend_latent(const AttendLatent *op, int threads) {
    int64_t items = op->out.size[0] * divide_up(op->out.size[1], PANEL);
    int64_t cost = 4 * LISTED * op->out.size[2];
    return check_batch(&op->batch) ?: parallel(attend_panels, op, items, cost, threads);
}

typedef struct {
    Paged pooled, keys, gates;
    View gain, bias;
    double epsilon;
    View offsets;
    Batch batch;
} PoolKeys;

static void layer_norm(const PoolKeys *op, float *x, int64_t size) {
    Floats sums = splat(0), squares = splat(0);
    for (int64_t i = 0; i < size; i += LANES) sums += load(x + i);
    float mean = sum_of(sums) / size;
    for (int64_t i = 0; i < size; i += LANES)
        squares = multiply_add(load(x + i) - mean, load(x + i) - mean, squares);
    float scale = 1 / sqrtf(sum_of(squares) / size + (float)op->epsilon);
    for (int64_t i = 0; i < size; i += LANES)
        save(x + i, multiply_add((load(x + i) - mean) * scale, load(at(&op->gain, i, 0)),
                                 load(at(&op->bias, i, 0))));
}

static Fault write_pool(const PoolKeys *op, int64_t seat, int32_t pool) {
    int64_t members = op->offsets.size[0], size = op->offsets.size[1];
    float key[size], gate[size], largest[size], totals[size], sums[size];
    for (int64_t i = 0; i < size; i++) largest[i] = -FLT_MAX, totals[i] = sums[i] = 0;
    for (int64_t p = 0; p < members; p++) {
        Cached key_row = find_row(&op->keys, seat, 0, pool * members + p);
        Cached gate_row = find_row(&op->gates, seat, 0, pool * members + p);
        if (!key_row.at || !gate_row.at) return NO_SUCH_PAGE;
        read_row(key, op->keys.data.type, key_row, size);
        read_row(gate, op->gates.data.type, gate_row, size);
        layer_norm(op, key, size);
        for (int64_t i = 0; i < size; i += LANES) {
            Floats score = load(gate + i) + load(at(&op->offsets, p, i));
            Floats top = larger(score, load(largest + i));
            Floats shrink = exponential(load(largest + i) - top), weight = exponential(score - top);
            save(largest + i, top);
            save(totals + i, multiply_add(load(totals + i), shrink, weight));
            save(sums + i, multiply_add(load(sums + i), shrink, weight * load(key + i)));
        }
    }
    for (int64_t i = 0; i < size; i += LANES) save(sums + i, load(sums + i) / load(totals + i));
    Cached row = find_row(&op->pooled, seat, 0, pool);
    if (!row.at) return NO_SUCH_PAGE;
    write_row(row, op->pooled.data.type, 1, sums, size);
    return NULL;
}

static Fault pool_tokens(const void *arguments, int64_t start, int64_t stop) {
    const PoolKeys *op = arguments;
    Fault fault = NULL;
    for (int64_t token = start; token < stop && !fault; token++) {
        int64_t seat = int_at(&op->batch.token_seats, token, 0), members = op->offsets.size[0];
        int64_t position = int_at(&op->batch.positions, token, 0);
        if (seat >= 0 && (position + 1) % members == 0)
            fault = write_pool(op, seat, position / members);
    }
    return fault;
}

Fault pool_keys(const PoolKeys *op, int threads) {
    int64_t tokens = op->batch.positions.size[0], cost = 4 * op->offsets.size[1];
    return check_batch(&op->batch) ?: parallel(pool_tokens, op, tokens, cost, threads);
}

typedef struct {
    View out, queries, weights;
    Paged pooled;
    int64_t pool_size;
    Batch batch;
} SelectPools;

// Offer each of the first `ended` pools to the heap. `queries` is scratch, [panels][D].
static Fault rank_pools(const SelectPools *op, int64_t token, int64_t ended, Rank *best,
                        Heads *queries) {
    int64_t heads = op->queries.size[1], width = op->queries.size[2];
    for (int64_t first = 0; first < heads; first += PANEL)
        transpose_heads(queries + first / PANEL * width, &op->queries, token, first, 1);
    _Alignas(CACHE_LINE) float rows[LISTED * (width + SPACING)];
    List list = {&op->pooled, int_at(&op->batch.token_seats, token, 0), .rows = rows};
    for (int64_t base = 0; base < ended; base += LISTED) {
        list.count = min(LISTED, ended - base);
        for (int64_t r = 0; r < list.count; r++) list.indices[r] = base + r;
        Fault fault = widen_list(&list);
        if (fault) return fault;
        Floats sums[LISTED] = {0};
        Heads matches[LISTED];
        for (int64_t h = 0; h < heads; h += LANES) {
            if (h % PANEL == 0) score_list(matches, &list, queries + h / PANEL * width);
            Floats weights = load_some(at(&op->weights, token, h), heads - h, 0);
            for (int64_t r = 0; r < list.count; r++) {
                Floats match = larger(splat(0), matches[r].half[h / LANES % 2]);
                sums[r] = multiply_add(weights, match, sums[r]);
            }
        }
        for (int64_t r = 0; r < list.count; r++)
            offer(best, op->out.size[1], rank_of(sum_of(sums[r]), base + r));
    }
    return NULL;
}

static int by_index(const void *a, const void *b) {
    return index_of(*(const Rank *)a) - index_of(*(const Rank *)b);
}

static Fault select_for_token(const SelectPools *op, int64_t token, Rank *best, Heads *queries) {
    int64_t count = op->out.size[1], position = int_at(&op->batch.positions, token, 0);
    bool padding = int_at(&op->batch.token_seats, token, 0) < 0;
    int64_t ended = padding ? 0 : (position + 1) / op->pool_size;
    if (ended <= count) {
        for (int64_t b = 0; b < count; b++) *(int32_t *)at(&op->out, token, b) = b < ended ? b : -1;
        return NULL;
    }
    memset(best, 0, count * sizeof *best);
    Fault fault = rank_pools(op, token, ended, best, queries);
    if (fault) return fault;
    qsort(best, count, sizeof *best, by_index);
    for (int64_t b = 0; b < count; b++) *(int32_t *)at(&op->out, token, b) = index_of(best[b]);
    return NULL;
}

static Fault select_for_tokens(const void *arguments, int64_t start, int64_t stop) {
    const SelectPools *op = arguments;
    int64_t size = divide_up(op->queries.size[1], PANEL) * op->queries.size[2];
    int64_t bytes = size * sizeof(Heads) + op->out.size[1] * sizeof(Rank);
    Heads *queries = aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE));
    Fault fault = queries ? NULL : NO_MEMORY;
    for (int64_t token = start; token < stop && !fault; token++)
        fault = select_for_token(op, token, (Rank *)(queries + size), queries);
    free(queries);
    return fault;
}

Fault select_pools(const SelectPools *op, int threads) {
    int64_t cost = op->out.size[1] * op->queries.size[1] * op->queries.size[2] / PANEL;
    return check_batch(&op->batch)
               ?: parallel(select_for_tokens, op, op->out.size[0], cost, threads);
}
