// Ops that copy rows between pages and staging, and checksum them. The interface's `StagedRows`
// gives the format.
#include "copy.h"

// A run is consecutive rows of one page. Runs are split to fit a buffer of this size.
#define RUN_BYTES (32 << 10)
#define PREFETCH_BYTES 2048
#define VERIFY_BATCH_ROWS 256

typedef uint32_t Quad __attribute__((vector_size(16)));

typedef struct {
    TensorView staging;
    TensorView locations;
    TensorView layers;
    int64_t num_heads;
    int64_t row_bytes;
    int64_t first_head;
} StagedRows;

// Where one head of one layer lies in staging.
typedef struct {
    char *rows;
    char *checksums;
    uint32_t head_hash;
} StagedHead;

INLINE int64_t layer_field(const StagedRows *op, int64_t layer, int field) {
    return *(int64_t *)at(&op->layers, layer, field);
}

INLINE StagedHead find_head(const StagedRows *op, int64_t layer, int64_t head) {
    int64_t rows_before = head * op->locations.size[0];
    uint32_t head_hash = layer_field(op, layer, 2) + op->first_head + head;
    return (StagedHead){op->staging.data + layer_field(op, layer, 0) + rows_before * op->row_bytes,
                        op->staging.data + layer_field(op, layer, 1) + rows_before * 4,
                        MIX(head_hash)};
}

static Error check_staging(const StagedRows *op) {
    int64_t rows = op->num_heads * op->locations.size[0];
    int64_t bytes = op->staging.size[0];
    for (int64_t layer = 0; layer < op->layers.size[0]; layer++) {
        int64_t rows_offset = layer_field(op, layer, 0);
        int64_t checksums_offset = layer_field(op, layer, 1);
        if (rows_offset < 0 || rows_offset > bytes - rows * op->row_bytes || checksums_offset < 0 ||
            checksums_offset > bytes - rows * 4) {
            return "a layer's rows or checksums lie outside staging";
        }
    }
    return NULL;
}

INLINE uint32_t word_at(const char *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

// For each of `count` dense rows, compute lanes that add up to
//
//     sum((w[i] ^ w[i] >> 16) * (2 * i + 1))
//
// As in Fletcher's checksum, a sum of running sums weights each vector by its position, which saves
// a multiplication for each vector.
INLINE void weighted_word_sums(int count, FloatVec *lanes, const char *rows, int64_t bytes,
                               const char *prefetch) {
    UintVec running[4] = {0};
    UintVec total[4] = {0};
    int64_t i = 0;
    for (; i + VECTOR_BYTES <= bytes; i += VECTOR_BYTES) {
        UNROLLED_FOR (int r = 0; r < count; r++) {
            if (r % 2 == 0) {
                __builtin_prefetch(prefetch + i * count + r * VECTOR_BYTES);
            }
            UintVec words = (UintVec)vec_load(rows + r * bytes + i);
            running[r] += words ^ words >> 16;
            total[r] += running[r];
        }
    }
    if (i < bytes) {
        UNROLLED_FOR (int r = 0; r < count; r++) {
            UintVec words = {0};
            for (int w = 0; i + 4 * w < bytes; w++) {
                words[w] = word_at(rows + r * bytes + i + 4 * w);
            }
            running[r] += words ^ words >> 16;
            total[r] += running[r];
        }
        i += VECTOR_BYTES;
    }
    UintVec odd = 2 * (UintVec)LANE_INDEX + 1 + (uint32_t)(i / 2);
    UNROLLED_FOR (int r = 0; r < count; r++) {
        lanes[r] = (FloatVec)(running[r] * odd - total[r] * (2 * LANES));
    }
}

INLINE FloatVec add_interleaved(FloatVec a, FloatVec b) {
    return (FloatVec)((UintVec)interleave(4, false, a, b) + (UintVec)interleave(4, true, a, b));
}

INLINE Quad weighted_row_sums(int count, const char *rows, int64_t bytes, const char *prefetch) {
    Quad pieces[LANES / 4];
    Quad sums = {0};
    if (bytes == 4) {  // such as an fp8 row's scale
        __builtin_prefetch(prefetch);
        memcpy(&sums, rows, 4 * count);
        return sums ^ sums >> 16;
    }
    FloatVec lanes[4] = {0};
    weighted_word_sums(count, lanes, rows, bytes, prefetch);
    FloatVec folded =
        add_interleaved(add_interleaved(lanes[0], lanes[2]), add_interleaved(lanes[1], lanes[3]));
    memcpy(pieces, &folded, sizeof folded);
    UNROLLED_FOR (int i = 0; i < LANES / 4; i++) {
        sums += pieces[i];
    }
    return sums;
}

// The checksums of `count` dense rows, which is 1 or 4. Their indices lie `stride` apart.
INLINE Quad checksums(int count, const char *rows, int64_t bytes, uint32_t head_hash,
                      const int32_t *indices, int64_t stride, const char *prefetch) {
    Quad sums = weighted_row_sums(count, rows, bytes, prefetch);
    Quad row_hashes = {0};
    UNROLLED_FOR (int r = 0; r < count; r++) {
        row_hashes[r] = indices[r * stride];
    }
    row_hashes += head_hash;
    return sums * 0x9E3779B1u + MIX(row_hashes);
}

// Write the checksums of `count` dense rows, the first of which is described by locations[first].
static void write_checksums(char *dst, const StagedRows *op, uint32_t head_hash, const char *rows,
                            int64_t first, int64_t count, const char *prefetch) {
    const int32_t *indices = at(&op->locations, first, 2);
    int64_t bytes = op->row_bytes;
    int64_t stride = op->locations.stride[0];
    int64_t r = 0;
    for (; r + 4 <= count; r += 4) {
        Quad sums = checksums(4, rows + r * bytes, bytes, head_hash, indices + r * stride, stride,
                              prefetch + r * bytes);
        memcpy(dst + 4 * r, &sums, 16);
    }
    for (; r < count; r++) {
        Quad sums = checksums(1, rows + r * bytes, bytes, head_hash, indices + r * stride, stride,
                              prefetch + r * bytes);
        memcpy(dst + 4 * r, &sums, 4);
    }
}

typedef struct {
    StagedRows staged;
    TensorView data;  // [pages, L, H, R, width]
} CopyRows;

static Error check_copy(const CopyRows *op) {
    const TensorView *locations = &op->staged.locations;
    for (int64_t row = 0; row < locations->size[0]; row++) {
        if (!in_range(int_at(locations, row, 0), op->data.size[0]) ||
            !in_range(int_at(locations, row, 1), op->data.size[3])) {
            return "a row's location lies outside the cache";
        }
    }
    return check_staging(&op->staged);
}

static int64_t run_length(const StagedRows *op, int64_t first) {
    const TensorView *locations = &op->locations;
    int64_t length = 1;
    int64_t max_length = min(RUN_BYTES / op->row_bytes, locations->size[0] - first);
    while (length < max_length &&
           int_at(locations, first + length, 0) == int_at(locations, first, 0) &&
           int_at(locations, first + length, 1) == int_at(locations, first, 1) + length) {
        length++;
    }
    return length;
}

INLINE Matrix paged_run(const CopyRows *op, int64_t layer, int64_t head, int64_t row) {
    const TensorView *data = &op->data;
    const TensorView *locations = &op->staged.locations;
    int64_t offset = head * data->stride[2] + int_at(locations, row, 1) * data->stride[3];
    return (Matrix){(char *)at(data, int_at(locations, row, 0), layer) + offset * data->item_size,
                    data->stride[3] * data->item_size, data->stride[4] * data->item_size};
}

// Rows [first, first + count) of one head. `prefetch` is the start of what will be read next.
typedef struct {
    StagedHead head;
    Matrix paged;
    Matrix staged;
    int64_t first;
    int64_t count;
    const char *prefetch;
} Run;

INLINE bool is_dense(Matrix matrix, int64_t item_size, int64_t rows, int64_t columns) {
    return matrix.column_step == item_size && (rows == 1 || matrix.row_step == columns * item_size);
}

static void gather_run(const CopyRows *op, const Run *run) {
    int64_t item_size = op->data.item_size;
    int64_t width = op->data.size[4];
    int64_t row_bytes = op->staged.row_bytes;
    _Alignas(CACHE_LINE) char buffer[RUN_BYTES];
    Matrix dense = run->paged;
    if (!is_dense(dense, item_size, run->count, width)) {
        dense = (Matrix){row_bytes <= RUN_BYTES ? buffer : run->staged.at, row_bytes, item_size};
        copy_matrix(item_size, dense, run->paged, run->count, width);
    }
    write_checksums(run->head.checksums + 4 * run->first, &op->staged, run->head.head_hash,
                    dense.at, run->first, run->count, run->prefetch);
    if (dense.at != run->staged.at) {
        copy_nontemporal(run->staged.at, dense.at, run->count * row_bytes, run->prefetch);
    }
}

static void scatter_run(const CopyRows *op, const Run *run) {
    int64_t item_size = op->data.item_size;
    int64_t width = op->data.size[4];
    int64_t bytes = run->count * width * item_size;
    _Alignas(CACHE_LINE) char buffer[RUN_BYTES];
    if (is_dense(run->paged, item_size, run->count, width)) {
        copy_nontemporal(run->paged.at, run->staged.at, bytes, run->prefetch);
    } else if (is_dense(transposed_view(run->paged), item_size, width, run->count) &&
               bytes <= RUN_BYTES) {
        copy_matrix(item_size, (Matrix){buffer, item_size, run->count * item_size}, run->staged,
                    run->count, width);
        copy_nontemporal(run->paged.at, buffer, bytes, run->prefetch);
    } else {
        copy_matrix(item_size, run->paged, run->staged, run->count, width);
    }
}

INLINE Error copy_layers(bool gathering, const CopyRows *op, int64_t start, int64_t stop) {
    const StagedRows *staged = &op->staged;
    int64_t rows = staged->locations.size[0];
    int64_t row_bytes = staged->row_bytes;
    for (int64_t layer = start; layer < stop; layer++) {
        for (int64_t first = 0, count; first < rows; first += count) {
            count = run_length(staged, first);
            int64_t next = first + count < rows ? first + count : 0;
            int64_t next_layer = next ? layer : min(layer + 1, stop - 1);
            for (int64_t h = 0; h < staged->num_heads; h++) {
                StagedHead head = find_head(staged, layer, h);
                Matrix dense = {head.rows + first * row_bytes, row_bytes, op->data.item_size};
                const char *prefetch =
                    gathering ? paged_run(op, next_layer, h, next).at
                              : find_head(staged, next_layer, h).rows + next * row_bytes;
                Run run = {head, paged_run(op, layer, h, first), dense, first, count, prefetch};
                (gathering ? gather_run : scatter_run)(op, &run);
            }
        }
    }
    fence_nontemporal();
    return NULL;
}

static Error gather_layers(const void *op, int64_t start, int64_t stop) {
    return copy_layers(true, op, start, stop);
}

static Error scatter_layers(const void *op, int64_t start, int64_t stop) {
    return copy_layers(false, op, start, stop);
}

// Run `work` on every layer. `op` must be the first field of the op's struct.
static Error for_each_layer(WorkFn *work, const StagedRows *op, int num_threads) {
    int64_t bytes = op->num_heads * op->locations.size[0] * op->row_bytes;
    return parallel_for(work, op, op->layers.size[0], bytes / 4, num_threads);
}

Error gather(const CopyRows *op, int num_threads) {
    Error error = check_copy(op);
    return error ? error : for_each_layer(gather_layers, &op->staged, num_threads);
}

Error scatter(const CopyRows *op, int num_threads) {
    Error error = check_copy(op);
    return error ? error : for_each_layer(scatter_layers, &op->staged, num_threads);
}

typedef struct {
    StagedRows staged;
    TensorView num_damaged;
} Verify;

static Error verify_layers(const void *arguments, int64_t start, int64_t stop) {
    const Verify *op = arguments;
    const StagedRows *staged = &op->staged;
    int64_t rows = staged->locations.size[0];
    for (int64_t layer = start; layer < stop; layer++) {
        int32_t num_damaged = 0;
        for (int64_t h = 0; h < staged->num_heads; h++) {
            StagedHead head = find_head(staged, layer, h);
            for (int64_t first = 0; first < rows; first += VERIFY_BATCH_ROWS) {
                int64_t count = min(VERIFY_BATCH_ROWS, rows - first);
                const char *dense = head.rows + first * staged->row_bytes;
                const char *stored = head.checksums + 4 * first;
                char sums[4 * VERIFY_BATCH_ROWS];
                write_checksums(sums, staged, head.head_hash, dense, first, count,
                                dense + PREFETCH_BYTES);
                if (memcmp(sums, stored, 4 * count) == 0) continue;
                for (int64_t i = 0; i < 4 * count; i += 4) {
                    num_damaged += word_at(sums + i) != word_at(stored + i);
                }
            }
        }
        *(int32_t *)at(&op->num_damaged, layer, 0) += num_damaged;
    }
    return NULL;
}

Error verify(const Verify *op, int num_threads) {
    Error error = check_staging(&op->staged);
    return error ? error : for_each_layer(verify_layers, &op->staged, num_threads);
}
