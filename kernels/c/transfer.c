// Rows between pages and staging, and their checksums. `Rows` in interface.py gives the format.
#include "vector.h"

// A run is rows that follow each other in one page. It is moved while it fits the first cache.
#define RUN_ROWS 16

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

INLINE uint32_t checksum(const Staged *op, Head head, int64_t row) {
    const char *bytes = head.rows + row * op->row_bytes;
    int64_t words = op->row_bytes / 4;
    Words sums = {0}, odd = 2 * (Words)LANE_INDEX + 1;
    for (int64_t i = 0; i < words; i += LANES, odd += 2 * LANES) {
        Words word = (Words)load_some(bytes + 4 * i, words - i, 0);
        sums += (word ^ word >> 16) * odd;
    }
    uint32_t sum = 0, identity = head.identity + int_at(&op->places, row, 2);
    UNROLLED for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum * 0x9E3779B1u + MIX(identity);
}

// A two-dimensional array of items. Steps are in bytes.
typedef struct {
    char *at;
    int64_t row_step, column_step;
} Grid;

INLINE Grid flipped(Grid grid) { return (Grid){grid.at, grid.column_step, grid.row_step}; }

INLINE char *cell(Grid grid, int64_t row, int64_t column) {
    return grid.at + row * grid.row_step + column * grid.column_step;
}

// One block of VECTOR_BYTES / item rows by 16 / item columns. Zipping the first half of the
// vectors with the second, once for each bit of their count, transposes them.
INLINE void transpose_block(int item, char *to, int64_t to_step, const char *from,
                            int64_t from_step) {
    const int count = 16 / item, rounds = item == 2 ? 3 : 2;
    Floats x[8], zipped[8];
    UNROLLED for (int i = 0; i < count; i++)
        x[i] = load_pieces(from + i * from_step, count * from_step);
    UNROLLED for (int round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < count; i++)
            zipped[i] = zip(item, i % 2, x[i / 2], x[i / 2 + count / 2]);
        UNROLLED for (int i = 0; i < count; i++) x[i] = zipped[i];
    }
    UNROLLED for (int i = 0; i < count; i++) save(to + i * to_step, x[i]);
}

// In registers where `from` is contiguous along its rows and `to` along its columns. Otherwise,
// and at the edges, item by item.
INLINE void rearrange(int item, Grid to, Grid from, int64_t rows, int64_t columns) {
    const int height = VECTOR_BYTES / item, width = 16 / item;
    bool transposed = item > 1 && from.column_step == item && to.row_step == item;
    int64_t whole_rows = transposed ? rows - rows % height : 0;
    int64_t whole_columns = columns - columns % width;
    for (int64_t r = 0; r < whole_rows; r += height)
        for (int64_t c = 0; c < whole_columns; c += width)
            transpose_block(item, cell(to, r, c), to.column_step, cell(from, r, c), from.row_step);
    for (int64_t r = whole_columns == columns ? whole_rows : 0; r < rows; r++)
        for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            memcpy(cell(to, r, c), cell(from, r, c), item);
}

static void copy_grid(int item, Grid to, Grid from, int64_t rows, int64_t columns) {
    if (to.column_step == item && from.column_step == item) {
        int64_t bytes = columns * item;
        if (to.row_step == bytes && from.row_step == bytes) bytes *= rows, rows = 1;
        for (int64_t r = 0; r < rows; r++) memcpy(cell(to, r, 0), cell(from, r, 0), bytes);
    } else if (from.column_step != item && from.row_step == item) {
        copy_grid(item, flipped(to), flipped(from), columns, rows);
    } else if (item == 4) {
        rearrange(4, to, from, rows, columns);
    } else if (item == 2) {
        rearrange(2, to, from, rows, columns);
    } else {
        rearrange(1, to, from, rows, columns);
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

static int64_t run_length(const View *places, int64_t first) {
    int64_t length = 1, most = min(RUN_ROWS, places->size[0] - first);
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

INLINE Fault move_layers(bool gathering, const Move *op, int64_t start, int64_t stop) {
    const Staged *staged = &op->staged;
    int64_t item = op->data.item, width = op->data.size[4];
    for (int64_t layer = start; layer < stop; layer++)
        for (int64_t row = 0, rows; row < staged->places.size[0]; row += rows) {
            rows = run_length(&staged->places, row);
            for (int64_t h = 0; h < staged->heads; h++) {
                Head head = find_head(staged, layer, h);
                Grid dense = {head.rows + row * staged->row_bytes, staged->row_bytes, item};
                Grid paged = paged_run(op, layer, h, row);
                copy_grid(item, gathering ? dense : paged, gathering ? paged : dense, rows, width);
                for (int64_t r = row; gathering && r < row + rows; r++) {
                    uint32_t sum = checksum(staged, head, r);
                    memcpy(head.checksums + 4 * r, &sum, sizeof sum);
                }
            }
        }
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
    for (int64_t layer = start; layer < stop; layer++) {
        int32_t damaged = 0;
        for (int64_t h = 0; h < op->staged.heads; h++) {
            Head head = find_head(&op->staged, layer, h);
            for (int64_t row = 0; row < op->staged.places.size[0]; row++) {
                uint32_t sum = checksum(&op->staged, head, row);
                damaged += memcmp(head.checksums + 4 * row, &sum, sizeof sum) != 0;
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
