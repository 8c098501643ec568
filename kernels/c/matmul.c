// Packed weights, and the ops that read them.
//
// A matrix [N, K] is packed as [N / PANEL][K][PANEL], with N padded by zeros to whole groups.
#include "matmul.h"

#define PREFETCH_BYTES 512

const int64_t panel_columns = PANEL, group_panels = GROUP;

typedef struct {
    View packed;
    View rows;  // of the packed type, from row `first` of the matrix on
    int64_t first;
} Pack;

INLINE void pack_row(Type type, char *to, const char *from, int64_t depth) {
    int64_t item = item_size(type);
    for (int64_t k = 0; k < depth; k++) memcpy(to + k * PANEL * item, from + k * item, item);
}

INLINE char *packed_row(const View *packed, int64_t row) {
    return (char *)at(packed, row / PANEL, 0) + row % PANEL * packed->item;
}

Fault pack(const Pack *op, int threads) {
    (void)threads;
    for (int64_t row = 0; row < op->rows.size[0]; row++)
        WITH_TYPE(op->packed.type, pack_row, packed_row(&op->packed, op->first + row),
                  at(&op->rows, row, 0), op->rows.size[1]);
    return NULL;
}

typedef struct {
    View out, packed, ids;
    int64_t vocabulary;
    double scale;
} Embed;

static Fault embed_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Embed *op = arguments;
    for (int64_t token = start; token < stop; token++) {
        int64_t id = int_at(&op->ids, token, 0);
        if (!resolve(&id, op->vocabulary)) return "embed: a token id lies outside the vocabulary";
        float *out = at(&op->out, token, 0);
        const char *vector = packed_row(&op->packed, id - id % LANES);
        for (int64_t k = 0; k < op->out.size[1]; k++, vector += PANEL * op->packed.item)
            out[k] = widen(op->packed.type, vector)[id % LANES] * (float)op->scale;
    }
    return NULL;
}

Fault embed(const Embed *op, int threads) {
    return parallel(embed_tokens, op, op->out.size[0], 8 * op->out.size[1], threads);
}

// Write one panel's sums for `rows` tokens. A token's sums begin `stride` after the previous one's.
INLINE void write_sums(Type type, const Matmul *op, const Floats *sums, int stride, int64_t token,
                       int rows, int64_t panel) {
    int64_t column = panel * PANEL, count = op->out.size[1] - column;
    if (count <= 0) return;
    const float *bias = op->bias.size[0] ? at(&op->bias, column, 0) : NULL;
    float *out = at(&op->out, token, column), padded[PANEL] = {0};
    for (int r = 0; r < rows; r++, out += op->out.stride[0], sums += stride) {
        Floats result[] = {sums[0], sums[1]};
        float *to = count < PANEL ? memcpy(padded, out, 4 * count) : out;
        if (bias) add_panel(type, result, bias);
        if (op->add) add_panel(type, result, to);
        save_panel(type, to, result[0], result[1]);
        if (count < PANEL) memcpy(out, padded, 4 * count);
    }
}

// Not inlined, so that the tiles of all shapes share it.
static void finish(const Matmul *op, const Floats *sums, int stride, int64_t token, int rows,
                   int64_t panel) {
    WITH_TYPE(op->packed.type, write_sums, op, sums, stride, token, rows, panel);
}

// One tile: `rows` tokens by `panels` panels, which lie `spacing` panels apart.
INLINE void multiply(Type type, int rows, int panels, const Matmul *op, int64_t token,
                     int64_t panel, int64_t spacing, Walk ahead) {
    int64_t depth = op->x.size[1], step = PANEL * item_size(type);
    Floats sums[2 * TILE_ROWS * TILE_PANELS], results[2 * TILE_ROWS * TILE_PANELS];
    UNROLLED_FOR (int i = 0; i < rows * 2 * panels; i++) sums[i] = splat(0);
    Walk right = {at(&op->packed, panel, 0), step};
    accumulate(type, rows, 2 * panels, sums,
               (Factors){at(&op->x, token, 0), op->x.stride[0], 1, right, ahead,
                         spacing * depth * step, depth});
    // The copy lets `sums` live in registers.
    UNROLLED_FOR (int i = 0; i < rows * 2 * panels; i++) results[i] = sums[i];
    for (int p = 0; p < panels; p++)
        finish(op, results + 2 * p, 2 * panels, token, rows, panel + p * spacing);
}

// One or two tokens wait for memory. The panels are read as a few long streams, side by side.
INLINE void stream(Type type, int rows, const Matmul *op, int64_t first, int64_t last) {
    int64_t spacing = (last - first) / (GROUP / rows);
    for (int64_t panel = first; panel < first + spacing; panel++) {
        Walk ahead = {(char *)at(&op->packed, panel, 0) + PREFETCH_BYTES, PANEL * item_size(type)};
        multiply(type, rows, GROUP / rows, op, 0, panel, spacing, ahead);
    }
}

static Fault stream_groups(const void *arguments, int64_t start, int64_t stop) {
    const Matmul *op = arguments;
    if (op->x.size[0] == 1)
        WITH_TYPE(op->packed.type, stream, 1, op, start * GROUP, stop * GROUP);
    else
        WITH_TYPE(op->packed.type, stream, 2, op, start * GROUP, stop * GROUP);
    return NULL;
}

// More tokens wait for arithmetic. An item is a tile's panels by one block of tokens, and the
// block's tiles each prefetch their share of the next item's panels.
static Fault multiply_blocks(const void *arguments, int64_t start, int64_t stop) {
    const Matmul *op = arguments;
    int64_t tokens = op->x.size[0], across = op->packed.size[0] / TILE_PANELS;
    int64_t tiles = divide_up(tokens, TILE_ROWS), blocks = count_blocks(tokens, op->x.size[1]);
    // Tiles are of even height, since one with few rows has too few sums to keep the core busy.
    int64_t height = tokens / tiles, taller = tokens % tiles;
    for (int64_t block = start / across; block * across < stop; block++) {
        int64_t first = block * tiles / blocks, last = (block + 1) * tiles / blocks;
        int64_t share = divide_up(PANEL * op->packed.item, last - first), base = block * across;
        for (int64_t item = max(start - base, 0); item < min(stop - base, across); item++) {
            int64_t panel = item * TILE_PANELS;
            Walk ahead = {at(&op->packed, panel + TILE_PANELS, 0), share};
            for (int64_t tile = first; tile < last; tile++) {
                int64_t token = tile * height + min(tile, taller);
                WITH_TILE(WITH_TYPE, op->packed.type, height + (tile < taller), multiply,
                          TILE_PANELS, op, token, panel, 1, ahead);
                ahead.at += share * op->x.size[1];
            }
        }
    }
    return NULL;
}

void multiply_groups(const Matmul *op, int64_t start, int64_t stop) {
    if (op->x.size[0] <= 2)
        stream_groups(op, start, stop);
    else
        multiply_blocks(op, start * GROUP / TILE_PANELS, stop * GROUP / TILE_PANELS);
}

Fault matmul(const Matmul *op, int threads) {
    int64_t tokens = op->x.size[0], depth = op->x.size[1], panels = op->packed.size[0];
    if (tokens == 0) return NULL;
    if (tokens <= 2) return parallel(stream_groups, op, panels / GROUP, 6 * GROUP * depth, threads);
    int64_t blocks = count_blocks(tokens, depth);
    int64_t cost = max(6, tokens / blocks) * depth * TILE_PANELS;
    return parallel(multiply_blocks, op, blocks * panels / TILE_PANELS, cost, threads);
}

typedef struct {
    View total;   // one int32
    View buffer;  // bytes
} ReadMemory;

// Sum a buffer's 32-bit words, in the streams that matmul reads weights in.
Fault read_memory(const ReadMemory *op, int threads) {
    (void)threads;
    int64_t bytes = op->buffer.size[0], gap = bytes / (GROUP * CACHE_LINE) * CACHE_LINE;
    Words sums[GROUP] = {0};
    for (const char *line = op->buffer.data; line < op->buffer.data + gap; line += CACHE_LINE)
        UNROLLED_FOR (int s = 0; s < GROUP; s++) {
            __builtin_prefetch(line + s * gap + PREFETCH_BYTES);
            UNROLLED_FOR (int i = 0; i < CACHE_LINE; i += VECTOR_BYTES)
                sums[s] += (Words)load(line + s * gap + i);
        }
    uint32_t total = 0;
    for (int i = 0; i < GROUP * LANES; i++) total += sums[i / LANES][i % LANES];
    for (int64_t i = GROUP * gap; i < bytes; i++)
        total += (uint32_t)(uint8_t)op->buffer.data[i] << i % 4 * 8;
    memcpy(op->total.data, &total, sizeof total);
    return NULL;
}
