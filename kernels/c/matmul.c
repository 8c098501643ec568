// Packed weights, and the ops that read them.
//
// A matrix [N, K] is packed as [N / PANEL][K][PANEL], with N padded by zeros to whole groups.
#include "matmul.h"

#define PREFETCH_BYTES 512

const int64_t panel_columns = PANEL;
const int64_t group_panels = GROUP_PANELS;

typedef struct {
    TensorView packed;
    TensorView rows;  // of the packed type
    int64_t first;    // the index in the matrix of rows[0]
} Pack;

INLINE void pack_row(Type type, char *dst, const char *src, int64_t depth) {
    int64_t item_size = type_size(type);
    for (int64_t k = 0; k < depth; k++) {
        memcpy(dst + k * PANEL * item_size, src + k * item_size, item_size);
    }
}

INLINE char *packed_row(const TensorView *packed, int64_t row) {
    return (char *)at(packed, row / PANEL, 0) + row % PANEL * packed->item_size;
}

Error pack(const Pack *op, int num_threads) {
    (void)num_threads;
    for (int64_t row = 0; row < op->rows.size[0]; row++) {
        WITH_TYPE(op->packed.type, pack_row, packed_row(&op->packed, op->first + row),
                  at(&op->rows, row, 0), op->rows.size[1]);
    }
    return NULL;
}

typedef struct {
    TensorView out;
    TensorView packed;
    TensorView ids;
    int64_t vocab_size;
    double scale;
} Embed;

static Error embed_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Embed *op = arguments;
    for (int64_t token = start; token < stop; token++) {
        int64_t id = int_at(&op->ids, token, 0);
        if (!wrap_index(&id, op->vocab_size)) {
            return "embed: a token id lies outside the vocabulary";
        }
        float *out = at(&op->out, token, 0);
        const char *vector = packed_row(&op->packed, id - id % LANES);
        for (int64_t k = 0; k < op->out.size[1]; k++, vector += PANEL * op->packed.item_size) {
            out[k] = widen(op->packed.type, vector)[id % LANES] * (float)op->scale;
        }
    }
    return NULL;
}

Error embed(const Embed *op, int num_threads) {
    return parallel_for(embed_tokens, op, op->out.size[0], 8 * op->out.size[1], num_threads);
}

// Write one panel's sums for `rows` tokens. A token's sums begin `stride` after the previous one's.
INLINE void write_sums(Type type, const Matmul *op, const FloatVec *sums, int stride, int64_t token,
                       int rows, int64_t panel) {
    int64_t column = panel * PANEL;
    int64_t count = op->out.size[1] - column;
    if (count <= 0) return;
    const float *bias = op->bias.size[0] ? at(&op->bias, column, 0) : NULL;
    float *out = at(&op->out, token, column);
    float padded[PANEL] = {0};
    for (int r = 0; r < rows; r++, out += op->out.stride[0], sums += stride) {
        FloatVec result[] = {sums[0], sums[1]};
        float *dst = count < PANEL ? memcpy(padded, out, 4 * count) : out;
        if (bias) {
            add_panel(type, result, bias);
        }
        if (op->add) {
            add_panel(type, result, dst);
        }
        store_panel(type, dst, result[0], result[1]);
        if (count < PANEL) {
            memcpy(out, padded, 4 * count);
        }
    }
}

// This is not inlined, so that tiles of all shapes share one copy.
static void write_panel(const Matmul *op, const FloatVec *sums, int stride, int64_t token, int rows,
                        int64_t panel) {
    WITH_TYPE(op->packed.type, write_sums, op, sums, stride, token, rows, panel);
}

// Compute one tile of `rows` tokens by `panels` panels, which lie `spacing` panels apart.
INLINE void multiply_tile(Type type, int rows, int panels, const Matmul *op, int64_t token,
                          int64_t panel, int64_t spacing, StridedPtr prefetch) {
    int64_t depth = op->x.size[1];
    int64_t step = PANEL * type_size(type);
    FloatVec sums[2 * TILE_ROWS * TILE_PANELS];
    FloatVec results[2 * TILE_ROWS * TILE_PANELS];
    UNROLLED_FOR (int i = 0; i < rows * 2 * panels; i++) {
        sums[i] = splat(0);
    }
    StridedPtr right = {at(&op->packed, panel, 0), step};
    accumulate(type, rows, 2 * panels, sums,
               (Operands){at(&op->x, token, 0), op->x.stride[0], 1, right, prefetch,
                          spacing * depth * step, depth});
    // The copy lets `sums` live in registers.
    UNROLLED_FOR (int i = 0; i < rows * 2 * panels; i++) {
        results[i] = sums[i];
    }
    for (int p = 0; p < panels; p++) {
        write_panel(op, results + 2 * p, 2 * panels, token, rows, panel + p * spacing);
    }
}

// With one or two tokens, a matmul is memory-bound. Read the panels as a few long streams, side by
// side.
INLINE void stream_panels(Type type, int rows, const Matmul *op, int64_t first, int64_t last) {
    int64_t spacing = (last - first) / (GROUP_PANELS / rows);
    for (int64_t panel = first; panel < first + spacing; panel++) {
        StridedPtr prefetch = {(char *)at(&op->packed, panel, 0) + PREFETCH_BYTES,
                               PANEL * type_size(type)};
        multiply_tile(type, rows, GROUP_PANELS / rows, op, 0, panel, spacing, prefetch);
    }
}

static Error stream_groups(const void *arguments, int64_t start, int64_t stop) {
    const Matmul *op = arguments;
    if (op->x.size[0] == 1) {
        WITH_TYPE(op->packed.type, stream_panels, 1, op, start * GROUP_PANELS, stop * GROUP_PANELS);
    } else {
        WITH_TYPE(op->packed.type, stream_panels, 2, op, start * GROUP_PANELS, stop * GROUP_PANELS);
    }
    return NULL;
}

// With more tokens, a matmul is compute-bound. A work item is TILE_PANELS panels by one block of
// tokens. Each tile of the block prefetches a part of the next item's panels.
static Error multiply_blocks(const void *arguments, int64_t start, int64_t stop) {
    const Matmul *op = arguments;
    int64_t num_tokens = op->x.size[0];
    int64_t items_per_block = op->packed.size[0] / TILE_PANELS;
    int64_t num_tiles = ceil_div(num_tokens, TILE_ROWS);
    int64_t num_blocks = count_blocks(num_tokens, op->x.size[1]);
    // Tiles are of nearly equal height, since a tile with few rows has too few sums to keep the
    // core busy.
    int64_t height = num_tokens / num_tiles;
    int64_t num_taller = num_tokens % num_tiles;
    for (int64_t block = start / items_per_block; block * items_per_block < stop; block++) {
        int64_t first = block * num_tiles / num_blocks;
        int64_t last = (block + 1) * num_tiles / num_blocks;
        int64_t prefetch_step = ceil_div(PANEL * op->packed.item_size, last - first);
        int64_t base = block * items_per_block;
        for (int64_t item = max(start - base, 0); item < min(stop - base, items_per_block);
             item++) {
            int64_t panel = item * TILE_PANELS;
            StridedPtr prefetch = {at(&op->packed, panel + TILE_PANELS, 0), prefetch_step};
            for (int64_t tile = first; tile < last; tile++) {
                int64_t token = tile * height + min(tile, num_taller);
                WITH_TILE(WITH_TYPE, op->packed.type, height + (tile < num_taller), multiply_tile,
                          TILE_PANELS, op, token, panel, 1, prefetch);
                prefetch.at += prefetch_step * op->x.size[1];
            }
        }
    }
    return NULL;
}

void multiply_groups(const Matmul *op, int64_t start, int64_t stop) {
    if (op->x.size[0] <= 2) {
        stream_groups(op, start, stop);
    } else {
        multiply_blocks(op, start * GROUP_PANELS / TILE_PANELS, stop * GROUP_PANELS / TILE_PANELS);
    }
}

Error matmul(const Matmul *op, int num_threads) {
    int64_t num_tokens = op->x.size[0];
    int64_t depth = op->x.size[1];
    int64_t panels = op->packed.size[0];
    if (num_tokens == 0) return NULL;
    if (num_tokens <= 2) {
        return parallel_for(stream_groups, op, panels / GROUP_PANELS, 6 * GROUP_PANELS * depth,
                            num_threads);
    }
    int64_t num_blocks = count_blocks(num_tokens, depth);
    int64_t cost = max(6, num_tokens / num_blocks) * depth * TILE_PANELS;
    return parallel_for(multiply_blocks, op, num_blocks * panels / TILE_PANELS, cost, num_threads);
}

typedef struct {
    TensorView total;   // one int32
    TensorView buffer;  // bytes
} ReadMemory;

// Sum a buffer's 32-bit words, reading it as matmul reads weights. This measures memory bandwidth.
Error read_memory(const ReadMemory *op, int num_threads) {
    (void)num_threads;
    int64_t bytes = op->buffer.size[0];
    int64_t gap = bytes / (GROUP_PANELS * CACHE_LINE) * CACHE_LINE;
    UintVec sums[GROUP_PANELS] = {0};
    for (const char *line = op->buffer.data; line < op->buffer.data + gap; line += CACHE_LINE) {
        UNROLLED_FOR (int s = 0; s < GROUP_PANELS; s++) {
            __builtin_prefetch(line + s * gap + PREFETCH_BYTES);
            UNROLLED_FOR (int i = 0; i < CACHE_LINE; i += VECTOR_BYTES) {
                sums[s] += (UintVec)vec_load(line + s * gap + i);
            }
        }
    }
    uint32_t total = 0;
    for (int i = 0; i < GROUP_PANELS * LANES; i++) {
        total += sums[i / LANES][i % LANES];
    }
    for (int64_t i = GROUP_PANELS * gap; i < bytes; i++) {
        total += (uint32_t)(uint8_t)op->buffer.data[i] << i % 4 * 8;
    }
    memcpy(op->total.data, &total, sizeof total);
    return NULL;
}
