// Copies that change a matrix's layout, and copies that bypass the CPU caches.
#pragma once

#include "vector.h"

// A strided two-dimensional array. Steps are in bytes.
typedef struct {
    char *at;
    int64_t row_step;
    int64_t column_step;
} Matrix;

INLINE Matrix transposed_view(Matrix matrix) {
    return (Matrix){matrix.at, matrix.column_step, matrix.row_step};
}

INLINE char *cell(Matrix matrix, int64_t row, int64_t column) {
    return matrix.at + row * matrix.row_step + column * matrix.column_step;
}

// Transpose squares of 16 / item_size rows and columns, one square for each 16-byte piece of a
// vector. The squares lie one above the other if `tall`, and otherwise side by side. Each round
// interleaves the first half of the vectors with the second, and log2(count) rounds transpose them.
INLINE void transpose_block(int item_size, bool tall, char *dst, int64_t dst_step, const char *src,
                            int64_t src_step) {
    const int count = 16 / item_size;
    const int rounds = __builtin_ctz(count);
    FloatVec x[16];
    FloatVec interleaved[16];
    UNROLLED_FOR (int i = 0; i < count; i++) {
        x[i] =
            tall ? load_pieces(src + i * src_step, count * src_step) : vec_load(src + i * src_step);
    }
    UNROLLED_FOR (int round = 0; round < rounds; round++) {
        UNROLLED_FOR (int i = 0; i < count; i++) {
            interleaved[i] = interleave(item_size, i % 2, x[i / 2], x[i / 2 + count / 2]);
        }
        UNROLLED_FOR (int i = 0; i < count; i++) {
            x[i] = interleaved[i];
        }
    }
    UNROLLED_FOR (int i = 0; i < count; i++) {
        if (tall) {
            vec_store(dst + i * dst_step, x[i]);
        } else {
            store_pieces(dst + i * dst_step, count * dst_step, x[i]);
        }
    }
}

// Copy a matrix, transposing it in registers if `src` is row-major and `dst` is column-major. Other
// layouts, and the edges, are copied element by element.
INLINE void copy_transposing(int item_size, bool tall, Matrix dst, Matrix src, int64_t rows,
                             int64_t columns) {
    const int height = (tall ? VECTOR_BYTES : 16) / item_size;
    const int width = (tall ? 16 : VECTOR_BYTES) / item_size;
    bool can_transpose = src.column_step == item_size && dst.row_step == item_size;
    int64_t whole_rows = can_transpose ? rows - rows % height : 0;
    int64_t whole_columns = columns - columns % width;
    for (int64_t r = 0; r < whole_rows; r += height) {
        for (int64_t c = 0; c < whole_columns; c += width) {
            transpose_block(item_size, tall, cell(dst, r, c), dst.column_step, cell(src, r, c),
                            src.row_step);
        }
    }
    for (int64_t r = whole_columns == columns ? whole_rows : 0; r < rows; r++) {
        for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; c++) {
            memcpy(cell(dst, r, c), cell(src, r, c), item_size);
        }
    }
}

static inline void copy_matrix(int item_size, Matrix dst, Matrix src, int64_t rows,
                               int64_t columns) {
    if (dst.column_step == item_size && src.column_step == item_size) {
        for (int64_t r = 0; r < rows; r++) {
            memcpy(cell(dst, r, 0), cell(src, r, 0), columns * item_size);
        }
    } else if (src.column_step != item_size && src.row_step == item_size) {
        copy_matrix(item_size, transposed_view(dst), transposed_view(src), columns, rows);
    } else if (item_size == 4) {
        copy_transposing(4, true, dst, src, rows, columns);
    } else if (item_size == 2) {
        copy_transposing(2, true, dst, src, rows, columns);
    } else if (rows % VECTOR_BYTES == 0) {
        copy_transposing(1, true, dst, src, rows, columns);
    } else {  // such as 16 tokens, which are too few for a tall block
        copy_transposing(1, false, dst, src, rows, columns);
    }
}

// Copy to memory that will not be read soon, and meanwhile prefetch as many bytes from `prefetch`.
static inline void copy_nontemporal(char *dst, const char *src, int64_t bytes,
                                    const char *prefetch) {
    int64_t i = min(bytes, -(uintptr_t)dst % CACHE_LINE);
    if (i) {
        memcpy(dst, src, i);
    }
    for (; i + CACHE_LINE <= bytes; i += CACHE_LINE) {
        __builtin_prefetch(prefetch + i);
        UNROLLED_FOR (int j = 0; j < CACHE_LINE; j += VECTOR_BYTES) {
            store_nontemporal(dst + i + j, vec_load(src + i + j));
        }
    }
    if (i < bytes) {
        memcpy(dst + i, src + i, bytes - i);
    }
}
