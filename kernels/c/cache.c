// Conversion of rows to and from a cache's element type, and the `store` op.
#include "cache.h"

#include <math.h>

#include "vector.h"

// As in fp8.py.
#define E4M3_MAX 448.0f
#define MIN_SCALE 0x1p-100f

Error check_batch(const ForwardBatch *batch) {
    for (int64_t s = 0; s < batch->req_slots.size[0]; s++) {
        if (int_at(&batch->req_slots, s, 0) < 0) continue;
        int64_t start = int_at(&batch->query_start_loc, s, 0);
        int64_t stop = int_at(&batch->query_start_loc, s + 1, 0);
        if (start < 0 || stop <= start || stop > batch->positions.size[0]) {
            return "a sequence's tokens lie outside the batch";
        }
    }
    // The limit keeps arithmetic on positions from overflowing 32 bits.
    for (int64_t t = 0; t < batch->positions.size[0]; t++) {
        if (int_at(&batch->token_req_slots, t, 0) >= 0 &&
            !in_range(int_at(&batch->positions, t, 0), 1 << 30)) {
            return NO_SUCH_PAGE;
        }
    }
    return NULL;
}

INLINE void widen_row(Type type, float *dst, CacheRow row, int64_t size) {
    FloatVec scale = splat(type == FLOAT8 ? *row.scale : 1);
    for (int64_t i = 0; i < size; i += LANES) {
        FloatVec x = widen(type, row.at + i * type_size(type));
        vec_store(dst + i, type == FLOAT8 ? x * scale : x);
    }
}

void read_row(float *dst, Type type, CacheRow row, int64_t size) {
    WITH_CACHE_TYPE(type, widen_row, dst, row, size);
}

// Round a finite magnitude to a narrower float format, and return its bits in that format.
INLINE UintVec round_magnitude(int exponent_bits, int fraction_bits, FloatVec magnitude) {
    const uint32_t rebias = 128 - (1 << (exponent_bits - 1));
    const uint32_t dropped = 23 - fraction_bits;
    UintVec bits = (UintVec)magnitude;
    UintVec normal = bits - (rebias << 23) + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1);
    // Adding `anchor` rounds a float32 to the precision of the format's subnormals.
    FloatVec min_normal = (FloatVec)((UintVec){0} + ((rebias + 1) << 23));
    FloatVec anchor = min_normal * (float)(1 << dropped);
    UintVec subnormal = (UintVec)(magnitude + anchor) - (UintVec)anchor;
    return (UintVec)blend(magnitude < min_normal, (FloatVec)subnormal,
                          (FloatVec)(normal >> dropped));
}

// Round to nearest even. The result is in the low bytes of each word.
INLINE UintVec narrow(Type type, FloatVec x) {
    UintVec bits = (UintVec)x;
    if (type == FLOAT32) return bits;
    if (type == BFLOAT16) {
        UintVec rounded = bits + 0x7FFF + (bits >> 16 & 1);
        return (UintVec)blend(x == x, (FloatVec)rounded, splat(NAN)) >> 16;
    }
    FloatVec magnitude = (FloatVec)(bits & 0x7FFFFFFF);
    if (type == FLOAT8) {
        UintVec finite = round_magnitude(4, 3, vec_min(magnitude, splat(E4M3_MAX)));
        return finite | ((UintVec)(x != x) & 0x7F) | (bits >> 24 & 0x80);
    }
    UintVec finite = round_magnitude(5, 10, magnitude);
    UintVec special = 0x7C00 | ((UintVec)(x != x) & 0x200);
    return (UintVec)blend(magnitude < 0x1p16f, (FloatVec)finite, (FloatVec)special) |
           (bits >> 16 & 0x8000);
}

static float compute_fp8_scale(const float *x, int64_t size) {
    FloatVec max_abs = splat(0);
    IntVec has_nan = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        FloatVec value = load_partial(x + i, size - i, 0);
        max_abs = vec_max(vec_max(value, -value), max_abs);
        has_nan |= value != value;
    }
    return any_lane(has_nan) ? NAN : fmaxf(reduce_max(max_abs) / E4M3_MAX, MIN_SCALE);
}

INLINE void store_narrowed(Type type, char *dst, UintVec bits) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    typedef uint8_t Quarters __attribute__((vector_size(LANES)));
    Halves halves = __builtin_convertvector(bits, Halves);
    Quarters quarters = __builtin_convertvector(halves, Quarters);
    const void *src = &halves;
    if (type == FLOAT32) {
        src = &bits;
    }
    if (type == FLOAT8) {
        src = &quarters;
    }
    memcpy(dst, src, LANES * type_size(type));
}

INLINE void narrow_row(Type type, CacheRow row, int64_t stride, const float *x, int64_t size) {
    float scale = 1;
    if (type == FLOAT8) {
        scale = compute_fp8_scale(x, size);
        *row.scale = scale;
    }
    int64_t item_size = type_size(type);
    for (int64_t i = 0; i < size; i += LANES) {
        FloatVec values = load_partial(x + i, size - i, 0);
        UintVec bits = narrow(type, type == FLOAT8 ? values / scale : values);
        if (stride == 1 && i + LANES <= size) {
            store_narrowed(type, row.at + i * item_size, bits);
            continue;
        }
        for (int lane = 0; lane < min(LANES, size - i); lane++) {
            uint32_t value = bits[lane];
            memcpy(row.at + (i + lane) * stride * item_size, &value, item_size);
        }
    }
}

void write_row(CacheRow row, Type type, int64_t stride, const float *x, int64_t size) {
    WITH_CACHE_TYPE(type, narrow_row, row, stride, x, size);
}

typedef struct {
    PagedCache cache;
    TensorView x;
    ForwardBatch batch;
} Store;

static Error store_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Store *op = arguments;
    const TensorView *data = &op->cache.data;
    for (int64_t token = start; token < stop; token++) {
        int64_t req_slot = int_at(&op->batch.token_req_slots, token, 0);
        int32_t position = int_at(&op->batch.positions, token, 0);
        if (req_slot < 0 || !owns_position(&op->cache, position)) continue;
        for (int64_t head = 0; head < data->size[1]; head++) {
            CacheRow row =
                find_row(&op->cache, req_slot, head, local_seq_len(&op->cache, position));
            if (!row.at) return NO_SUCH_PAGE;
            write_row(row, data->type, data->stride[3], at(&op->x, token, head), data->size[3]);
        }
    }
    return NULL;
}

Error store(const Store *op, int num_threads) {
    int64_t num_tokens = op->x.size[0];
    int64_t cost = 3 * op->x.size[1] * op->x.size[2];
    return check_batch(&op->batch) ?: parallel_for(store_tokens, op, num_tokens, cost, num_threads);
}
