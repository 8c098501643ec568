// What experts.c needs of matmul.c.
#pragma once

#include "tile.h"

// One token keeps this many panels going at once: for enough independent sums, and because one
// core reads memory fastest in several streams.
#define GROUP 4
// The inputs of one block of tokens should stay in the second-level cache.
#define BLOCK_BYTES (192 << 10)

typedef struct {
    View out, x, packed;
    View bias;  // padded like the matrix, or empty
    int64_t add;
} Matmul;

// The matrix is read once for each block.
INLINE int64_t count_blocks(int64_t tokens, int64_t depth) {
    return divide_up(tokens, max(8, BLOCK_BYTES / (TILE_ROWS * 4 * depth)) * TILE_ROWS);
}

// Groups [start, stop) of the columns, on this thread. The tokens are one block, and not none.
void multiply_groups(const Matmul *op, int64_t start, int64_t stop);
