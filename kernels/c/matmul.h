// The parts of matmul.c that experts.c uses.
#pragma once

#include "tile.h"

// A single token is multiplied by a group of this many panels at once. That gives enough
// independent sums, and one core reads memory fastest in several streams.
#define GROUP_PANELS 4
// The inputs of one block of tokens should stay in the second-level cache.
#define BLOCK_BYTES (192 << 10)

typedef struct {
    TensorView out;
    TensorView x;
    TensorView packed;
    TensorView bias;  // padded like the matrix, or empty
    int64_t add;
} Matmul;

// The number of blocks to split the tokens into. The matrix is read once for each block.
INLINE int64_t count_blocks(int64_t num_tokens, int64_t depth) {
    return ceil_div(num_tokens, max(8, BLOCK_BYTES / (TILE_ROWS * 4 * depth)) * TILE_ROWS);
}

// Compute column groups [start, stop) on the calling thread. The tokens must fit one block, and
// there must be at least one.
void multiply_groups(const Matmul *op, int64_t start, int64_t stop);
