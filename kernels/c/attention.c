// Paged attention. Prefill and decode are the same code.
//
// A row is one query head of one token. It meets its keys a stretch at a time and keeps a running
// softmax. Stretches begin at fixed positions and every sum runs in order of position, so a row's
// result does not depend on the rows beside it, on where the prompt was cut, or on the page size.
//
// Where a cache is split by token, positions count only the tokens that it holds.
#include <float.h>
#include <math.h>

#include "cache.h"
#include "tile.h"

#define STRETCH 256
// Rows of one KV head that use a stretch while it is in the processor's cache.
#define BLOCK_ROWS (8 * TILE_ROWS)

typedef struct {
    View out, queries;
    Paged keys, values;  // keys are token-minor, values token-major
    Batch batch;
    double scale;
    int64_t window, chunk;
    View sinks, totals;  // either may be empty
} Attend;

typedef struct {
    int32_t start, stop;
} Range;

typedef struct {
    Range seen;     // positions
    float largest;  // score so far
    Floats total;   // of e**(score - largest), lane by lane
} Row;

// Where a stretch lies, strip by strip. A strip is PANEL positions, and never crosses a page.
// Strips that no row sees are NULL.
typedef struct {
    const char *keys[STRETCH / PANEL], *values[STRETCH / PANEL];
    const float *key_scales[STRETCH / PANEL], *value_scales[STRETCH / PANEL];  // of fp8
} Strips;

// One block of the rows that a sequence has for one KV head, which run token by token.
typedef struct {
    Sequence sequence;
    int64_t head, first_row;
    int count;       // may be 0
    Range seen;      // by any row
    int32_t base;    // where its first stretch begins
    Strips opening;  // that stretch
} Block;

// A few rows at one stretch. Ranges count from the start of the stretch.
typedef struct {
    const Attend *op;
    const Strips *strips;
    const Strips *next;    // the block's next stretch
    const Strips *after;   // the next block's first
    const float *queries;  // [rows][key size]
    float *scores;         // [rows][STRETCH]
    float *sums;           // [rows][value size]
} Tile;

INLINE Range overlap(Range a, Range b) {
    return (Range){max(a.start, b.start), min(a.stop, b.stop)};
}
INLINE bool is_empty(Range range) { return range.start >= range.stop; }

// Scores of whole strips. Those of unseen positions may be anything, but each stays in its lane.
INLINE void score(Type type, int rows, const Tile *tile, Range range) {
    const View *keys = &tile->op->keys.data;
    int64_t size = keys->size[3], item = item_size(type);
    for (int strip = range.start / PANEL; strip * PANEL < range.stop; strip++) {
        Floats sums[2 * TILE_ROWS];
        UNROLLED_FOR (int i = 0; i < 2 * rows; i++) sums[i] = splat(0);
        Walk right = {tile->strips->keys[strip], keys->stride[3] * item};
        Walk ahead = {tile->strips->values[strip], PANEL * item};
        accumulate(type, rows, 2, sums, (Factors){tile->queries, size, 1, right, ahead, 0, size});
        UNROLLED_FOR (int r = 0; r < rows; r++)
            save_panel(type, tile->scores + r * STRETCH + strip * PANEL, sums[2 * r],
                       sums[2 * r + 1]);
    }
}

static void rescale(float *scores, const float *const *scales, Range range) {
    for (int i = range.start / LANES * LANES; i < range.stop; i += LANES)
        save(scores + i, load(scores + i) * load(scales[i / PANEL] + i % PANEL));
}

// Turn a row's scores into weights, and shrink its earlier sums to match.
static void soften(Row *row, float *scores, Range range, float *sums, int64_t size) {
    const int run = CHAINS * LANES;
    int first = range.start / run * run, last = round_up(range.stop, run);
    Floats hidden = splat(-INFINITY), top = splat(row->largest);
    for (int i = first; i < range.start; i += LANES)
        save(scores + i, choose(LANE_INDEX + i < range.start, hidden, load(scores + i)));
    for (int i = range.stop / LANES * LANES; i < last; i += LANES)
        save(scores + i, choose(LANE_INDEX + i >= range.stop, hidden, load(scores + i)));
    for (int i = first; i < last; i += LANES) top = larger(load(scores + i), top);

    float largest = largest_of(top);
    Floats total = splat(0), shrink = exponential(splat(row->largest - largest));
    for (float *next = scores + first; next < scores + last; next += run) {
        Floats weights[CHAINS];
        UNROLLED_FOR (int c = 0; c < CHAINS; c++) weights[c] = load(next + c * LANES) - largest;
        exponentials(CHAINS, weights);
        UNROLLED_FOR (int c = 0; c < CHAINS; c++) {
            save(next + c * LANES, weights[c]);
            total += weights[c];
        }
    }
    for (int64_t d = 0; d < size; d += LANES) save(sums + d, load(sums + d) * shrink);
    row->largest = largest;
    row->total = multiply_add(row->total, shrink, total);
}

// Add the weighted values of exactly `range` to `vectors` vectors of each row's sums.
INLINE void weigh_columns(Type type, int rows, int vectors, const Tile *tile, int row, Range range,
                          int64_t column) {
    const View *values = &tile->op->values.data;
    int64_t size = values->size[3], item = item_size(type), step = values->stride[2] * item;
    int64_t key_step = tile->op->keys.data.stride[3] * item;
    float *home = tile->sums + row * size + column;
    Floats sums[2 * TILE_ROWS];
    UNROLLED_FOR (int i = 0; i < rows * vectors; i++)
        sums[i] = load(home + i / vectors * size + i % vectors * LANES);
    for (uint32_t from = range.start, to; from < (uint32_t)range.stop; from = to) {
        uint32_t strip = from / PANEL;
        to = min((strip + 1) * PANEL, range.stop);
        Walk right = {tile->strips->values[strip] + from % PANEL * step + column * item, step};
        // Prefetch the keys that will take this strip's place.
        const char *next = tile->next->keys[strip] ?: tile->after->keys[strip];
        Walk ahead = next ? (Walk){next + column * key_step, key_step} : right;
        const float *weights = tile->scores + row * STRETCH + from;
        accumulate(type, rows, vectors, sums,
                   (Factors){weights, STRETCH, 1, right, ahead, 0, to - from});
    }
    UNROLLED_FOR (int i = 0; i < rows * vectors; i++)
        save(home + i / vectors * size + i % vectors * LANES, sums[i]);
}

static void weigh(const Tile *tile, int row, int rows, Range range) {
    if (is_empty(range)) return;
    const View *values = &tile->op->values.data;
    int64_t column = 0;
    for (; column + PANEL <= values->size[3]; column += PANEL)
        WITH_TILE(WITH_CACHE_TYPE, values->type, rows, weigh_columns, 2, tile, row, range, column);
    if (column < values->size[3])
        for (int r = row; r < row + rows; r++)
            WITH_CACHE_TYPE(values->type, weigh_columns, 1, 1, tile, r, range, column);
}

// Take `count` rows through the stretch that begins at position `base`.
static void advance(const Tile *tile, Row *rows, int count, int32_t base) {
    Range seen[TILE_ROWS];
    for (int r = 0; r < count; r++)
        seen[r] = overlap((Range){rows[r].seen.start - base, rows[r].seen.stop - base},
                          (Range){0, STRETCH});
    // Rows are in order of position.
    Range by_any = {seen[0].start, seen[count - 1].stop};
    Range by_all = {seen[count - 1].start, seen[0].stop};
    if (is_empty(by_any)) return;
    if (is_empty(by_all)) by_all = (Range){STRETCH, STRETCH};

    Type type = tile->op->keys.data.type;
    WITH_TILE(WITH_CACHE_TYPE, type, count, score, tile, by_any);
    int64_t size = tile->op->values.data.size[3];
    for (int r = 0; r < count; r++) {
        if (is_empty(seen[r])) continue;
        float *scores = tile->scores + r * STRETCH;
        if (type == FLOAT8) rescale(scores, tile->strips->key_scales, seen[r]);
        soften(&rows[r], scores, seen[r], tile->sums + r * size, size);
        if (type == FLOAT8) rescale(scores, tile->strips->value_scales, seen[r]);
    }
    // A weight of zero would not hide a NaN, so each row goes alone where the rows differ.
    for (int r = 0; r < count; r++) weigh(tile, r, 1, overlap(seen[r], (Range){0, by_all.start}));
    weigh(tile, 0, count, by_all);
    for (int r = 0; r < count; r++)
        weigh(tile, r, 1, overlap(seen[r], (Range){by_all.stop, STRETCH}));
}

static bool find_strips(Strips *strips, const Attend *op, const Block *block, int32_t base) {
    for (int strip = 0; strip < STRETCH / PANEL; strip++) {
        int32_t position = base + strip * PANEL;
        strips->keys[strip] = strips->values[strip] = NULL;
        if (is_empty(overlap(block->seen, (Range){position, position + PANEL}))) continue;
        Cached key = find_row(&op->keys, block->sequence.seat, block->head, position);
        Cached value = find_row(&op->values, block->sequence.seat, block->head, position);
        if (!key.at || !value.at) return false;
        strips->keys[strip] = key.at, strips->key_scales[strip] = key.scale;
        strips->values[strip] = value.at, strips->value_scales[strip] = value.scale;
    }
    return true;
}

static Range seen_from(const Attend *op, int32_t position) {
    int32_t first = op->window  ? max(0, position - op->window + 1)
                    : op->chunk ? position - position % op->chunk
                                : 0;
    return (Range){first, held_before(&op->keys, position + 1)};
}

INLINE int64_t sharing_of(const Attend *op) { return op->queries.size[1] / op->keys.data.size[1]; }

static void finish(const Attend *op, int64_t token, int64_t head, const Row *row,
                   const float *sums) {
    float sink = op->sinks.size[0] ? float_at(&op->sinks, head, 0) : -INFINITY;
    float largest = fmaxf(row->largest, sink), own = sum_of(row->total);
    if (op->totals.size[0])
        *(float *)at(&op->totals, token, head) =
            largest + logf(own * expf(row->largest - largest) + expf(sink - largest));
    float total = is_empty(row->seen) ? 1 : own + expf(sink - row->largest);
    float *out = at(&op->out, token, head);
    const View *values = &op->values.data;
    int64_t d = 0;
    for (; d + PANEL <= values->size[3]; d += PANEL)
        save_panel(values->type, out + d, load(sums + d) / total, load(sums + d + LANES) / total);
    if (d < values->size[3]) save(out + d, load(sums + d) / total);
}

static Fault attend_block(const Attend *op, const Block *block, const Strips *after) {
    Sequence sequence = block->sequence;
    int64_t head = block->head, first_row = block->first_row, sharing = sharing_of(op);
    int count = block->count;
    if (count == 0) return NULL;
    int64_t key_size = op->keys.data.size[3], value_size = op->values.data.size[3];

    _Alignas(CACHE_LINE) float queries[count * key_size], sums[count * value_size];
    _Alignas(CACHE_LINE) float scores[TILE_ROWS * STRETCH];
    Row rows[BLOCK_ROWS];
    memset(sums, 0, sizeof sums);
    for (int r = 0; r < count; r++) {
        int64_t token = (first_row + r) / sharing, own = head * sharing + (first_row + r) % sharing;
        const float *query = at(&op->queries, sequence.start + token, own);
        for (int64_t d = 0; d < key_size; d += LANES)
            save(queries + r * key_size + d, load(query + d) * (float)op->scale);
        rows[r] = (Row){seen_from(op, sequence.position + token), -FLT_MAX, splat(0)};
    }

    Strips strips, next = block->opening;
    for (int32_t base = block->base; base < block->seen.stop; base += STRETCH) {
        strips = next;
        if (!find_strips(&next, op, block, base + STRETCH)) return NO_SUCH_PAGE;
        for (int r = 0; r < count; r += TILE_ROWS) {
            Tile tile = {
                op, &strips, &next, after, queries + r * key_size, scores, sums + r * value_size};
            advance(&tile, rows + r, min(TILE_ROWS, count - r), base);
        }
    }
    for (int r = 0; r < count; r++) {
        int64_t token = (first_row + r) / sharing, own = head * sharing + (first_row + r) % sharing;
        finish(op, sequence.start + token, own, &rows[r], sums + r * value_size);
    }
    return NULL;
}

typedef struct {
    const Attend *op;
    int64_t blocks;  // of the longest sequence
} Plan;

// A head's last blocks see the most, so they go first and threads finish together.
static bool find_block(Block *block, const Plan *plan, int64_t item) {
    const Attend *op = plan->op;
    int64_t sequences = op->batch.seats.size[0], pair = item / plan->blocks;
    int64_t first = (plan->blocks - 1 - item % plan->blocks) * BLOCK_ROWS, sharing = sharing_of(op);
    Sequence sequence = sequence_at(&op->batch, pair % sequences);
    int count = max(0, min(BLOCK_ROWS, sequence.tokens * sharing - first));
    *block = (Block){.sequence = sequence, .head = pair / sequences, .first_row = first};
    if (count == 0) return true;
    block->count = count;
    block->seen = (Range){seen_from(op, sequence.position + first / sharing).start,
                          seen_from(op, sequence.position + (first + count - 1) / sharing).stop};
    block->base = block->seen.start / STRETCH * STRETCH;
    return find_strips(&block->opening, op, block, block->base);
}

// Each block is found one turn early, so that the one before it can prefetch its first keys.
static Fault attend_blocks(const void *arguments, int64_t start, int64_t stop) {
    const Plan *plan = arguments;
    Block blocks[2];
    Fault fault = find_block(&blocks[start % 2], plan, start) ? NULL : NO_SUCH_PAGE;
    for (int64_t item = start; item < stop && !fault; item++) {
        Block *following = &blocks[(item + 1) % 2];
        if (item + 1 == stop)
            *following = (Block){0};
        else if (!find_block(following, plan, item + 1))
            return NO_SUCH_PAGE;
        fault = attend_block(plan->op, &blocks[item % 2], &following->opening);
    }
    return fault;
}

Fault attend(const Attend *op, int threads) {
    Fault fault = check_batch(&op->batch);
    if (fault) return fault;
    int64_t sequences = op->batch.seats.size[0], longest = 0;
    for (int64_t s = 0; s < sequences; s++)
        longest = max(longest, sequence_at(&op->batch, s).tokens);
    Plan plan = {op, divide_up(longest * sharing_of(op), BLOCK_ROWS)};
    int64_t items = sequences * op->keys.data.size[1] * plan.blocks;
    return parallel(attend_blocks, &plan, items, STRETCH * op->keys.data.size[3], threads);
}
