// Ops that treat each token separately.
#include <math.h>

#include "vector.h"

typedef struct {
    TensorView out;
    TensorView x;
    TensorView gain;
    int64_t heads;  // 1 if x is [T, D]
    double epsilon;
    int64_t add;
} Norm;

static Error norm_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Norm *op = arguments;
    int64_t size = op->gain.size[0];
    const float *gain = (const float *)op->gain.data;
    for (int64_t token = start; token < stop; token++) {
        for (int64_t head = 0; head < op->heads; head++) {
            float *x = at(&op->x, token, head);
            float *out = at(&op->out, token, head);
            FloatVec squares = splat(0);
            for (int64_t i = 0; i < size; i += LANES) {
                FloatVec value = load_partial(x + i, size - i, 0);
                squares = fmadd(value, value, squares);
            }
            float scale = 1 / sqrtf(reduce_sum(squares) / size + (float)op->epsilon);
            for (int64_t i = 0; i < size; i += LANES) {
                FloatVec y =
                    load_partial(x + i, size - i, 0) * scale * load_partial(gain + i, size - i, 0);
                store_partial(out + i, op->add ? load_partial(out + i, size - i, 0) + y : y,
                              size - i);
            }
        }
    }
    return NULL;
}

Error rms_norm(const Norm *op, int num_threads) {
    return parallel_for(norm_tokens, op, op->x.size[0], op->heads * op->gain.size[0], num_threads);
}

typedef struct {
    TensorView x;
    TensorView cos_sin;
    TensorView positions;
    int64_t interleaved;
} Rope;

static void rotate_halves(float *x, const float *cosines, const float *sines, int64_t pairs) {
    for (int64_t i = 0; i < pairs; i += LANES) {
        int64_t remaining = pairs - i;
        FloatVec a = load_partial(x + i, remaining, 0);
        FloatVec b = load_partial(x + pairs + i, remaining, 0);
        FloatVec cosine = load_partial(cosines + i, remaining, 0);
        FloatVec sine = load_partial(sines + i, remaining, 0);
        store_partial(x + i, a * cosine - b * sine, remaining);
        store_partial(x + pairs + i, b * cosine + a * sine, remaining);
    }
}

static void rotate_neighbours(float *x, const float *cosines, const float *sines, int64_t pairs) {
    for (int64_t i = 0; i < pairs; i++) {
        float a = x[2 * i];
        float b = x[2 * i + 1];
        x[2 * i] = a * cosines[i] - b * sines[i];
        x[2 * i + 1] = b * cosines[i] + a * sines[i];
    }
}

static Error rope_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Rope *op = arguments;
    for (int64_t token = start; token < stop; token++) {
        int64_t position = int_at(&op->positions, token, 0);
        if (!wrap_index(&position, op->cos_sin.size[0])) {
            return "rope: a position lies outside the cos_sin table";
        }
        for (int64_t head = 0; head < op->x.size[1]; head++) {
            float *x = at(&op->x, token, head);
            const float *cosines = at(&op->cos_sin, position, 0);
            const float *sines = at(&op->cos_sin, position, 1);
            if (op->interleaved) {
                rotate_neighbours(x, cosines, sines, op->cos_sin.size[2]);
            } else {
                rotate_halves(x, cosines, sines, op->cos_sin.size[2]);
            }
        }
    }
    return NULL;
}

Error rope(const Rope *op, int num_threads) {
    return parallel_for(rope_tokens, op, op->x.size[0], op->x.size[1] * op->cos_sin.size[2],
                        num_threads);
}

// An activation is sigmoid(linear * x + cubic * x**3), times x unless `sigmoid_only` is set.
typedef struct {
    TensorView out;
    TensorView gate;
    TensorView up;
    double linear;
    double cubic;
    int64_t sigmoid_only;
    double limit;
    double shift;
} ActAndMul;

static Error act_and_mul_tokens(const void *arguments, int64_t start, int64_t stop) {
    const ActAndMul *op = arguments;
    int64_t size = op->out.size[1];
    FloatVec linear = splat(op->linear);
    FloatVec cubic = splat(op->cubic);
    FloatVec limit = splat(op->limit);
    FloatVec shift = splat(op->shift);
    for (int64_t token = start; token < stop; token++) {
        float *out = at(&op->out, token, 0);
        const float *gate = at(&op->gate, token, 0);
        const float *up = at(&op->up, token, 0);
        for (int64_t i = 0; i < size; i += LANES) {
            FloatVec x = vec_min(limit, load_partial(gate + i, size - i, 0));
            FloatVec y = vec_min(limit, vec_max(-limit, load_partial(up + i, size - i, 0))) + shift;
            FloatVec inner = fmadd(cubic * x, x, linear) * x;
            store_partial(out + i, times_sigmoid(op->sigmoid_only ? splat(1) : x, inner) * y,
                          size - i);
        }
    }
    return NULL;
}

Error act_and_mul(const ActAndMul *op, int num_threads) {
    return parallel_for(act_and_mul_tokens, op, op->out.size[0], 2 * op->out.size[1], num_threads);
}

typedef struct {
    TensorView out;
    TensorView gate;
    TensorView up;
    double gate_limit;
    double up_limit;
} SituAndMul;

// limit * tanh(x / limit). Near zero a series is used, because the sigmoid's form cancels there.
INLINE FloatVec soft_clamp(FloatVec x, float limit) {
    FloatVec ratio = x / limit;
    FloatVec square = ratio * ratio;
    FloatVec series = ratio * (1 + square * (square * (2.0f / 15) - 1.0f / 3));
    return limit * blend(square < 0.01f, series, 2 * sigmoid(2 * ratio) - 1);
}

static Error situ_and_mul_tokens(const void *arguments, int64_t start, int64_t stop) {
    const SituAndMul *op = arguments;
    int64_t size = op->out.size[1];
    for (int64_t token = start; token < stop; token++) {
        float *out = at(&op->out, token, 0);
        const float *gate = at(&op->gate, token, 0);
        const float *up = at(&op->up, token, 0);
        for (int64_t i = 0; i < size; i += LANES) {
            FloatVec x = load_partial(gate + i, size - i, 0);
            FloatVec y = soft_clamp(load_partial(up + i, size - i, 0), op->up_limit);
            store_partial(out + i, times_sigmoid(soft_clamp(x, op->gate_limit), x) * y, size - i);
        }
    }
    return NULL;
}

Error situ_and_mul(const SituAndMul *op, int num_threads) {
    return parallel_for(situ_and_mul_tokens, op, op->out.size[0], 6 * op->out.size[1], num_threads);
}

typedef struct {
    TensorView out;
    TensorView sums;
    TensorView query;
    double epsilon;
} AttendResiduals;

static float score_residual(const AttendResiduals *op, const float *sum) {
    int64_t size = op->out.size[1];
    const float *query = (const float *)op->query.data;
    FloatVec squares = splat(0);
    FloatVec products = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        FloatVec value = load_partial(sum + i, size - i, 0);
        squares = fmadd(value, value, squares);
        products = fmadd(value, load_partial(query + i, size - i, 0), products);
    }
    return reduce_sum(products) / sqrtf(reduce_sum(squares) / size + (float)op->epsilon);
}

static Error attend_residuals_tokens(const void *arguments, int64_t start, int64_t stop) {
    const AttendResiduals *op = arguments;
    int64_t size = op->out.size[1];
    int64_t num_sums = op->sums.size[1];
    float weights[num_sums];
    for (int64_t token = start; token < stop; token++) {
        float best = -INFINITY;
        for (int64_t b = 0; b < num_sums; b++) {
            weights[b] = score_residual(op, at(&op->sums, token, b));
            best = weights[b] > best ? weights[b] : best;
        }
        float total = 0;
        for (int64_t b = 0; b < num_sums; b++) {
            weights[b] = expf(weights[b] - best);
            total += weights[b];
        }
        float *out = at(&op->out, token, 0);
        for (int64_t i = 0; i < size; i += LANES) {
            FloatVec mixed = splat(0);
            for (int64_t b = 0; b < num_sums; b++) {
                const float *sum = at(&op->sums, token, b);
                mixed = fmadd(splat(weights[b]), load_partial(sum + i, size - i, 0), mixed);
            }
            store_partial(out + i, mixed / total, size - i);
        }
    }
    return NULL;
}

Error attend_residuals(const AttendResiduals *op, int num_threads) {
    return parallel_for(attend_residuals_tokens, op, op->out.size[0],
                        op->sums.size[1] * op->out.size[1], num_threads);
}

typedef struct {
    TensorView out;
    TensorView x;
    TensorView index;
} IndexSelect;

Error index_select(const IndexSelect *op, int num_threads) {
    (void)num_threads;
    for (int64_t row = 0; row < op->out.size[0]; row++) {
        int64_t index = int_at(&op->index, row, 0);
        if (!wrap_index(&index, op->x.size[0])) return "index_select: an index is out of range";
        memmove(at(&op->out, row, 0), at(&op->x, index, 0), op->x.size[1] * op->x.item_size);
    }
    return NULL;
}
