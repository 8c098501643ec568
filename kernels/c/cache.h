// The sequences of a step, and how to find, read and write their rows in the paged cache.
#pragma once

#include "op.h"

#define STRIPE 16  // as in core/layout.py
#define NO_SUCH_PAGE "a request slot, position or page lies outside the cache"

// ForwardBatch and PagedCache mirror the classes in interface/inputs.py.
typedef struct {
    TensorView positions;
    TensorView token_req_slots;
    TensorView query_start_loc;
    TensorView req_slots;
} ForwardBatch;

typedef struct {
    TensorView data;
    TensorView block_table;
    TensorView scales;  // empty unless the data is FLOAT8
    int64_t dcp_rank;
    int64_t dcp_size;
} PagedCache;

typedef struct {
    int64_t req_slot;
    int64_t start;
    int64_t num_tokens;  // padding has no tokens
    int64_t position;    // of the first token
} Sequence;

// Check the bounds of query_start_loc, and of the position of every token that is not padding.
Error check_batch(const ForwardBatch *batch);

INLINE Sequence sequence_at(const ForwardBatch *batch, int64_t index) {
    int64_t req_slot = int_at(&batch->req_slots, index, 0);
    int64_t start = int_at(&batch->query_start_loc, index, 0);
    if (req_slot < 0) return (Sequence){.req_slot = req_slot};
    int64_t num_tokens = int_at(&batch->query_start_loc, index + 1, 0) - start;
    return (Sequence){req_slot, start, num_tokens, int_at(&batch->positions, start, 0)};
}

INLINE bool owns_position(const PagedCache *cache, int32_t position) {
    return position / STRIPE % (int32_t)cache->dcp_size == cache->dcp_rank;
}

// How many of tokens [0, position) this DCP rank holds. For a token that the rank owns, this is the
// index of its row.
INLINE int32_t local_seq_len(const PagedCache *cache, int32_t position) {
    int32_t period = STRIPE * cache->dcp_size;
    int64_t into_last_stripe = position % period - STRIPE * cache->dcp_rank;
    return position / period * STRIPE + min(max(into_last_stripe, 0), STRIPE);
}

// The address of one token's row for one head.
typedef struct {
    char *at;      // NULL if the block table points outside the pool
    float *scale;  // NULL unless the cache is FLOAT8
} CacheRow;

INLINE CacheRow find_row(const PagedCache *cache, int64_t req_slot, int64_t head, int32_t index) {
    const TensorView *data = &cache->data;
    const TensorView *block_table = &cache->block_table;
    int32_t block = index / (int32_t)data->size[2];
    int32_t row = index % (int32_t)data->size[2];
    if (index < 0 || !in_range(req_slot, block_table->size[0]) || block >= block_table->size[1]) {
        return (CacheRow){0};
    }
    int64_t page = int_at(block_table, req_slot, block);
    if (!in_range(page, data->size[0])) return (CacheRow){0};
    return (CacheRow){(char *)at(data, page, head) + row * data->stride[2] * data->item_size,
                      data->type == FLOAT8 ? (float *)at(&cache->scales, page, head) + row : NULL};
}

// Read `size` contiguous values as float32. `size` must be a multiple of 8.
void read_row(float *dst, Type type, CacheRow row, int64_t size);

// Write `size` values that lie `stride` elements apart. They are rounded to nearest even, or for
// FLOAT8 quantised as in fp8.py.
void write_row(CacheRow row, Type type, int64_t stride, const float *x, int64_t size);
