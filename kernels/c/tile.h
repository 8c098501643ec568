// The inner loop of matmul and attention: a tile of a matrix product, held in registers.
//
// Each sum is one chain of multiply-adds, in order of depth. Lanes hold different columns, never
// parts of one sum, so a result is the same in a tile of any shape.
#pragma once

#include "vector.h"

// A panel is the columns that are read together, which fill two vectors.
#define PANEL (2 * LANES)
// Twelve sums, two vectors of the right operand and one of the left fit AVX2's sixteen registers.
#define TILE_ROWS 6

// A pointer that advances by a fixed step for each unit of depth.
typedef struct {
    const char *at;
    int64_t step;  // bytes
} StridedPtr;

typedef struct {
    const float *left;     // [rows][depth]
    int64_t left_stride;   // floats to the next row
    int64_t left_step;     // floats to the next depth
    StridedPtr right;      // [depth][columns]
    StridedPtr prefetch;   // only prefetched, so it may point anywhere
    int64_t panel_stride;  // bytes between panels, in `right` and in `prefetch`
    int64_t depth;
} Operands;

// Load a panel as float32. bfloat16 widens most cheaply by interleaving with zeros, which sends
// columns to the two vectors alternately, four at a time. Sums keep that order until `store_panel`.
INLINE void widen_panel(Type type, const char *src, FloatVec *first, FloatVec *second) {
    if (type == BFLOAT16) {
        *first = interleave(2, false, splat(0), vec_load(src));
        *second = interleave(2, true, splat(0), vec_load(src));
    } else {
        *first = widen(type, src);
        *second = widen(type, src + LANES * type_size(type));
    }
}

// Write a panel's two vectors of sums in the order of their columns.
INLINE void store_panel(Type type, float *dst, FloatVec first, FloatVec second) {
    if (type == BFLOAT16) {
        store_pieces((char *)dst, 32, first);
        store_pieces((char *)dst + 16, 32, second);
    } else {
        vec_store(dst, first);
        vec_store(dst + LANES, second);
    }
}

// Add a panel that is in the order of its columns to two vectors of sums.
INLINE void add_panel(Type type, FloatVec *sums, const float *src) {
    if (type == BFLOAT16) {
        sums[0] += load_pieces((char *)src, 32);
        sums[1] += load_pieces((char *)src + 16, 32);
    } else {
        sums[0] += vec_load(src);
        sums[1] += vec_load(src + LANES);
    }
}

#if LANES == 8 && defined(__AVX512BW__) && defined(__AVX512DQ__)

// With AVX-512, a panel fits one of 32 registers. Each lane does the same arithmetic as under AVX2.
#define TILE_PANELS 4

INLINE __m512 join(FloatVec first, FloatVec second) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(first), second, 1);
}

INLINE __m512 widen_panel_512(Type type, const char *src) {
    if (type == FLOAT32) return _mm512_loadu_ps(src);
    if (type == FLOAT8) return join(widen(type, src), widen(type, src + LANES));
    __m256i items = _mm256_loadu_si256((const __m256i *)src);
    if (type == FLOAT16) return _mm512_cvtph_ps(items);
    // Do both interleaves of `widen_panel` at once. A byte of 0x80 selects a zero.
    const int a = 0x01008080;
    const int b = 0x03028080;
    const int c = 0x05048080;
    const int d = 0x07068080;
    const int up = 0x08080000;
    __m512i order = _mm512_setr_epi32(a, b, c, d, a, b, c, d, a + up, b + up, c + up, d + up,
                                      a + up, b + up, c + up, d + up);
    return (__m512)_mm512_shuffle_epi8(_mm512_broadcast_i64x4(items), order);
}

INLINE void accumulate_512(Type type, int rows, int panels, FloatVec *sums, Operands operands) {
    __m512 sums_512[TILE_ROWS * TILE_PANELS];
    UNROLLED_FOR (int i = 0; i < rows * panels; i++) {
        sums_512[i] = join(sums[2 * i], sums[2 * i + 1]);
    }
    const char *right = operands.right.at;
    const char *prefetch = operands.prefetch.at;
    const float *end = operands.left + operands.depth * operands.left_step;
    for (const float *left = operands.left; left < end; left += operands.left_step) {
        __m512 columns[TILE_PANELS];
        UNROLLED_FOR (int p = 0; p < panels; p++) {
            __builtin_prefetch(prefetch + p * operands.panel_stride);
            columns[p] = widen_panel_512(type, right + p * operands.panel_stride);
        }
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            __m512 x = _mm512_set1_ps(left[r * operands.left_stride]);
            __m512 *sum = &sums_512[r * panels];
            UNROLLED_FOR (int p = 0; p < panels; p++) {
                sum[p] = _mm512_fmadd_ps(x, columns[p], sum[p]);
            }
        }
        right += operands.right.step;
        prefetch += operands.prefetch.step;
    }
    UNROLLED_FOR (int i = 0; i < rows * panels; i++) {
        sums[2 * i] = _mm512_castps512_ps256(sums_512[i]);
        sums[2 * i + 1] = _mm512_extractf32x8_ps(sums_512[i], 1);
    }
}

#else
#define TILE_PANELS 1
#endif

// sums[rows][vectors] += left @ right. The first three arguments must be constants.
INLINE void accumulate(Type type, int rows, int vectors, FloatVec *sums, Operands operands) {
#if TILE_PANELS > 1
    if (vectors % 2 == 0) return accumulate_512(type, rows, vectors / 2, sums, operands);
#endif
    const char *right = operands.right.at;
    const char *prefetch = operands.prefetch.at;
    const float *end = operands.left + operands.depth * operands.left_step;
    for (const float *left = operands.left; left < end; left += operands.left_step) {
        UNROLLED_FOR (int v = 0; v < vectors; v += 2) {
            const char *panel = right + v / 2 * operands.panel_stride;
            bool pair = v + 1 < vectors;
            __builtin_prefetch(prefetch + v / 2 * operands.panel_stride);
            FloatVec first;
            FloatVec second;
            if (pair) {
                widen_panel(type, panel, &first, &second);
            } else {
                first = widen(type, panel);
                second = first;
            }
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                FloatVec x = splat(left[r * operands.left_stride]);
                FloatVec *sum = &sums[r * vectors + v];
                sum[0] = fmadd(x, first, sum[0]);
                if (pair) {
                    sum[1] = fmadd(x, second, sum[1]);
                }
            }
        }
        right += operands.right.step;
        prefetch += operands.prefetch.step;
    }
}

// Call `function(type, rows, ...)` with a constant number of rows and a constant type. `with_type`
// is WITH_TYPE or WITH_CACHE_TYPE.
#define WITH_TILE(with_type, type, rows, function, ...)           \
    switch (rows) {                                               \
        case 1: with_type(type, function, 1, __VA_ARGS__); break; \
        case 2: with_type(type, function, 2, __VA_ARGS__); break; \
        case 3: with_type(type, function, 3, __VA_ARGS__); break; \
        case 4: with_type(type, function, 4, __VA_ARGS__); break; \
        case 5: with_type(type, function, 5, __VA_ARGS__); break; \
        default: with_type(type, function, 6, __VA_ARGS__);       \
    }
