// Ops for mixtures of experts and for hyper-connections.
#include <stdlib.h>

#include "matmul.h"
#include "topk.h"

enum { OTHER_RANK = -1 };  // the id of an expert that this rank does not hold

typedef struct {
    TensorView packed;
    TensorView bias;
} Expert;

typedef struct {
    TensorView out;
    TensorView x;
    TensorView experts;   // each row is an Expert
    TensorView topk_ids;  // or empty
} GroupedMatmul;

// A block holds some of the pairs that chose one expert. A pair is token * top_k + choice.
typedef struct {
    const Expert *expert;
    const int64_t *pairs;
    int64_t count;
} ExpertBlock;

typedef struct {
    const GroupedMatmul *op;
    const ExpertBlock *blocks;
    int64_t num_groups;  // of an expert's columns
    int64_t max_block_pairs;
} GroupedPlan;

INLINE TensorView matrix_at(float *data, int64_t rows, int64_t columns) {
    return (TensorView){(char *)data, FLOAT32, 4, {rows, columns}, {columns, 1}};
}

// Gather a block's inputs, multiply them by column groups [start, stop), and scatter the results.
static void multiply_block(const GroupedMatmul *op, ExpertBlock block, int64_t start, int64_t stop,
                           float *scratch) {
    int64_t top_k = op->x.size[1];
    int64_t depth = op->x.size[2];
    int64_t outputs = op->out.size[2];
    Matmul matmul = {matrix_at(scratch + block.count * depth, block.count, outputs),
                     matrix_at(scratch, block.count, depth), block.expert->packed,
                     block.expert->bias, false};
    for (int64_t r = 0; r < block.count; r++) {
        memcpy(at(&matmul.x, r, 0), at(&op->x, block.pairs[r] / top_k, block.pairs[r] % top_k),
               4 * depth);
    }
    multiply_groups(&matmul, start, stop);
    int64_t first = start * GROUP_PANELS * PANEL;
    int64_t last = min(stop * GROUP_PANELS * PANEL, outputs);
    for (int64_t r = 0; r < block.count; r++) {
        float *out = at(&op->out, block.pairs[r] / top_k, block.pairs[r] % top_k);
        memcpy(out + first, at(&matmul.out, r, first), 4 * (last - first));
    }
}

// A work item is one column group of one block.
static Error multiply_experts(const void *arguments, int64_t start, int64_t stop) {
    const GroupedPlan *plan = arguments;
    float *scratch =
        malloc(4 * plan->max_block_pairs * (plan->op->x.size[2] + plan->op->out.size[2]));
    if (!scratch) return NO_MEMORY;
    for (int64_t item = start, count; item < stop; item += count) {
        int64_t first = item % plan->num_groups;
        count = min(plan->num_groups - first, stop - item);
        multiply_block(plan->op, plan->blocks[item / plan->num_groups], first, first + count,
                       scratch);
    }
    free(scratch);
    return NULL;
}

INLINE int64_t expert_of(const GroupedMatmul *op, int64_t pair) {
    int64_t top_k = op->x.size[1];
    return op->topk_ids.size[0] ? int_at(&op->topk_ids, pair / top_k, pair % top_k) : pair % top_k;
}

// Sort the pairs by expert, split them into blocks, and multiply. `sorted` and `blocks` each have
// room for one entry for each pair.
static Error group_and_multiply(const GroupedMatmul *op, int64_t *sorted, ExpertBlock *blocks,
                                int num_threads) {
    int64_t num_experts = op->experts.size[0];
    int64_t num_pairs = op->x.size[0] * op->x.size[1];
    int64_t depth = op->x.size[2];
    int64_t starts[num_experts + 1];
    int64_t num_blocks = 0;
    memset(starts, 0, sizeof starts);
    for (int64_t pair = 0; pair < num_pairs; pair++) {
        if (expert_of(op, pair) == OTHER_RANK) continue;
        if (!in_range(expert_of(op, pair), num_experts)) {
            return "an expert id lies outside the stack";
        }
        starts[expert_of(op, pair)]++;
    }
    for (int64_t m = 0; m < num_experts; m++) {
        starts[m + 1] += starts[m];
    }
    int64_t num_local_pairs = starts[num_experts];
    if (num_local_pairs == 0) return NULL;
    for (int64_t pair = num_pairs - 1; pair >= 0; pair--) {
        if (expert_of(op, pair) == OTHER_RANK) continue;
        sorted[--starts[expert_of(op, pair)]] = pair;
    }

    GroupedPlan plan = {op, blocks, ceil_div(op->out.size[2], GROUP_PANELS * PANEL), 0};
    for (int64_t m = 0; m < num_experts; m++) {
        int64_t num_expert_pairs = starts[m + 1] - starts[m];
        int64_t num_cuts = count_blocks(num_expert_pairs, depth);
        for (int64_t cut = 0; cut < num_cuts; cut++) {
            int64_t first = cut * num_expert_pairs / num_cuts;
            int64_t size = (cut + 1) * num_expert_pairs / num_cuts - first;
            blocks[num_blocks++] =
                (ExpertBlock){at(&op->experts, m, 0), sorted + starts[m] + first, size};
            plan.max_block_pairs = max(plan.max_block_pairs, size);
        }
    }
    int64_t cost = max(6, num_local_pairs / num_blocks) * GROUP_PANELS * depth;
    return parallel_for(multiply_experts, &plan, num_blocks * plan.num_groups, cost, num_threads);
}

Error grouped_matmul(const GroupedMatmul *op, int num_threads) {
    int64_t num_pairs = op->x.size[0] * op->x.size[1];
    if (num_pairs == 0) return NULL;
    int64_t *sorted = malloc(num_pairs * (sizeof *sorted + sizeof(ExpertBlock)));
    if (!sorted) return NO_MEMORY;
    Error error = group_and_multiply(op, sorted, (ExpertBlock *)(sorted + num_pairs), num_threads);
    free(sorted);
    return error;
}

// `out` must be padded to whole vectors.
static void softmax(float *out, const float *x, int64_t size) {
    FloatVec maxima = splat(-INFINITY);
    FloatVec sums = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        maxima = vec_max(load_partial(x + i, size - i, -INFINITY), maxima);
    }
    float max_value = reduce_max(maxima);
    for (int64_t i = 0; i < size; i += LANES) {
        vec_store(out + i, vec_exp(load_partial(x + i, size - i, -INFINITY) - max_value));
        sums += vec_load(out + i);
    }
    float total = reduce_sum(sums);
    for (int64_t i = 0; i < size; i += LANES) {
        vec_store(out + i, vec_load(out + i) / total);
    }
}

typedef struct {
    TensorView topk_ids;
    TensorView topk_weights;
    TensorView logits;
    TensorView bias;  // or empty
    int64_t softmax;
    int64_t num_groups;
    int64_t topk_groups;
    int64_t renormalise;
    double scale;
    int64_t first_local;
    int64_t num_local;
    int64_t num_experts;  // any further logit is the shared expert's gate
    int64_t top_k;        // any further id or weight is the shared expert's
} Route;

// Fill `kept` with the groups whose two best experts have the largest sums.
static void choose_groups(const Route *op, SortKey *kept, const float *ranking_scores,
                          int64_t group_size) {
    memset(kept, 0, op->topk_groups * sizeof *kept);
    for (int64_t group = 0; group < op->num_groups; group++, ranking_scores += group_size) {
        float sum = 0;
        if (op->topk_groups < op->num_groups) {
            SortKey top_two[2] = {0};
            for (int64_t e = 0; e < group_size; e++) {
                heap_offer(top_two, 2, make_sort_key(ranking_scores[e], e));
            }
            sum = ranking_scores[index_of(top_two[0])] + ranking_scores[index_of(top_two[1])];
        }
        heap_offer(kept, op->topk_groups, make_sort_key(sum, group));
    }
}

static void route_token(const Route *op, int64_t token) {
    int64_t num_experts = op->num_experts;
    int64_t top_k = op->top_k;
    int64_t group_size = num_experts / op->num_groups;
    const float *logits = at(&op->logits, token, 0);
    float scores[num_experts + LANES];
    float ranking_scores[num_experts];
    if (op->softmax) {
        softmax(scores, logits, num_experts);
    } else {
        for (int64_t e = 0; e < num_experts; e += LANES) {
            vec_store(scores + e, sigmoid(load_partial(logits + e, num_experts - e, 0)));
        }
    }
    for (int64_t e = 0; e < num_experts; e++) {
        ranking_scores[e] = op->bias.size[0] ? scores[e] + float_at(&op->bias, e, 0) : logits[e];
    }

    SortKey kept[op->topk_groups];
    SortKey best[top_k];
    choose_groups(op, kept, ranking_scores, group_size);
    memset(best, 0, sizeof best);
    for (int64_t g = 0; g < op->topk_groups; g++) {
        int64_t first = index_of(kept[g]) * group_size;
        for (int64_t e = first; e < first + group_size; e++) {
            heap_offer(best, top_k, make_sort_key(ranking_scores[e], e));
        }
    }
    sort_heap(best, top_k);

    float sum = 0;
    float *topk_weights = at(&op->topk_weights, token, 0);
    for (int64_t c = 0; c < top_k; c++) {
        topk_weights[c] = scores[index_of(best[c])];
        sum += topk_weights[c];
    }
    for (int64_t c = 0; c < top_k; c++) {
        float weight = topk_weights[c] / (op->renormalise ? sum + 1e-20f : 1) * (float)op->scale;
        int64_t local_id = index_of(best[c]) - op->first_local;
        bool is_local = in_range(local_id, op->num_local);
        *(int32_t *)at(&op->topk_ids, token, c) = is_local ? local_id : OTHER_RANK;
        topk_weights[c] = is_local ? weight : 0;
    }
    if (op->topk_ids.size[1] > top_k) *(int32_t *)at(&op->topk_ids, token, top_k) = op->num_local;
    if (op->topk_weights.size[1] > top_k) {
        bool is_gated = op->logits.size[1] > num_experts;
        topk_weights[top_k] = is_gated ? sigmoid(splat(logits[num_experts]))[0] : 1;
    }
}

static Error route_tokens(const void *op, int64_t start, int64_t stop) {
    for (int64_t token = start; token < stop; token++) {
        route_token(op, token);
    }
    return NULL;
}

Error route(const Route *op, int num_threads) {
    return parallel_for(route_tokens, op, op->logits.size[0], 12 * op->logits.size[1], num_threads);
}

typedef struct {
    TensorView out;
    TensorView x;
    TensorView weights;
    int64_t add;
} WeightedSum;

static Error weighted_sum_tokens(const void *arguments, int64_t start, int64_t stop) {
    const WeightedSum *op = arguments;
    int64_t size = op->out.size[2];
    int64_t inputs = op->x.size[1];
    int64_t stride = op->x.stride[1];
    for (int64_t token = start; token < stop; token++) {
        for (int64_t a = 0; a < op->out.size[1]; a++) {
            const float *weights = at(&op->weights, token, a);
            const float *x = at(&op->x, token, 0);
            float *out = at(&op->out, token, a);
            for (int64_t i = 0; i < size; i += LANES) {
                int64_t remaining = size - i;
                FloatVec sum = splat(0);
                for (int64_t b = 0; b < inputs; b++) {
                    if (weights[b] == 0) continue;
                    sum = fmadd(splat(weights[b]), load_partial(x + b * stride + i, remaining, 0),
                                sum);
                }
                store_partial(out + i, op->add ? load_partial(out + i, remaining, 0) + sum : sum,
                              remaining);
            }
        }
    }
    return NULL;
}

Error weighted_sum(const WeightedSum *op, int num_threads) {
    int64_t cost = op->out.size[1] * op->x.size[1] * op->x.size[2] / 4;
    return parallel_for(weighted_sum_tokens, op, op->out.size[0], cost, num_threads);
}

typedef struct {
    TensorView read;
    TensorView carry;
    TensorView logits;
    TensorView scale;
    TensorView bias;
    int64_t iterations;
    double epsilon;
} HyperConnectionWeights;

// Divide each line (row or column) of a square matrix by its sum. This is one Sinkhorn pass.
static void normalise_lines(float *square, int64_t size, int64_t line_stride, int64_t item_stride,
                            float epsilon) {
    for (float *line = square; line < square + size * line_stride; line += line_stride) {
        float sum = 0;
        for (int64_t i = 0; i < size; i++) {
            sum += line[i * item_stride];
        }
        for (int64_t i = 0; i < size; i++) {
            line[i * item_stride] /= sum + epsilon;
        }
    }
}

static Error hyper_connection_tokens(const void *arguments, int64_t start, int64_t stop) {
    const HyperConnectionWeights *op = arguments;
    int64_t num_streams = op->read.size[1];
    float parts[(2 + num_streams) * num_streams];
    float *square = parts + 2 * num_streams;
    float row[num_streams + LANES];
    float epsilon = op->epsilon;
    for (int64_t token = start; token < stop; token++) {
        for (int64_t i = 0; i < (2 + num_streams) * num_streams; i++) {
            parts[i] = float_at(&op->logits, token, i) * float_at(&op->scale, i, 0) +
                       float_at(&op->bias, i, 0);
        }
        for (int64_t i = 0; i < num_streams; i++) {
            softmax(row, square + i * num_streams, num_streams);
            for (int64_t j = 0; j < num_streams; j++) {
                square[i * num_streams + j] = row[j] + epsilon;
            }
        }
        for (int64_t pass = 0; pass < 2 * op->iterations - 1; pass++) {
            normalise_lines(square, num_streams, pass % 2 ? num_streams : 1,
                            pass % 2 ? 1 : num_streams, epsilon);
        }
        for (int64_t i = 0; i < num_streams; i++) {
            *(float *)at(&op->read, token, i) = sigmoid(splat(parts[i]))[0] + epsilon;
            float *carry = at(&op->carry, token, i);
            for (int64_t j = 0; j < num_streams; j++) {
                carry[j] = square[j * num_streams + i];
            }
            carry[num_streams] = 2 * sigmoid(splat(parts[num_streams + i]))[0];
        }
    }
    return NULL;
}

Error hyper_connection_weights(const HyperConnectionWeights *op, int num_threads) {
    int64_t cost = 8 * op->iterations * op->logits.size[1];
    return parallel_for(hyper_connection_tokens, op, op->read.size[0], cost, num_threads);
}
