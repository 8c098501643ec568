// The ops that work on each token by itself.
#include <math.h>

#include "vector.h"

typedef struct {
    View out, x, gain;
    int64_t heads;  // 1 if x is [T, D]
    double epsilon;
    int64_t add;
} Norm;

static Fault norm_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Norm *op = arguments;
    int64_t size = op->gain.size[0];
    const float *gain = (const float *)op->gain.data;
    for (int64_t token = start; token < stop; token++)
        for (int64_t head = 0; head < op->heads; head++) {
            float *x = at(&op->x, token, head), *out = at(&op->out, token, head);
            Floats squares = splat(0);
            for (int64_t i = 0; i < size; i += LANES) {
                Floats value = load_some(x + i, size - i, 0);
                squares = multiply_add(value, value, squares);
            }
            float scale = 1 / sqrtf(sum_of(squares) / size + (float)op->epsilon);
            for (int64_t i = 0; i < size; i += LANES) {
                Floats y = load_some(x + i, size - i, 0) * scale * load_some(gain + i, size - i, 0);
                save_some(out + i, op->add ? load_some(out + i, size - i, 0) + y : y, size - i);
            }
        }
    return NULL;
}

Fault rms_norm(const Norm *op, int threads) {
    return parallel(norm_tokens, op, op->x.size[0], op->heads * op->gain.size[0], threads);
}

typedef struct {
    View x, angles, positions;
    int64_t interleaved;
} Rope;

static void rotate_halves(float *x, const float *cosines, const float *sines, int64_t pairs) {
    for (int64_t i = 0; i < pairs; i += LANES) {
        int64_t left = pairs - i;
        Floats a = load_some(x + i, left, 0), b = load_some(x + pairs + i, left, 0);
        Floats cosine = load_some(cosines + i, left, 0), sine = load_some(sines + i, left, 0);
        save_some(x + i, a * cosine - b * sine, left);
        save_some(x + pairs + i, b * cosine + a * sine, left);
    }
}

static void rotate_neighbours(float *x, const float *cosines, const float *sines, int64_t pairs) {
    for (int64_t i = 0; i < pairs; i++) {
        float a = x[2 * i], b = x[2 * i + 1];
        x[2 * i] = a * cosines[i] - b * sines[i];
        x[2 * i + 1] = b * cosines[i] + a * sines[i];
    }
}

static Fault rope_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Rope *op = arguments;
    for (int64_t token = start; token < stop; token++) {
        int64_t position = int_at(&op->positions, token, 0);
        if (!resolve(&position, op->angles.size[0])) return "rope: a position has no angles";
        for (int64_t head = 0; head < op->x.size[1]; head++)
            (op->interleaved ? rotate_neighbours : rotate_halves)(
                at(&op->x, token, head), at(&op->angles, position, 0), at(&op->angles, position, 1),
                op->angles.size[2]);
    }
    return NULL;
}

Fault rope(const Rope *op, int threads) {
    return parallel(rope_tokens, op, op->x.size[0], op->x.size[1] * op->angles.size[2], threads);
}

// An activation is sigmoid(linear * x + cubic * x**3), times x unless it is `bare`.
typedef struct {
    View out, gate, up;
    double linear, cubic;
    int64_t bare;
    double limit, shift;
} Gate;

static Fault gate_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Gate *op = arguments;
    int64_t size = op->out.size[1];
    Floats linear = splat(op->linear), cubic = splat(op->cubic);
    Floats limit = splat(op->limit), shift = splat(op->shift);
    for (int64_t token = start; token < stop; token++) {
        float *out = at(&op->out, token, 0);
        const float *gate = at(&op->gate, token, 0), *up = at(&op->up, token, 0);
        for (int64_t i = 0; i < size; i += LANES) {
            Floats x = smaller(limit, load_some(gate + i, size - i, 0));
            Floats y = smaller(limit, larger(-limit, load_some(up + i, size - i, 0))) + shift;
            Floats inner = multiply_add(cubic * x, x, linear) * x;
            save_some(out + i, times_sigmoid(op->bare ? splat(1) : x, inner) * y, size - i);
        }
    }
    return NULL;
}

Fault gate(const Gate *op, int threads) {
    return parallel(gate_tokens, op, op->out.size[0], 2 * op->out.size[1], threads);
}

typedef struct {
    View out, x, index;
} Take;

Fault take(const Take *op, int threads) {
    (void)threads;
    for (int64_t row = 0; row < op->out.size[0]; row++) {
        int64_t index = int_at(&op->index, row, 0);
        if (!resolve(&index, op->x.size[0])) return "take: an index is out of range";
        memmove(at(&op->out, row, 0), at(&op->x, index, 0), op->x.size[1] * op->x.item);
    }
    return NULL;
}
