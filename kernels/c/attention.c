// Paged attention, with the same code for prefill and decode.
//
// A row is one query head of one token. It visits its keys one KV tile at a time and keeps an
// online softmax. KV tiles begin at fixed positions and every sum runs in order of position. So a
// row's result does not depend on the other rows, on how the prompt was chunked, or on the page
// size.
//
// Under DCP, positions count only the tokens that this rank holds.
#include <float.h>
#include <math.h>

#include "cache.h"
#include "tile.h"

#define KV_TILE 256
// This many rows of one KV head share a KV tile while it is in the CPU cache.
#define BLOCK_ROWS (8 * TILE_ROWS)

typedef struct {
    TensorView out;
    TensorView queries;
    PagedCache keys;    // token-minor
    PagedCache values;  // token-major
    ForwardBatch batch;
    double scale;
    int64_t window;
    int64_t chunk;
    TensorView sinks;  // or empty
    TensorView lse;    // or empty
    // Empty if attention is causal.
    TensorView visible_ends;
} Attend;

typedef struct {
    int32_t start;
    int32_t stop;
} Range;

typedef struct {
    Range visible;     // positions
    float max_score;   // so far
    FloatVec sum_exp;  // of e**(score - max_score), lane by lane
} RowState;

// The addresses of a KV tile, strip by strip. A strip is PANEL positions, and never crosses a page.
// Strips that no row sees are NULL.
typedef struct {
    const char *keys[KV_TILE / PANEL];
    const char *values[KV_TILE / PANEL];
    const float *key_scales[KV_TILE / PANEL];    // fp8 only
    const float *value_scales[KV_TILE / PANEL];  // fp8 only
} Strips;

// Up to BLOCK_ROWS rows of one sequence and one KV head, ordered by token.
typedef struct {
    Sequence sequence;
    int64_t head;
    int64_t first_row;
    int count;            // may be 0
    Range visible;        // by any row
    int32_t base;         // the position at which its first KV tile begins
    Strips first_strips;  // of that KV tile
} QueryBlock;

// Up to TILE_ROWS rows against one KV tile. Ranges count from the start of the KV tile.
typedef struct {
    const Attend *op;
    const Strips *strips;
    const Strips *next;        // this block's next KV tile
    const Strips *next_block;  // the next block's first KV tile
    const float *queries;      // [rows][key size]
    float *scores;             // [rows][KV_TILE]
    float *sums;               // [rows][value size]
} Tile;

INLINE Range intersect(Range a, Range b) {
    return (Range){max(a.start, b.start), min(a.stop, b.stop)};
}

INLINE bool is_empty(Range range) {
    return range.start >= range.stop;
}

// Compute the scores of whole strips. Masked positions may get any value, which stays in its own
// lane.
INLINE void compute_scores(Type type, int rows, const Tile *tile, Range range) {
    const TensorView *keys = &tile->op->keys.data;
    int64_t size = keys->size[3];
    int64_t item_size = type_size(type);
    for (int strip = range.start / PANEL; strip * PANEL < range.stop; strip++) {
        FloatVec sums[2 * TILE_ROWS];
        UNROLLED_FOR (int i = 0; i < 2 * rows; i++) {
            sums[i] = splat(0);
        }
        StridedPtr right = {tile->strips->keys[strip], keys->stride[3] * item_size};
        StridedPtr prefetch = {tile->strips->values[strip], PANEL * item_size};
        accumulate(type, rows, 2, sums,
                   (Operands){tile->queries, size, 1, right, prefetch, 0, size});
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            store_panel(type, tile->scores + r * KV_TILE + strip * PANEL, sums[2 * r],
                        sums[2 * r + 1]);
        }
    }
}

static void apply_fp8_scales(float *scores, const float *const *scales, Range range) {
    for (int i = range.start / LANES * LANES; i < range.stop; i += LANES) {
        vec_store(scores + i, vec_load(scores + i) * vec_load(scales[i / PANEL] + i % PANEL));
    }
}

// Turn a row's scores into softmax weights, and rescale its earlier sums to the new maximum.
static void update_softmax(RowState *row, float *scores, Range range, float *sums, int64_t size) {
    const int run = EXP_CHAINS * LANES;
    int first = range.start / run * run;
    int last = round_up(range.stop, run);
    FloatVec masked = splat(-INFINITY);
    FloatVec max_scores = splat(row->max_score);
    for (int i = first; i < range.start; i += LANES) {
        vec_store(scores + i, blend(LANE_INDEX + i < range.start, masked, vec_load(scores + i)));
    }
    for (int i = range.stop / LANES * LANES; i < last; i += LANES) {
        vec_store(scores + i, blend(LANE_INDEX + i >= range.stop, masked, vec_load(scores + i)));
    }
    for (int i = first; i < last; i += LANES) {
        max_scores = vec_max(vec_load(scores + i), max_scores);
    }

    float max_score = reduce_max(max_scores);
    FloatVec sum_exp = splat(0);
    FloatVec correction = vec_exp(splat(row->max_score - max_score));
    for (float *next = scores + first; next < scores + last; next += run) {
        FloatVec weights[EXP_CHAINS];
        UNROLLED_FOR (int c = 0; c < EXP_CHAINS; c++) {
            weights[c] = vec_load(next + c * LANES) - max_score;
        }
        vec_exp_many(EXP_CHAINS, weights);
        UNROLLED_FOR (int c = 0; c < EXP_CHAINS; c++) {
            vec_store(next + c * LANES, weights[c]);
            sum_exp += weights[c];
        }
    }
    for (int64_t d = 0; d < size; d += LANES) {
        vec_store(sums + d, vec_load(sums + d) * correction);
    }
    row->max_score = max_score;
    row->sum_exp = fmadd(row->sum_exp, correction, sum_exp);
}

// Add the weighted values of exactly `range` to `vectors` vectors of each row's sums.
INLINE void accumulate_value_columns(Type type, int rows, int vectors, const Tile *tile, int row,
                                     Range range, int64_t column) {
    const TensorView *values = &tile->op->values.data;
    int64_t size = values->size[3];
    int64_t item_size = type_size(type);
    int64_t step = values->stride[2] * item_size;
    int64_t key_step = tile->op->keys.data.stride[3] * item_size;
    float *row_sums = tile->sums + row * size + column;
    FloatVec sums[2 * TILE_ROWS];
    UNROLLED_FOR (int i = 0; i < rows * vectors; i++) {
        sums[i] = vec_load(row_sums + i / vectors * size + i % vectors * LANES);
    }
    for (uint32_t start = range.start, stop; start < (uint32_t)range.stop; start = stop) {
        uint32_t strip = start / PANEL;
        stop = min((strip + 1) * PANEL, range.stop);
        StridedPtr right = {tile->strips->values[strip] + start % PANEL * step + column * item_size,
                            step};
        // Prefetch the keys that will take this strip's place.
        const char *next = tile->next->keys[strip] ?: tile->next_block->keys[strip];
        StridedPtr prefetch = next ? (StridedPtr){next + column * key_step, key_step} : right;
        const float *weights = tile->scores + row * KV_TILE + start;
        accumulate(type, rows, vectors, sums,
                   (Operands){weights, KV_TILE, 1, right, prefetch, 0, stop - start});
    }
    UNROLLED_FOR (int i = 0; i < rows * vectors; i++) {
        vec_store(row_sums + i / vectors * size + i % vectors * LANES, sums[i]);
    }
}

static void accumulate_values(const Tile *tile, int row, int rows, Range range) {
    if (is_empty(range)) return;
    const TensorView *values = &tile->op->values.data;
    int64_t column = 0;
    for (; column + PANEL <= values->size[3]; column += PANEL) {
        WITH_TILE(WITH_CACHE_TYPE, values->type, rows, accumulate_value_columns, 2, tile, row,
                  range, column);
    }
    if (column < values->size[3]) {
        for (int r = row; r < row + rows; r++) {
            WITH_CACHE_TYPE(values->type, accumulate_value_columns, 1, 1, tile, r, range, column);
        }
    }
}

// Attend `count` rows to the KV tile that begins at position `base`.
static void attend_tile(const Tile *tile, RowState *rows, int count, int32_t base) {
    Range visible[TILE_ROWS];
    for (int r = 0; r < count; r++) {
        visible[r] = intersect((Range){rows[r].visible.start - base, rows[r].visible.stop - base},
                               (Range){0, KV_TILE});
    }
    // Rows are in order of position.
    Range seen_by_any = {visible[0].start, visible[count - 1].stop};
    Range seen_by_all = {visible[count - 1].start, visible[0].stop};
    if (is_empty(seen_by_any)) return;
    if (is_empty(seen_by_all)) {
        seen_by_all = (Range){KV_TILE, KV_TILE};
    }

    Type type = tile->op->keys.data.type;
    WITH_TILE(WITH_CACHE_TYPE, type, count, compute_scores, tile, seen_by_any);
    int64_t size = tile->op->values.data.size[3];
    for (int r = 0; r < count; r++) {
        if (is_empty(visible[r])) continue;
        float *scores = tile->scores + r * KV_TILE;
        if (type == FLOAT8) {
            apply_fp8_scales(scores, tile->strips->key_scales, visible[r]);
        }
        update_softmax(&rows[r], scores, visible[r], tile->sums + r * size, size);
        if (type == FLOAT8) {
            apply_fp8_scales(scores, tile->strips->value_scales, visible[r]);
        }
    }
    // A weight of zero would not hide a NaN value, so positions that only some rows see are
    // accumulated one row at a time.
    for (int r = 0; r < count; r++) {
        accumulate_values(tile, r, 1, intersect(visible[r], (Range){0, seen_by_all.start}));
    }
    accumulate_values(tile, 0, count, seen_by_all);
    for (int r = 0; r < count; r++) {
        accumulate_values(tile, r, 1, intersect(visible[r], (Range){seen_by_all.stop, KV_TILE}));
    }
}

static bool find_strips(Strips *strips, const Attend *op, const QueryBlock *block, int32_t base) {
    for (int strip = 0; strip < KV_TILE / PANEL; strip++) {
        int32_t position = base + strip * PANEL;
        strips->keys[strip] = NULL;
        strips->values[strip] = NULL;
        if (is_empty(intersect(block->visible, (Range){position, position + PANEL}))) continue;
        CacheRow key = find_row(&op->keys, block->sequence.req_slot, block->head, position);
        CacheRow value = find_row(&op->values, block->sequence.req_slot, block->head, position);
        if (!key.at || !value.at) return false;
        strips->keys[strip] = key.at;
        strips->key_scales[strip] = key.scale;
        strips->values[strip] = value.at;
        strips->value_scales[strip] = value.scale;
    }
    return true;
}

// The positions that a token sees. `token` counts from the sequence's first one in this step.
static Range visible_range(const Attend *op, Sequence sequence, int64_t token) {
    int32_t position = sequence.position + token;
    int32_t first = 0;
    if (op->window) {
        first = max(0, position - op->window + 1);
    } else if (op->chunk) {
        first = position - position % op->chunk;
    }
    int32_t end = position + 1;
    if (op->visible_ends.size[0]) {
        end = int_at(&op->visible_ends, sequence.start + token, 0);
    }
    return (Range){first, local_seq_len(&op->keys, end)};
}

INLINE int64_t queries_per_kv_head(const Attend *op) {
    return op->queries.size[1] / op->keys.data.size[1];
}

static void write_output(const Attend *op, int64_t token, int64_t head, const RowState *row,
                         const float *sums) {
    float sink = op->sinks.size[0] ? float_at(&op->sinks, head, 0) : -INFINITY;
    float max_score = fmaxf(row->max_score, sink);
    float row_sum_exp = reduce_sum(row->sum_exp);
    if (op->lse.size[0]) {
        *(float *)at(&op->lse, token, head) =
            max_score +
            logf(row_sum_exp * expf(row->max_score - max_score) + expf(sink - max_score));
    }
    float sum_exp = is_empty(row->visible) ? 1 : row_sum_exp + expf(sink - row->max_score);
    float *out = at(&op->out, token, head);
    const TensorView *values = &op->values.data;
    int64_t d = 0;
    for (; d + PANEL <= values->size[3]; d += PANEL) {
        store_panel(values->type, out + d, vec_load(sums + d) / sum_exp,
                    vec_load(sums + d + LANES) / sum_exp);
    }
    if (d < values->size[3]) {
        vec_store(out + d, vec_load(sums + d) / sum_exp);
    }
}

static Error attend_block(const Attend *op, const QueryBlock *block, const Strips *next_block) {
    Sequence sequence = block->sequence;
    int64_t kv_head = block->head;
    int64_t first_row = block->first_row;
    int64_t queries_per_kv = queries_per_kv_head(op);
    int count = block->count;
    if (count == 0) return NULL;
    int64_t key_size = op->keys.data.size[3];
    int64_t value_size = op->values.data.size[3];

    _Alignas(CACHE_LINE) float queries[count * key_size];
    _Alignas(CACHE_LINE) float sums[count * value_size];
    _Alignas(CACHE_LINE) float scores[TILE_ROWS * KV_TILE];
    RowState rows[BLOCK_ROWS];
    memset(sums, 0, sizeof sums);
    for (int r = 0; r < count; r++) {
        int64_t token = (first_row + r) / queries_per_kv;
        int64_t query_head = kv_head * queries_per_kv + (first_row + r) % queries_per_kv;
        const float *query = at(&op->queries, sequence.start + token, query_head);
        for (int64_t d = 0; d < key_size; d += LANES) {
            vec_store(queries + r * key_size + d, vec_load(query + d) * (float)op->scale);
        }
        rows[r] = (RowState){visible_range(op, sequence, token), -FLT_MAX, splat(0)};
    }

    Strips strips;
    Strips next = block->first_strips;
    for (int32_t base = block->base; base < block->visible.stop; base += KV_TILE) {
        strips = next;
        if (!find_strips(&next, op, block, base + KV_TILE)) return NO_SUCH_PAGE;
        for (int r = 0; r < count; r += TILE_ROWS) {
            Tile tile = {
                .op = op,
                .strips = &strips,
                .next = &next,
                .next_block = next_block,
                .queries = queries + r * key_size,
                .scores = scores,
                .sums = sums + r * value_size,
            };
            attend_tile(&tile, rows + r, min(TILE_ROWS, count - r), base);
        }
    }
    for (int r = 0; r < count; r++) {
        int64_t token = (first_row + r) / queries_per_kv;
        int64_t query_head = kv_head * queries_per_kv + (first_row + r) % queries_per_kv;
        write_output(op, sequence.start + token, query_head, &rows[r], sums + r * value_size);
    }
    return NULL;
}

typedef struct {
    const Attend *op;
    int64_t num_blocks;  // of the longest sequence
} AttendPlan;

// Find the block of a work item. A head's last blocks see the most keys, so they go first, which
// lets the threads finish together.
static bool find_block(QueryBlock *block, const AttendPlan *plan, int64_t item) {
    const Attend *op = plan->op;
    int64_t num_seqs = op->batch.req_slots.size[0];
    int64_t head_and_seq = item / plan->num_blocks;
    int64_t first = (plan->num_blocks - 1 - item % plan->num_blocks) * BLOCK_ROWS;
    int64_t queries_per_kv = queries_per_kv_head(op);
    Sequence sequence = sequence_at(&op->batch, head_and_seq % num_seqs);
    int count = max(0, min(BLOCK_ROWS, sequence.num_tokens * queries_per_kv - first));
    *block =
        (QueryBlock){.sequence = sequence, .head = head_and_seq / num_seqs, .first_row = first};
    if (count == 0) return true;
    block->count = count;
    block->visible =
        (Range){visible_range(op, sequence, first / queries_per_kv).start,
                visible_range(op, sequence, (first + count - 1) / queries_per_kv).stop};
    block->base = block->visible.start / KV_TILE * KV_TILE;
    return find_strips(&block->first_strips, op, block, block->base);
}

// Each block is looked up one iteration early, so that the previous block can prefetch its first
// keys.
static Error attend_blocks(const void *arguments, int64_t start, int64_t stop) {
    const AttendPlan *plan = arguments;
    QueryBlock blocks[2];
    Error error = find_block(&blocks[start % 2], plan, start) ? NULL : NO_SUCH_PAGE;
    for (int64_t item = start; item < stop && !error; item++) {
        QueryBlock *next_block = &blocks[(item + 1) % 2];
        if (item + 1 == stop) {
            *next_block = (QueryBlock){0};
        } else if (!find_block(next_block, plan, item + 1)) {
            return NO_SUCH_PAGE;
        }
        error = attend_block(plan->op, &blocks[item % 2], &next_block->first_strips);
    }
    return error;
}

Error attend(const Attend *op, int num_threads) {
    Error error = check_batch(&op->batch);
    if (error) return error;
    int64_t num_seqs = op->batch.req_slots.size[0];
    int64_t max_query_len = 0;
    for (int64_t s = 0; s < num_seqs; s++) {
        max_query_len = max(max_query_len, sequence_at(&op->batch, s).num_tokens);
    }
    AttendPlan plan = {op, ceil_div(max_query_len * queries_per_kv_head(op), BLOCK_ROWS)};
    int64_t items = num_seqs * op->keys.data.size[1] * plan.num_blocks;
    return parallel_for(attend_blocks, &plan, items, KV_TILE * op->keys.data.size[3], num_threads);
}
