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

#if LANES == 8 && defined(__AVX512BW__) && defined(__AVX512DQ__)

// A panel is one register, and there are 32. Each lane does just what it would do under AVX2.
#define TILE_PANELS 4

INLINE __m512 join(Floats first, Floats second) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(first), second, 1);
}

INLINE __m512 widen_whole(Type type, const char *from) {
    if (type == FLOAT32) return _mm512_loadu_ps(from);
    if (type == FLOAT8) return join(widen(type, from), widen(type, from + LANES));
    __m256i items = _mm256_loadu_si256((const __m256i *)from);
    if (type == FLOAT16) return _mm512_cvtph_ps(items);
    // Both zips of `widen_panel` at once. A byte of 0x80 selects a zero.
    const int a = 0x01008080, b = 0x03028080, c = 0x05048080, d = 0x07068080, up = 0x08080000;
    __m512i order = _mm512_setr_epi32(a, b, c, d, a, b, c, d, a + up, b + up, c + up, d + up,
                                      a + up, b + up, c + up, d + up);
    return (__m512)_mm512_shuffle_epi8(_mm512_broadcast_i64x4(items), order);
}

INLINE void accumulate_whole(Type type, int rows, int panels, Floats *sums, Factors f) {
    __m512 whole[TILE_ROWS * TILE_PANELS];
    UNROLLED_FOR (int i = 0; i < rows * panels; i++) whole[i] = join(sums[2 * i], sums[2 * i + 1]);
    const char *right = f.right.at, *ahead = f.ahead.at;
    const float *end = f.left + f.depth * f.left_step;
    for (const float *left = f.left; left < end; left += f.left_step) {
        __m512 columns[TILE_PANELS];
        UNROLLED_FOR (int p = 0; p < panels; p++) {
            __builtin_prefetch(ahead + p * f.gap);
            columns[p] = widen_whole(type, right + p * f.gap);
        }
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            __m512 x = _mm512_set1_ps(left[r * f.left_stride]), *sum = &whole[r * panels];
            UNROLLED_FOR (int p = 0; p < panels; p++) sum[p] = _mm512_fmadd_ps(x, columns[p], sum[p]);
        }
        right += f.right.step, ahead += f.ahead.step;
    }
    UNROLLED_FOR (int i = 0; i < rows * panels; i++) {
        sums[2 * i] = _mm512_castps512_ps256(whole[i]);
        sums[2 * i + 1] = _mm512_extractf32x8_ps(whole[i], 1);
    }
}

#else
#define TILE_PANELS 1
#endif

// sums[rows][vectors] += left @ right. The first three arguments must be constants.
INLINE void accumulate(Type type, int rows, int vectors, Floats *sums, Factors f) {
#if TILE_PANELS > 1
    if (vectors % 2 == 0) return accumulate_whole(type, rows, vectors / 2, sums, f);
#endif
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
