// Copying, between layouts and past the processor's caches.
#pragma once

#include "vector.h"

// A two-dimensional array of items. Steps are in bytes.
typedef struct {
    char *at;
    int64_t row_step, column_step;
} Grid;

INLINE Grid flipped(Grid grid) { return (Grid){grid.at, grid.column_step, grid.row_step}; }

INLINE char *cell(Grid grid, int64_t row, int64_t column) {
    return grid.at + row * grid.row_step + column * grid.column_step;
}

// Squares of 16 / item rows and columns, as many as a vector has pieces: one above the other if
// `tall`, else side by side. Zipping the first half of the vectors with the second, once for each
// bit of their count, transposes them.
INLINE void transpose_block(int item, bool tall, char *to, int64_t to_step, const char *from,
                            int64_t from_step) {
    const int count = 16 / item, rounds = __builtin_ctz(count);
    Floats x[16], zipped[16];
    UNROLLED_FOR (int i = 0; i < count; i++)
        x[i] = tall ? load_pieces(from + i * from_step, count * from_step)
                    : load(from + i * from_step);
    UNROLLED_FOR (int round = 0; round < rounds; round++) {
        UNROLLED_FOR (int i = 0; i < count; i++)
            zipped[i] = zip(item, i % 2, x[i / 2], x[i / 2 + count / 2]);
        UNROLLED_FOR (int i = 0; i < count; i++) x[i] = zipped[i];
    }
    UNROLLED_FOR (int i = 0; i < count; i++)
        tall ? save(to + i * to_step, x[i]) : save_pieces(to + i * to_step, count * to_step, x[i]);
}

// In registers where `from` is contiguous along its rows and `to` along its columns. Otherwise,
// and at the edges, item by item.
INLINE void rearrange(int item, bool tall, Grid to, Grid from, int64_t rows, int64_t columns) {
    const int height = (tall ? VECTOR_BYTES : 16) / item, width = (tall ? 16 : VECTOR_BYTES) / item;
    bool transposed = from.column_step == item && to.row_step == item;
    int64_t whole_rows = transposed ? rows - rows % height : 0;
    int64_t whole_columns = columns - columns % width;
    for (int64_t r = 0; r < whole_rows; r += height)
        for (int64_t c = 0; c < whole_columns; c += width)
            transpose_block(item, tall, cell(to, r, c), to.column_step, cell(from, r, c),
                            from.row_step);
    for (int64_t r = whole_columns == columns ? whole_rows : 0; r < rows; r++)
        for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            memcpy(cell(to, r, c), cell(from, r, c), item);
}

static inline void copy_grid(int item, Grid to, Grid from, int64_t rows, int64_t columns) {
    if (to.column_step == item && from.column_step == item) {
        for (int64_t r = 0; r < rows; r++) memcpy(cell(to, r, 0), cell(from, r, 0), columns * item);
    } else if (from.column_step != item && from.row_step == item) {
        copy_grid(item, flipped(to), flipped(from), columns, rows);
    } else if (item == 4) {
        rearrange(4, true, to, from, rows, columns);
    } else if (item == 2) {
        rearrange(2, true, to, from, rows, columns);
    } else if (rows % VECTOR_BYTES == 0) {
        rearrange(1, true, to, from, rows, columns);
    } else {  // such as 16 tokens, which are too few for a tall block
        rearrange(1, false, to, from, rows, columns);
    }
}

// Copy to memory that will not be read soon, while prefetching as many bytes from `ahead`.
static inline void copy_bypassing(char *to, const char *from, int64_t bytes, const char *ahead) {
    int64_t i = min(bytes, -(uintptr_t)to % CACHE_LINE);
    if (i) memcpy(to, from, i);
    for (; i + CACHE_LINE <= bytes; i += CACHE_LINE) {
        __builtin_prefetch(ahead + i);
        UNROLLED_FOR (int j = 0; j < CACHE_LINE; j += VECTOR_BYTES)
            save_bypassing(to + i + j, load(from + i + j));
    }
    if (i < bytes) memcpy(to + i, from + i, bytes - i);
}
