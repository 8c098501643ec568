// The inner loop of matmul and attention: a tile of a matrix product, held in registers.
//
// Each sum is one chain of multiply-adds, in order of depth. Lanes hold different columns, never
// parts of one sum, so a result is the same in a tile of any shape.
#pragma once

#include "vector.h"

// Columns that are read together: two vectors.
#define PANEL (2 * LANES)
// Twelve sums, two of the right factor and one of the left fit AVX2's sixteen registers.
#define TILE_ROWS 6

// Memory that is walked by a fixed step per unit of depth.
typedef struct {
    const char *at;
    int64_t step;  // bytes
} Walk;

typedef struct {
    const float *left;               // [rows][depth]
    int64_t left_stride, left_step;  // floats to the next row, and to the next depth
    Walk right;                      // [depth][columns]
    Walk ahead;   // what will be needed soon; only prefetched, so it may point anywhere
    int64_t gap;  // bytes from one panel to the next, in both `right` and `ahead`
    int64_t depth;
} Factors;

// bfloat16 widens most cheaply by zipping with zeros, which deals the columns to the two vectors
// four at a time. Sums keep that order until `save_panel`.
INLINE void widen_panel(Type type, const char *from, Floats *first, Floats *second) {
    if (type == BFLOAT16) {
        *first = zip(2, false, splat(0), load(from)), *second = zip(2, true, splat(0), load(from));
    } else {
        *first = widen(type, from), *second = widen(type, from + LANES * item_size(type));
    }
}

// Write a panel's two vectors of sums in the order of their columns.
INLINE void save_panel(Type type, float *to, Floats first, Floats second) {
    if (type == BFLOAT16) {
        save_pieces((char *)to, 32, first), save_pieces((char *)to + 16, 32, second);
    } else {
        save(to, first), save(to + LANES, second);
    }
}

// Add a panel that is in the order of its columns to two vectors of sums.
INLINE void add_panel(Type type, Floats *sums, const float *from) {
    if (type == BFLOAT16)
        sums[0] += load_pieces((char *)from, 32), sums[1] += load_pieces((char *)from + 16, 32);
    else
        sums[0] += load(from), sums[1] += load(from + LANES);
}

// sums[rows][vectors] += left @ right. The first three arguments must be constants.
INLINE void accumulate(Type type, int rows, int vectors, Floats *sums, Factors f) {
    const char *right = f.right.at, *ahead = f.ahead.at;
    const float *end = f.left + f.depth * f.left_step;
    for (const float *left = f.left; left < end; left += f.left_step) {
        UNROLLED_FOR (int v = 0; v < vectors; v += 2) {
            const char *panel = right + v / 2 * f.gap;
            bool pair = v + 1 < vectors;
            __builtin_prefetch(ahead + v / 2 * f.gap);
            Floats first, second;
            if (pair)
                widen_panel(type, panel, &first, &second);
            else
                first = second = widen(type, panel);
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                Floats x = splat(left[r * f.left_stride]), *sum = &sums[r * vectors + v];
                sum[0] = multiply_add(x, first, sum[0]);
                if (pair) sum[1] = multiply_add(x, second, sum[1]);
            }
        }
        right += f.right.step, ahead += f.ahead.step;
    }
}

// Call `function(type, rows, ...)` with a constant count of rows, and the constant type that
// `with_type` gives it.
#define WITH_TILE(with_type, type, rows, function, ...)           \
    switch (rows) {                                               \
        case 1: with_type(type, function, 1, __VA_ARGS__); break; \
        case 2: with_type(type, function, 2, __VA_ARGS__); break; \
        case 3: with_type(type, function, 3, __VA_ARGS__); break; \
        case 4: with_type(type, function, 4, __VA_ARGS__); break; \
        case 5: with_type(type, function, 5, __VA_ARGS__); break; \
        default: with_type(type, function, 6, __VA_ARGS__);       \
    }
