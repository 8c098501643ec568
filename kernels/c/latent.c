// Ops in which many heads share one cached row: latent attention (MLA), and the indexer that
// chooses the rows for sparse attention.
//
// Vector lanes hold heads. Each token works alone through its rows, which are widened to float32 a
// list at a time. So rows may lie anywhere, the cost is proportional to their number, and the
// result depends on nothing else in the step.
#include <float.h>
#include <stdlib.h>

#include "cache.h"
#include "tile.h"
#include "topk.h"

#define MAX_LIST_ROWS (8 * TILE_ROWS)
// Widened rows are padded by this many floats, so that they do not evict each other from the cache.
#define ROW_PADDING 16

// One float for each of a panel's heads.
typedef struct {
    FloatVec half[2];
} HeadPanel;

// sums[rows] += left[rows][depth] @ right[depth]
INLINE void add_tile(int rows, HeadPanel *sums, Operands operands) {
    FloatVec registers[2 * TILE_ROWS];
    UNROLLED_FOR (int i = 0; i < 2 * rows; i++) {
        registers[i] = sums[i / 2].half[i % 2];
    }
    accumulate(FLOAT32, rows, 2, registers, operands);
    UNROLLED_FOR (int i = 0; i < 2 * rows; i++) {
        sums[i / 2].half[i % 2] = registers[i];
    }
}

// Like `add_tile`, for any even number of rows.
static void add_product(HeadPanel *sums, int64_t rows, const float *left, int64_t stride,
                        int64_t step, const HeadPanel *right, int64_t depth) {
    StridedPtr right_ptr = {(const char *)right, sizeof *right};
    int64_t r = 0;
    for (; r + TILE_ROWS <= rows; r += TILE_ROWS) {
        add_tile(TILE_ROWS, sums + r,
                 (Operands){left + r * stride, stride, step, right_ptr, right_ptr, 0, depth});
    }
    for (; r < rows; r += 2) {
        add_tile(2, sums + r,
                 (Operands){left + r * stride, stride, step, right_ptr, right_ptr, 0, depth});
    }
}

// dst[D] = x[token, first : first + PANEL].T * scale, with zeros for heads that x lacks.
static void transpose_heads(HeadPanel *dst, const TensorView *x, int64_t token, int64_t first,
                            float scale) {
    memset(dst, 0, x->size[2] * sizeof *dst);
    for (int64_t h = 0; h < min(PANEL, x->size[1] - first); h++) {
        const float *src = at(x, token, first + h);
        for (int64_t d = 0; d < x->size[2]; d++) {
            ((float *)(dst + d))[h] = src[d] * scale;
        }
    }
}

// Up to MAX_LIST_ROWS cached rows of one request.
typedef struct {
    const PagedCache *cache;
    int64_t req_slot;
    int64_t count;
    float *rows;  // [MAX_LIST_ROWS][width + ROW_PADDING]
    int32_t indices[MAX_LIST_ROWS];
} RowList;

static Error widen_list(const RowList *list) {
    const TensorView *data = &list->cache->data;
    int64_t width = data->size[3];
    CacheRow next = find_row(list->cache, list->req_slot, 0, list->indices[0]);
    for (int64_t r = 0; r < list->count; r++) {
        CacheRow row = next;
        if (!row.at) return NO_SUCH_PAGE;
        if (r + 1 < list->count) {
            next = find_row(list->cache, list->req_slot, 0, list->indices[r + 1]);
        }
        for (int64_t i = 0; i < width * data->item_size; i += CACHE_LINE) {
            __builtin_prefetch(next.at + i);
        }
        read_row(list->rows + r * (width + ROW_PADDING), data->type, row, width);
    }
    if (list->count % 2) {
        memset(list->rows + list->count * (width + ROW_PADDING), 0, 4 * width);
    }
    return NULL;
}

static void score_list(HeadPanel *scores, const RowList *list, const HeadPanel *queries) {
    int64_t width = list->cache->data.size[3];
    int64_t count = round_up(list->count, 2);
    memset(scores, 0, count * sizeof *scores);
    add_product(scores, count, list->rows, width + ROW_PADDING, 1, queries, width);
}

typedef struct {
    TensorView out;
    TensorView queries;
    TensorView rope_queries;  // or empty
    PagedCache latents;
    ForwardBatch batch;
    double scale;
    TensorView pools;
    int64_t pool_size;  // 0 for dense attention
    TensorView lse;     // or empty
} AttendLatent;

// The online softmax of one panel of a token's heads.
typedef struct {
    RowList list;
    int64_t size;  // of a value
    HeadPanel *queries;
    HeadPanel *sums;
    HeadPanel max_score;
    HeadPanel sum_exp;
} SoftmaxState;

static Error attend_list(SoftmaxState *state) {
    RowList *list = &state->list;
    Error error = list->count ? widen_list(list) : NULL;
    if (error || list->count == 0) return error;
    HeadPanel scores[MAX_LIST_ROWS];
    score_list(scores, list, state->queries);
    for (int half = 0; half < 2; half++) {
        FloatVec max_score = state->max_score.half[half];
        FloatVec sum_exp = splat(0);
        for (int64_t r = 0; r < list->count; r++) {
            max_score = vec_max(scores[r].half[half], max_score);
        }
        for (int64_t r = 0; r < list->count; r++) {
            scores[r].half[half] = vec_exp(scores[r].half[half] - max_score);
            sum_exp += scores[r].half[half];
        }
        FloatVec correction = vec_exp(state->max_score.half[half] - max_score);
        if (any_lane(correction != 1)) {
            for (int64_t d = 0; d < state->size; d++) {
                state->sums[d].half[half] *= correction;
            }
        }
        state->max_score.half[half] = max_score;
        state->sum_exp.half[half] = fmadd(state->sum_exp.half[half], correction, sum_exp);
    }
    int64_t stride = list->cache->data.size[3] + ROW_PADDING;
    add_product(state->sums, state->size, list->rows, 1, stride, scores, list->count);
    list->count = 0;
    return NULL;
}

// Attend to those of tokens [start, stop) that this DCP rank holds.
static Error attend_range(SoftmaxState *state, int32_t start, int32_t stop) {
    RowList *list = &state->list;
    int32_t last = local_seq_len(list->cache, stop);
    Error error = NULL;
    for (int32_t index = local_seq_len(list->cache, start); index < last && !error; index++) {
        list->indices[list->count++] = index;
        if (list->count == MAX_LIST_ROWS) {
            error = attend_list(state);
        }
    }
    return error;
}

static Error attend_visible(SoftmaxState *state, const AttendLatent *op, int64_t token) {
    int64_t stop = int_at(&op->batch.positions, token, 0) + 1;
    int64_t size = op->pool_size;
    int64_t num_complete_pools = size ? stop / size : 0;
    for (int64_t b = 0; b < op->pools.size[1]; b++) {
        int64_t pool = int_at(&op->pools, token, b);
        if (pool >= num_complete_pools) return "a token chose a pool that lies outside its past";
        Error error = pool < 0 ? NULL : attend_range(state, pool * size, (pool + 1) * size);
        if (error) return error;
    }
    return attend_range(state, num_complete_pools * size, stop) ?: attend_list(state);
}

static Error attend_panel(const AttendLatent *op, int64_t token, int64_t first) {
    int64_t req_slot = int_at(&op->batch.token_req_slots, token, 0);
    if (req_slot < 0) return NULL;
    int64_t size = op->queries.size[2];
    int64_t width = op->latents.data.size[3];
    _Alignas(CACHE_LINE) float rows[MAX_LIST_ROWS * (width + ROW_PADDING)];
    _Alignas(CACHE_LINE) HeadPanel queries[width];
    _Alignas(CACHE_LINE) HeadPanel sums[size];
    transpose_heads(queries, &op->queries, token, first, op->scale);
    transpose_heads(queries + size, &op->rope_queries, token, first, op->scale);
    memset(sums, 0, sizeof sums);
    SoftmaxState state = {
        .list = {.cache = &op->latents, .req_slot = req_slot, .rows = rows},
        .size = size,
        .queries = queries,
        .sums = sums,
        .max_score = {{splat(-FLT_MAX), splat(-FLT_MAX)}},
    };
    Error error = attend_visible(&state, op, token);
    if (error) return error;

    for (int64_t h = 0; h < min(PANEL, op->out.size[1] - first); h++) {
        float sum_exp = ((float *)&state.sum_exp)[h];
        float *out = at(&op->out, token, first + h);
        if (op->lse.size[0]) {
            *(float *)at(&op->lse, token, first + h) =
                ((float *)&state.max_score)[h] + logf(sum_exp);
        }
        float inverse_sum = sum_exp == 0 ? 0 : 1 / sum_exp;
        for (int64_t d = 0; d < size; d++) {
            out[d] = ((float *)(sums + d))[h] * inverse_sum;
        }
    }
    return NULL;
}

// The last tokens see the most rows, so they go first, which lets the threads finish together.
static Error attend_panels(const void *arguments, int64_t start, int64_t stop) {
    const AttendLatent *op = arguments;
    int64_t panels = ceil_div(op->out.size[1], PANEL);
    Error error = NULL;
    for (int64_t item = start; item < stop && !error; item++) {
        error = attend_panel(op, op->out.size[0] - 1 - item / panels, item % panels * PANEL);
    }
    return error;
}

Error attend_latent(const AttendLatent *op, int num_threads) {
    int64_t items = op->out.size[0] * ceil_div(op->out.size[1], PANEL);
    int64_t cost = 4 * MAX_LIST_ROWS * op->out.size[2];
    return check_batch(&op->batch) ?: parallel_for(attend_panels, op, items, cost, num_threads);
}

typedef struct {
    PagedCache pooled;
    PagedCache keys;
    PagedCache gates;
    TensorView gain;
    TensorView bias;
    double epsilon;
    TensorView offsets;
    ForwardBatch batch;
} PoolKeys;

static void layer_norm(const PoolKeys *op, float *x, int64_t size) {
    FloatVec sums = splat(0);
    FloatVec squares = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        sums += vec_load(x + i);
    }
    float mean = reduce_sum(sums) / size;
    for (int64_t i = 0; i < size; i += LANES) {
        squares = fmadd(vec_load(x + i) - mean, vec_load(x + i) - mean, squares);
    }
    float scale = 1 / sqrtf(reduce_sum(squares) / size + (float)op->epsilon);
    for (int64_t i = 0; i < size; i += LANES) {
        vec_store(x + i, fmadd((vec_load(x + i) - mean) * scale, vec_load(at(&op->gain, i, 0)),
                               vec_load(at(&op->bias, i, 0))));
    }
}

static Error write_pool(const PoolKeys *op, int64_t req_slot, int32_t pool) {
    int64_t pool_size = op->offsets.size[0];
    int64_t size = op->offsets.size[1];
    float key[size];
    float gate[size];
    float max_score[size];
    float sum_exp[size];
    float sums[size];
    for (int64_t i = 0; i < size; i++) {
        max_score[i] = -FLT_MAX;
        sums[i] = 0;
        sum_exp[i] = 0;
    }
    for (int64_t p = 0; p < pool_size; p++) {
        CacheRow key_row = find_row(&op->keys, req_slot, 0, pool * pool_size + p);
        CacheRow gate_row = find_row(&op->gates, req_slot, 0, pool * pool_size + p);
        if (!key_row.at || !gate_row.at) return NO_SUCH_PAGE;
        read_row(key, op->keys.data.type, key_row, size);
        read_row(gate, op->gates.data.type, gate_row, size);
        layer_norm(op, key, size);
        for (int64_t i = 0; i < size; i += LANES) {
            FloatVec score = vec_load(gate + i) + vec_load(at(&op->offsets, p, i));
            FloatVec new_max = vec_max(score, vec_load(max_score + i));
            FloatVec correction = vec_exp(vec_load(max_score + i) - new_max);
            FloatVec weight = vec_exp(score - new_max);
            vec_store(max_score + i, new_max);
            vec_store(sum_exp + i, fmadd(vec_load(sum_exp + i), correction, weight));
            vec_store(sums + i, fmadd(vec_load(sums + i), correction, weight * vec_load(key + i)));
        }
    }
    for (int64_t i = 0; i < size; i += LANES) {
        vec_store(sums + i, vec_load(sums + i) / vec_load(sum_exp + i));
    }
    CacheRow row = find_row(&op->pooled, req_slot, 0, pool);
    if (!row.at) return NO_SUCH_PAGE;
    write_row(row, op->pooled.data.type, 1, sums, size);
    return NULL;
}

static Error pool_tokens(const void *arguments, int64_t start, int64_t stop) {
    const PoolKeys *op = arguments;
    Error error = NULL;
    for (int64_t token = start; token < stop && !error; token++) {
        int64_t req_slot = int_at(&op->batch.token_req_slots, token, 0);
        int64_t pool_size = op->offsets.size[0];
        int64_t position = int_at(&op->batch.positions, token, 0);
        if (req_slot >= 0 && (position + 1) % pool_size == 0) {
            error = write_pool(op, req_slot, position / pool_size);
        }
    }
    return error;
}

Error pool_keys(const PoolKeys *op, int num_threads) {
    int64_t num_tokens = op->batch.positions.size[0];
    int64_t cost = 4 * op->offsets.size[1];
    return check_batch(&op->batch) ?: parallel_for(pool_tokens, op, num_tokens, cost, num_threads);
}

typedef struct {
    TensorView out;
    TensorView queries;
    TensorView weights;
    PagedCache pooled;
    int64_t pool_size;
    ForwardBatch batch;
} SelectPools;

// Score each complete pool and offer it to the heap. `queries` is scratch memory, [panels][D].
static Error score_pools(const SelectPools *op, int64_t token, int64_t num_complete_pools,
                         SortKey *heap, HeadPanel *queries) {
    int64_t heads = op->queries.size[1];
    int64_t width = op->queries.size[2];
    for (int64_t first = 0; first < heads; first += PANEL) {
        transpose_heads(queries + first / PANEL * width, &op->queries, token, first, 1);
    }
    _Alignas(CACHE_LINE) float rows[MAX_LIST_ROWS * (width + ROW_PADDING)];
    RowList list = {&op->pooled, int_at(&op->batch.token_req_slots, token, 0), .rows = rows};
    for (int64_t base = 0; base < num_complete_pools; base += MAX_LIST_ROWS) {
        list.count = min(MAX_LIST_ROWS, num_complete_pools - base);
        for (int64_t r = 0; r < list.count; r++) {
            list.indices[r] = base + r;
        }
        Error error = widen_list(&list);
        if (error) return error;
        FloatVec sums[MAX_LIST_ROWS] = {0};
        HeadPanel matches[MAX_LIST_ROWS];
        for (int64_t h = 0; h < heads; h += LANES) {
            if (h % PANEL == 0) {
                score_list(matches, &list, queries + h / PANEL * width);
            }
            FloatVec weights = load_partial(at(&op->weights, token, h), heads - h, 0);
            for (int64_t r = 0; r < list.count; r++) {
                FloatVec match = vec_max(splat(0), matches[r].half[h / LANES % 2]);
                sums[r] = fmadd(weights, match, sums[r]);
            }
        }
        for (int64_t r = 0; r < list.count; r++) {
            heap_offer(heap, op->out.size[1], make_sort_key(reduce_sum(sums[r]), base + r));
        }
    }
    return NULL;
}

static int compare_by_index(const void *a, const void *b) {
    return index_of(*(const SortKey *)a) - index_of(*(const SortKey *)b);
}

static Error select_for_token(const SelectPools *op, int64_t token, SortKey *heap,
                              HeadPanel *queries) {
    int64_t count = op->out.size[1];
    int64_t position = int_at(&op->batch.positions, token, 0);
    bool padding = int_at(&op->batch.token_req_slots, token, 0) < 0;
    int64_t num_complete_pools = padding ? 0 : (position + 1) / op->pool_size;
    if (num_complete_pools <= count) {
        for (int64_t b = 0; b < count; b++) {
            *(int32_t *)at(&op->out, token, b) = b < num_complete_pools ? b : -1;
        }
        return NULL;
    }
    memset(heap, 0, count * sizeof *heap);
    Error error = score_pools(op, token, num_complete_pools, heap, queries);
    if (error) return error;
    qsort(heap, count, sizeof *heap, compare_by_index);
    for (int64_t b = 0; b < count; b++) {
        *(int32_t *)at(&op->out, token, b) = index_of(heap[b]);
    }
    return NULL;
}

static Error select_for_tokens(const void *arguments, int64_t start, int64_t stop) {
    const SelectPools *op = arguments;
    int64_t size = ceil_div(op->queries.size[1], PANEL) * op->queries.size[2];
    int64_t bytes = size * sizeof(HeadPanel) + op->out.size[1] * sizeof(SortKey);
    HeadPanel *queries = aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE));
    Error error = queries ? NULL : NO_MEMORY;
    for (int64_t token = start; token < stop && !error; token++) {
        error = select_for_token(op, token, (SortKey *)(queries + size), queries);
    }
    free(queries);
    return error;
}

Error select_pools(const SelectPools *op, int num_threads) {
    int64_t cost = op->out.size[1] * op->queries.size[1] * op->queries.size[2] / PANEL;
    return check_batch(&op->batch)
               ?: parallel_for(select_for_tokens, op, op->out.size[0], cost, num_threads);
}
