// Rows between pages and staging, and their checksums. `Rows` in interface.py gives the format.
#include "copy.h"

// A run is rows that follow each other in one page. It is cut to fit a buffer of this size.
#define RUN_BYTES (32 << 10)
#define PREFETCH_BYTES 1024

typedef uint32_t Quad __attribute__((vector_size(16)));

typedef struct {
    View staging, places, layers;
    int64_t heads, row_bytes, first_head;
} Staged;

// Where one head of one layer lies in staging.
typedef struct {
    char *rows, *checksums;
    uint32_t identity;
} Head;

INLINE int64_t layer_field(const Staged *op, int64_t layer, int field) {
    return *(int64_t *)at(&op->layers, layer, field);
}

INLINE Head find_head(const Staged *op, int64_t layer, int64_t head) {
    int64_t before = head * op->places.size[0];
    uint32_t identity = layer_field(op, layer, 2) + op->first_head + head;
    return (Head){op->staging.data + layer_field(op, layer, 0) + before * op->row_bytes,
                  op->staging.data + layer_field(op, layer, 1) + before * 4, MIX(identity)};
}

static Fault check_staging(const Staged *op) {
    int64_t rows = op->heads * op->places.size[0], bytes = op->staging.size[0];
    for (int64_t layer = 0; layer < op->layers.size[0]; layer++) {
        int64_t rows_at = layer_field(op, layer, 0), checksums_at = layer_field(op, layer, 1);
        if (rows_at < 0 || rows_at > bytes - rows * op->row_bytes || checksums_at < 0 ||
            checksums_at > bytes - rows * 4)
            return "a layer's rows or checksums lie outside staging";
    }
    return NULL;
}

// Lanes that add up to sum((w[i] ^ w[i] >> 16) * (2 * i + 1)). As in Fletcher's checksum, a sum of
// running sums weighs each vector by its place, which saves a multiplication for each.
INLINE Floats weigh_words(const char *row, int64_t bytes, const char *ahead) {
    Words running = {0}, total = {0};
    int64_t i = 0;
    for (; i + CACHE_LINE <= bytes; i += CACHE_LINE) {
        __builtin_prefetch(ahead + i);
        UNROLLED for (int j = 0; j < CACHE_LINE; j += VECTOR_BYTES) {
            Words words = (Words)load(row + i + j);
            total += running += words ^ words >> 16;
        }
    }
    for (; i < bytes; i += VECTOR_BYTES) {
        Words words = (Words)load_some(row + i, (bytes - i) / 4, 0);
        total += running += words ^ words >> 16;
    }
    Words odd = 2 * (Words)LANE_INDEX + 1 + (uint32_t)(i / 2);
    return (Floats)(running * odd - total * (2 * LANES));
}

INLINE Floats add_zipped(Floats a, Floats b) {
    return (Floats)((Words)zip(4, false, a, b) + (Words)zip(4, true, a, b));
}

// The checksums of up to four dense rows, of which the first is at place `first`.
INLINE Quad checksums(const Staged *op, uint32_t identity, const char *rows, int64_t first,
                      int64_t count) {
    Floats lanes[4];
    Quad places;
    UNROLLED for (int r = 0; r < 4; r++) {
        const char *row = rows + min(r, count - 1) * op->row_bytes;
        lanes[r] = r < count ? weigh_words(row, op->row_bytes, row + PREFETCH_BYTES) : splat(0);
        places[r] = int_at(&op->places, first + min(r, count - 1), 2);
    }
    Floats folded = add_zipped(add_zipped(lanes[0], lanes[2]), add_zipped(lanes[1], lanes[3]));
    Quad pieces[LANES / 4], sums = {0};
    memcpy(pieces, &folded, sizeof folded);
    for (int i = 0; i < LANES / 4; i++) sums += pieces[i];
    places += identity;
    return sums * 0x9E3779B1u + MIX(places);
}

typedef struct {
    Staged staged;
    View data;  // [pages, L, H, R, width]
} Move;

static Fault check_move(const Move *op) {
    const View *places = &op->staged.places;
    for (int64_t row = 0; row < places->size[0]; row++)
        if (!within(int_at(places, row, 0), op->data.size[0]) ||
            !within(int_at(places, row, 1), op->data.size[3]))
            return "a row's place lies outside the cache";
    return check_staging(&op->staged);
}

static int64_t run_length(const Staged *op, int64_t first) {
    const View *places = &op->places;
    int64_t length = 1, most = min(RUN_BYTES / op->row_bytes, places->size[0] - first);
    while (length < most && int_at(places, first + length, 0) == int_at(places, first, 0) &&
           int_at(places, first + length, 1) == int_at(places, first, 1) + length)
        length++;
    return length;
}

INLINE Grid paged_run(const Move *op, int64_t layer, int64_t head, int64_t row) {
    const View *data = &op->data, *places = &op->staged.places;
    int64_t offset = head * data->stride[2] + int_at(places, row, 1) * data->stride[3];
    return (Grid){(char *)at(data, int_at(places, row, 0), layer) + offset * data->item,
                  data->stride[3] * data->item, data->stride[4] * data->item};
}

// Rows [first, first + count) of one head. `ahead` is the start of what will be read next.
typedef struct {
    Head head;
    Grid paged, staged;
    int64_t first, count;
    const char *ahead;
} Run;

INLINE bool is_dense(Grid grid, int64_t item, int64_t rows, int64_t columns) {
    return grid.column_step == item && (rows == 1 || grid.row_step == columns * item);
}

static void gather_run(const Move *op, const Run *run) {
    int64_t item = op->data.item, width = op->data.size[4], row_bytes = op->staged.row_bytes;
    _Alignas(CACHE_LINE) char buffer[RUN_BYTES];
    Grid dense = run->paged;
    if (!is_dense(dense, item, run->count, width)) {
        dense = (Grid){row_bytes <= RUN_BYTES ? buffer : run->staged.at, row_bytes, item};
        copy_grid(item, dense, run->paged, run->count, width);
    }
    for (int64_t r = 0; r < run->count; r += 4) {
        int64_t count = min(4, run->count - r), offset = r * row_bytes;
        Quad sums = checksums(&op->staged, run->head.identity, dense.at + offset, run->first + r, count);
        char *to = run->head.checksums + 4 * (run->first + r);
        count == 4 ? memcpy(to, &sums, 16) : memcpy(to, &sums, 4 * count);
    }
    if (dense.at != run->staged.at)
        copy_bypassing(run->staged.at, dense.at, run->count * row_bytes, run->ahead);
}

static void scatter_run(const Move *op, const Run *run) {
    int64_t item = op->data.item, width = op->data.size[4], bytes = run->count * width * item;
    _Alignas(CACHE_LINE) char buffer[RUN_BYTES];
    if (is_dense(run->paged, item, run->count, width)) {
        copy_bypassing(run->paged.at, run->staged.at, bytes, run->ahead);
    } else if (is_dense(flipped(run->paged), item, width, run->count) && bytes <= RUN_BYTES) {
        copy_grid(item, (Grid){buffer, item, run->count * item}, run->staged, run->count, width);
        copy_bypassing(run->paged.at, buffer, bytes, run->ahead);
    } else {
        copy_grid(item, run->paged, run->staged, run->count, width);
    }
}

INLINE Fault move_layers(bool gathering, const Move *op, int64_t start, int64_t stop) {
    const Staged *staged = &op->staged;
    int64_t rows = staged->places.size[0], row_bytes = staged->row_bytes;
    for (int64_t layer = start; layer < stop; layer++)
        for (int64_t first = 0, count; first < rows; first += count) {
            count = run_length(staged, first);
            int64_t next = first + count < rows ? first + count : 0;
            int64_t next_layer = next ? layer : min(layer + 1, stop - 1);
            for (int64_t h = 0; h < staged->heads; h++) {
                Head head = find_head(staged, layer, h);
                Grid dense = {head.rows + first * row_bytes, row_bytes, op->data.item};
                const char *ahead = gathering ? paged_run(op, next_layer, h, next).at
                                              : find_head(staged, next_layer, h).rows + next * row_bytes;
                Run run = {head, paged_run(op, layer, h, first), dense, first, count, ahead};
                (gathering ? gather_run : scatter_run)(op, &run);
            }
        }
    finish_bypassing();
    return NULL;
}

static Fault gather_layers(const void *op, int64_t start, int64_t stop) {
    return move_layers(true, op, start, stop);
}

static Fault scatter_layers(const void *op, int64_t start, int64_t stop) {
    return move_layers(false, op, start, stop);
}

// `op` begins with its Staged.
static Fault for_layers(Work *work, const Staged *op, int threads) {
    int64_t bytes = op->heads * op->places.size[0] * op->row_bytes;
    return parallel(work, op, op->layers.size[0], bytes / 4, threads);
}

Fault gather(const Move *op, int threads) {
    Fault fault = check_move(op);
    return fault ? fault : for_layers(gather_layers, &op->staged, threads);
}

Fault scatter(const Move *op, int threads) {
    Fault fault = check_move(op);
    return fault ? fault : for_layers(scatter_layers, &op->staged, threads);
}

typedef struct {
    Staged staged;
    View damaged;
} Verify;

static Fault verify_layers(const void *arguments, int64_t start, int64_t stop) {
    const Verify *op = arguments;
    const Staged *staged = &op->staged;
    int64_t rows = staged->places.size[0];
    for (int64_t layer = start; layer < stop; layer++) {
        int32_t damaged = 0;
        for (int64_t h = 0; h < staged->heads; h++) {
            Head head = find_head(staged, layer, h);
            for (int64_t row = 0; row < rows; row += 4) {
                int64_t count = min(4, rows - row);
                Quad sums = checksums(staged, head.identity, head.rows + row * staged->row_bytes, row, count);
                for (int r = 0; r < count; r++) {
                    uint32_t claimed;
                    memcpy(&claimed, head.checksums + 4 * (row + r), sizeof claimed);
                    damaged += claimed != sums[r];
                }
            }
        }
        *(int32_t *)at(&op->damaged, layer, 0) += damaged;
    }
    return NULL;
}

Fault verify(const Verify *op, int threads) {
    Fault fault = check_staging(&op->staged);
    return fault ? fault : for_layers(verify_layers, &op->staged, threads);
}
