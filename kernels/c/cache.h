// A step's sequences, and how their cached rows are found, read and written.
#pragma once

#include "op.h"

#define STRIPE 16  // as in core/parallel.py
#define NO_SUCH_PAGE "a seat, position or page lies outside the cache"

// Both are as in interface.py.
typedef struct {
    View positions, token_seats, starts, seats;
} Batch;

typedef struct {
    View data, table;
    View scales;  // empty unless the data is FLOAT8
    int64_t hand, hands;
} Paged;

typedef struct {
    int64_t seat, start, tokens;  // padding has no tokens
    int64_t position;             // of the first
} Sequence;

// Vouches for the starts, and for the positions of all tokens but padding.
Fault check_batch(const Batch *batch);

INLINE Sequence sequence_at(const Batch *batch, int64_t index) {
    int64_t seat = int_at(&batch->seats, index, 0), start = int_at(&batch->starts, index, 0);
    if (seat < 0) return (Sequence){.seat = seat};
    int64_t tokens = int_at(&batch->starts, index + 1, 0) - start;
    return (Sequence){seat, start, tokens, int_at(&batch->positions, start, 0)};
}

INLINE bool holds(const Paged *cache, int32_t position) {
    return position / STRIPE % (int32_t)cache->hands == cache->hand;
}

// How many of tokens [0, position) the cache holds. For one that it holds, this is its row.
INLINE int32_t held_before(const Paged *cache, int32_t position) {
    int32_t round = STRIPE * cache->hands;
    return position / round * STRIPE + min(max(position % round - STRIPE * cache->hand, 0), STRIPE);
}

// One head's row.
typedef struct {
    char *at;      // NULL if the table leads out of the pool
    float *scale;  // NULL unless it is FLOAT8
} Cached;

INLINE Cached find_row(const Paged *cache, int64_t seat, int64_t head, int32_t index) {
    const View *data = &cache->data, *table = &cache->table;
    int32_t block = index / (int32_t)data->size[2], row = index % (int32_t)data->size[2];
    if (index < 0 || !within(seat, table->size[0]) || block >= table->size[1]) return (Cached){0};
    int64_t page = int_at(table, seat, block);
    if (!within(page, data->size[0])) return (Cached){0};
    return (Cached){(char *)at(data, page, head) + row * data->stride[2] * data->item,
                    data->type == FLOAT8 ? (float *)at(&cache->scales, page, head) + row : NULL};
}

// Read `size` contiguous values, a multiple of 8.
void read_row(float *to, Type type, Cached row, int64_t size);

// Write `size` values `stride` items apart, rounding to nearest even, or as fp8.py does.
void write_row(Cached row, Type type, int64_t stride, const float *x, int64_t size);
