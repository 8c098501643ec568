// Rows into and out of a cache's element type, and the op that stores them.
#include "cache.h"

#include <math.h>

#include "vector.h"

// As in fp8.py.
#define LARGEST_FLOAT8 448.0f
#define SMALLEST_SCALE 0x1p-100f

Fault check_batch(const Batch *batch) {
    for (int64_t s = 0; s < batch->seats.size[0]; s++) {
        if (int_at(&batch->seats, s, 0) < 0) continue;
        int64_t start = int_at(&batch->starts, s, 0), stop = int_at(&batch->starts, s + 1, 0);
        if (start < 0 || stop <= start || stop > batch->positions.size[0])
            return "a sequence's tokens lie outside the batch";
    }
    // The limit leaves room to count past a position in 32 bits.
    for (int64_t t = 0; t < batch->positions.size[0]; t++)
        if (int_at(&batch->token_seats, t, 0) >= 0 &&
            !within(int_at(&batch->positions, t, 0), 1 << 30))
            return NO_SUCH_PAGE;
    return NULL;
}

INLINE void widen_row(Type type, float *to, Cached row, int64_t size) {
    Floats scale = splat(type == FLOAT8 ? *row.scale : 1);
    for (int64_t i = 0; i < size; i += LANES) {
        Floats x = widen(type, row.at + i * item_size(type));
        save(to + i, type == FLOAT8 ? x * scale : x);
    }
}

void read_row(float *to, Type type, Cached row, int64_t size) {
    WITH_CACHE_TYPE(type, widen_row, to, row, size);
}

// The bits of a finite magnitude in a format with so many bits of exponent and of fraction.
INLINE Words round_magnitude(int exponent, int fraction, Floats size) {
    const uint32_t rebias = 128 - (1 << (exponent - 1)), dropped = 23 - fraction;
    Words bits = (Words)size;
    Words normal = bits - (rebias << 23) + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1);
    // Beside `anchor`, a float32's last place is that of the format's subnormals.
    Floats least_normal = (Floats)((Words){0} + ((rebias + 1) << 23));
    Floats anchor = least_normal * (float)(1 << dropped);
    Words subnormal = (Words)(size + anchor) - (Words)anchor;
    return (Words)choose(size < least_normal, (Floats)subnormal, (Floats)(normal >> dropped));
}

// Round to nearest even. The result is in the low bytes of each word.
INLINE Words narrow(Type type, Floats x) {
    Words bits = (Words)x;
    if (type == FLOAT32) return bits;
    if (type == BFLOAT16) {
        Words rounded = bits + 0x7FFF + (bits >> 16 & 1);
        return (Words)choose(x == x, (Floats)rounded, splat(NAN)) >> 16;
    }
    Floats size = (Floats)(bits & 0x7FFFFFFF);
    if (type == FLOAT8) {
        Words finite = round_magnitude(4, 3, smaller(size, splat(LARGEST_FLOAT8)));
        return finite | ((Words)(x != x) & 0x7F) | (bits >> 24 & 0x80);
    }
    Words finite = round_magnitude(5, 10, size), special = 0x7C00 | ((Words)(x != x) & 0x200);
    return (Words)choose(size < 0x1p16f, (Floats)finite, (Floats)special) | (bits >> 16 & 0x8000);
}

static float find_scale(const float *x, int64_t size) {
    Floats top = splat(0);
    Integers broken = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        Floats value = load_some(x + i, size - i, 0);
        top = larger(larger(value, -value), top);
        broken |= value != value;
    }
    return any(broken) ? NAN : fmaxf(largest_of(top) / LARGEST_FLOAT8, SMALLEST_SCALE);
}

INLINE void save_narrowed(Type type, char *to, Words bits) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    typedef uint8_t Quarters __attribute__((vector_size(LANES)));
    Halves halves = __builtin_convertvector(bits, Halves);
    Quarters quarters = __builtin_convertvector(halves, Quarters);
    const void *from = type == FLOAT32 ? &bits : type == FLOAT8 ? &quarters : (void *)&halves;
    memcpy(to, from, LANES * item_size(type));
}

INLINE void narrow_row(Type type, Cached row, int64_t stride, const float *x, int64_t size) {
    float scale = type == FLOAT8 ? *row.scale = find_scale(x, size) : 1;
    for (int64_t i = 0, item = item_size(type); i < size; i += LANES) {
        Floats values = load_some(x + i, size - i, 0);
        Words bits = narrow(type, type == FLOAT8 ? values / scale : values);
        if (stride == 1 && i + LANES <= size) {
            save_narrowed(type, row.at + i * item, bits);
            continue;
        }
        for (int lane = 0; lane < min(LANES, size - i); lane++) {
            uint32_t value = bits[lane];
            memcpy(row.at + (i + lane) * stride * item, &value, item);
        }
    }
}

void write_row(Cached row, Type type, int64_t stride, const float *x, int64_t size) {
    WITH_CACHE_TYPE(type, narrow_row, row, stride, x, size);
}

typedef struct {
    Paged cache;
    View x;
    Batch batch;
} Store;

static Fault store_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Store *op = arguments;
    const View *data = &op->cache.data;
    for (int64_t token = start; token < stop; token++) {
        int64_t seat = int_at(&op->batch.token_seats, token, 0);
        int32_t position = int_at(&op->batch.positions, token, 0);
        if (seat < 0 || !holds(&op->cache, position)) continue;
        for (int64_t head = 0; head < data->size[1]; head++) {
            Cached row = find_row(&op->cache, seat, head, held_before(&op->cache, position));
            if (!row.at) return NO_SUCH_PAGE;
            write_row(row, data->type, data->stride[3], at(&op->x, token, head), data->size[3]);
        }
    }
    return NULL;
}

Fault store(const Store *op, int threads) {
    int64_t tokens = op->x.size[0], cost = 3 * op->x.size[1] * op->x.size[2];
    return check_batch(&op->batch) ?: parallel(store_tokens, op, tokens, cost, threads);
}
