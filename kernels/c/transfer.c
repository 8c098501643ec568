// Rows between pages and staging, and their checksums. `Rows` in interface.py gives the format.
#include "copy.h"

// A run is rows that follow each other in one page. It is cut to fit a buffer of this size.
#define RUN_BYTES (32 << 10)
#define PREFETCH_BYTES 2048
#define VERIFIED_AT_ONCE 256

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

INLINE uint32_t word_at(const char *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

// For each of `count` dense rows, lanes that add up to sum((w[i] ^ w[i] >> 16) * (2 * i + 1)).
// As in Fletcher's checksum, a sum of running sums weighs each vector by its place, which saves
// a multiplication for each.
INLINE void weigh_words(int count, Floats *lanes, const char *rows, int64_t bytes,
                        const char *ahead) {
    Words running[4] = {0}, total[4] = {0};
    int64_t i = 0;
    for (; i + VECTOR_BYTES <= bytes; i += VECTOR_BYTES)
        UNROLLED_FOR (int r = 0; r < count; r++) {
            if (r % 2 == 0) __builtin_prefetch(ahead + i * count + r * VECTOR_BYTES);
            Words words = (Words)load(rows + r * bytes + i);
            total[r] += running[r] += words ^ words >> 16;
        }
    if (i < bytes) {
        UNROLLED_FOR (int r = 0; r < count; r++) {
            Words words = {0};
            for (int w = 0; i + 4 * w < bytes; w++)
                words[w] = word_at(rows + r * bytes + i + 4 * w);
            total[r] += running[r] += words ^ words >> 16;
        }
        i += VECTOR_BYTES;
    }
    Words odd = 2 * (Words)LANE_INDEX + 1 + (uint32_t)(i / 2);
    UNROLLED_FOR (int r = 0; r < count; r++)
        lanes[r] = (Floats)(running[r] * odd - total[r] * (2 * LANES));
}

INLINE Floats add_zipped(Floats a, Floats b) {
    return (Floats)((Words)zip(4, false, a, b) + (Words)zip(4, true, a, b));
}

INLINE Quad weigh_rows(int count, const char *rows, int64_t bytes, const char *ahead) {
    Quad pieces[LANES / 4], sums = {0};
    if (bytes == 4) {  // such as an fp8 row's scale
        __builtin_prefetch(ahead);
        memcpy(&sums, rows, 4 * count);
        return sums ^ sums >> 16;
    }
    Floats lanes[4] = {0};
    weigh_words(count, lanes, rows, bytes, ahead);
    Floats folded = add_zipped(add_zipped(lanes[0], lanes[2]), add_zipped(lanes[1], lanes[3]));
    memcpy(pieces, &folded, sizeof folded);
    UNROLLED_FOR (int i = 0; i < LANES / 4; i++) sums += pieces[i];
    return sums;
}

// The checksums of one dense row or of four, whose indices lie `stride` apart.
INLINE Quad checksums(int count, const char *rows, int64_t bytes, uint32_t identity,
                      const int32_t *indices, int64_t stride, const char *ahead) {
    Quad sums = weigh_rows(count, rows, bytes, ahead), places = {0};
    UNROLLED_FOR (int r = 0; r < count; r++) places[r] = indices[r * stride];
    places += identity;
    return sums * 0x9E3779B1u + MIX(places);
}

// Write the checksums of `count` dense rows, the first of which is at place `first`.
static void write_checksums(char *to, const Staged *op, uint32_t identity, const char *rows,
                            int64_t first, int64_t count, const char *ahead) {
    const int32_t *indices = at(&op->places, first, 2);
    int64_t bytes = op->row_bytes, stride = op->places.stride[0], r = 0;
    for (; r + 4 <= count; r += 4) {
        Quad sums = checksums(4, rows + r * bytes, bytes, identity, indices + r * stride, stride,
                              ahead + r * bytes);
        memcpy(to + 4 * r, &sums, 16);
    }
    for (; r < count; r++) {
        Quad sums = checksums(1, rows + r * bytes, bytes, identity, indices + r * stride, stride,
                              ahead + r * bytes);
        memcpy(to + 4 * r, &sums, 4);
    }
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
    write_checksums(run->head.checksums + 4 * run->first, &op->staged, run->head.identity, dense.at,
                    run->first, run->count, run->ahead);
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
                const char *ahead = gathering
                                        ? paged_run(op, next_layer, h, next).at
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
            for (int64_t first = 0; first < rows; first += VERIFIED_AT_ONCE) {
                int64_t count = min(VERIFIED_AT_ONCE, rows - first);
                const char *dense = head.rows + first * staged->row_bytes;
                const char *claimed = head.checksums + 4 * first;
                char sums[4 * VERIFIED_AT_ONCE];
                write_checksums(sums, staged, head.identity, dense, first, count,
                                dense + PREFETCH_BYTES);
                if (memcmp(sums, claimed, 4 * count) == 0) continue;
                for (int64_t i = 0; i < 4 * count; i += 4)
                    damaged += word_at(sums + i) != word_at(claimed + i);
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
