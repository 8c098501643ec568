// Experts and residual streams: choosing, multiplying by what was chosen, and mixing.
#include <stdlib.h>

#include "matmul.h"
#include "rank.h"

typedef struct {
    View packed, bias;
} Member;

typedef struct {
    View out, x;
    View members;  // a row is a Member
    View choices;  // or empty
} MatmulStack;

// A pair is token * C + choice. A block is some of the pairs that chose one member.
typedef struct {
    const Member *member;
    const int64_t *pairs;
    int64_t count;
} Block;

typedef struct {
    const MatmulStack *op;
    const Block *blocks;
    int64_t groups;  // of a member's columns
    int64_t most;    // pairs in a block
} Grouping;

INLINE View matrix_at(float *data, int64_t rows, int64_t columns) {
    return (View){(char *)data, FLOAT32, 4, {rows, columns}, {columns, 1}};
}

// Gather a block's inputs, multiply them by some groups of columns, and hand out the results.
static void multiply_block(const MatmulStack *op, Block block, int64_t start, int64_t stop,
                           float *scratch) {
    int64_t chosen = op->x.size[1], depth = op->x.size[2], outputs = op->out.size[2];
    Matmul one = {matrix_at(scratch + block.count * depth, block.count, outputs),
                  matrix_at(scratch, block.count, depth), block.member->packed, block.member->bias,
                  false};
    for (int64_t r = 0; r < block.count; r++)
        memcpy(at(&one.x, r, 0), at(&op->x, block.pairs[r] / chosen, block.pairs[r] % chosen),
               4 * depth);
    multiply_groups(&one, start, stop);
    int64_t first = start * GROUP * PANEL, last = min(stop * GROUP * PANEL, outputs);
    for (int64_t r = 0; r < block.count; r++) {
        float *out = at(&op->out, block.pairs[r] / chosen, block.pairs[r] % chosen);
        memcpy(out + first, at(&one.out, r, first), 4 * (last - first));
    }
}

// An item is one group of columns of one block.
static Fault multiply_members(const void *arguments, int64_t start, int64_t stop) {
    const Grouping *plan = arguments;
    float *scratch = malloc(4 * plan->most * (plan->op->x.size[2] + plan->op->out.size[2]));
    if (!scratch) return NO_MEMORY;
    for (int64_t item = start, count; item < stop; item += count) {
        int64_t first = item % plan->groups;
        count = min(plan->groups - first, stop - item);
        multiply_block(plan->op, plan->blocks[item / plan->groups], first, first + count, scratch);
    }
    free(scratch);
    return NULL;
}

INLINE int64_t choice_of(const MatmulStack *op, int64_t pair) {
    int64_t chosen = op->x.size[1];
    return op->choices.size[0] ? int_at(&op->choices, pair / chosen, pair % chosen) : pair % chosen;
}

// Both buffers have room for an entry for each pair.
static Fault group_and_multiply(const MatmulStack *op, int64_t *sorted, Block *blocks,
                                int threads) {
    int64_t members = op->members.size[0], pairs = op->x.size[0] * op->x.size[1];
    int64_t depth = op->x.size[2], starts[members + 1], count = 0;
    memset(starts, 0, sizeof starts);
    for (int64_t pair = 0; pair < pairs; pair++) {
        if (!within(choice_of(op, pair), members)) return "a choice lies outside the stack";
        starts[choice_of(op, pair)]++;
    }
    for (int64_t m = 0; m < members; m++) starts[m + 1] += starts[m];
    for (int64_t pair = pairs - 1; pair >= 0; pair--) sorted[--starts[choice_of(op, pair)]] = pair;

    Grouping plan = {op, blocks, divide_up(op->out.size[2], GROUP * PANEL), 0};
    for (int64_t m = 0; m < members; m++) {
        int64_t own = starts[m + 1] - starts[m], cuts = count_blocks(own, depth);
        for (int64_t cut = 0; cut < cuts; cut++) {
            int64_t first = cut * own / cuts, size = (cut + 1) * own / cuts - first;
            blocks[count++] = (Block){at(&op->members, m, 0), sorted + starts[m] + first, size};
            plan.most = max(plan.most, size);
        }
    }
    int64_t cost = max(6, pairs / count) * GROUP * depth;
    return parallel(multiply_members, &plan, count * plan.groups, cost, threads);
}

Fault matmul_stack(const MatmulStack *op, int threads) {
    int64_t pairs = op->x.size[0] * op->x.size[1];
    if (pairs == 0) return NULL;
    int64_t *sorted = malloc(pairs * (sizeof *sorted + sizeof(Block)));
    if (!sorted) return NO_MEMORY;
    Fault fault = group_and_multiply(op, sorted, (Block *)(sorted + pairs), threads);
    free(sorted);
    return fault;
}

// `out` has room for whole vectors.
static void softmax(float *out, const float *x, int64_t size) {
    Floats top = splat(-INFINITY), sums = splat(0);
    for (int64_t i = 0; i < size; i += LANES)
        top = larger(load_some(x + i, size - i, -INFINITY), top);
    float largest = largest_of(top);
    for (int64_t i = 0; i < size; i += LANES) {
        save(out + i, exponential(load_some(x + i, size - i, -INFINITY) - largest));
        sums += load(out + i);
    }
    float total = sum_of(sums);
    for (int64_t i = 0; i < size; i += LANES) save(out + i, load(out + i) / total);
}

typedef struct {
    View choices, shares, logits;
    View bias;  // or empty
    int64_t softmax, groups, kept_groups, normalise;
    double scale;
} Route;

// Fill `kept` with the groups whose two best experts have the largest sums.
static void choose_groups(const Route *op, Rank *kept, const float *merits, int64_t size) {
    memset(kept, 0, op->kept_groups * sizeof *kept);
    for (int64_t group = 0; group < op->groups; group++, merits += size) {
        float sum = 0;
        if (op->kept_groups < op->groups) {
            Rank two[2] = {0};
            for (int64_t e = 0; e < size; e++) offer(two, 2, rank_of(merits[e], e));
            sum = merits[index_of(two[0])] + merits[index_of(two[1])];
        }
        offer(kept, op->kept_groups, rank_of(sum, group));
    }
}

static void route_token(const Route *op, int64_t token) {
    int64_t experts = op->logits.size[1], chosen = op->choices.size[1], size = experts / op->groups;
    const float *logits = at(&op->logits, token, 0);
    float scores[experts + LANES], merits[experts];
    if (op->softmax)
        softmax(scores, logits, experts);
    else
        for (int64_t e = 0; e < experts; e += LANES)
            save(scores + e, sigmoid(load_some(logits + e, experts - e, 0)));
    for (int64_t e = 0; e < experts; e++)
        merits[e] = op->bias.size[0] ? scores[e] + float_at(&op->bias, e, 0) : logits[e];

    Rank kept[op->kept_groups], best[chosen];
    choose_groups(op, kept, merits, size);
    memset(best, 0, sizeof best);
    for (int64_t g = 0; g < op->kept_groups; g++)
        for (int64_t first = index_of(kept[g]) * size, e = first; e < first + size; e++)
            offer(best, chosen, rank_of(merits[e], e));
    sort_heap(best, chosen);

    float sum = 0, *shares = at(&op->shares, token, 0);
    for (int64_t c = 0; c < chosen; c++) {
        *(int32_t *)at(&op->choices, token, c) = index_of(best[c]);
        sum += shares[c] = scores[index_of(best[c])];
    }
    for (int64_t c = 0; c < chosen; c++)
        shares[c] = shares[c] / (op->normalise ? sum + 1e-20f : 1) * (float)op->scale;
}

static Fault route_tokens(const void *op, int64_t start, int64_t stop) {
    for (int64_t token = start; token < stop; token++) route_token(op, token);
    return NULL;
}

Fault route(const Route *op, int threads) {
    return parallel(route_tokens, op, op->logits.size[0], 12 * op->logits.size[1], threads);
}

typedef struct {
    View out, x, shares;
    int64_t add;
} Mix;

static Fault mix_tokens(const void *arguments, int64_t start, int64_t stop) {
    const Mix *op = arguments;
    int64_t size = op->out.size[2], inputs = op->x.size[1], stride = op->x.stride[1];
    for (int64_t token = start; token < stop; token++)
        for (int64_t a = 0; a < op->out.size[1]; a++) {
            const float *shares = at(&op->shares, token, a), *x = at(&op->x, token, 0);
            float *out = at(&op->out, token, a);
            for (int64_t i = 0; i < size; i += LANES) {
                int64_t left = size - i;
                Floats sum = splat(0);
                for (int64_t b = 0; b < inputs; b++)
                    sum =
                        multiply_add(splat(shares[b]), load_some(x + b * stride + i, left, 0), sum);
                save_some(out + i, op->add ? load_some(out + i, left, 0) + sum : sum, left);
            }
        }
    return NULL;
}

Fault mix(const Mix *op, int threads) {
    int64_t cost = op->out.size[1] * op->x.size[1] * op->x.size[2] / 4;
    return parallel(mix_tokens, op, op->out.size[0], cost, threads);
}

typedef struct {
    View read, carry, logits, scale, bias;
    int64_t iterations;
    double epsilon;
} WeighStreams;

// Divide each row or column of a square by its sum. Lines begin `across` apart.
static void balance(float *square, int64_t size, int64_t across, int64_t along, float epsilon) {
    for (float *line = square; line < square + size * across; line += across) {
        float sum = 0;
        for (int64_t i = 0; i < size; i++) sum += line[i * along];
        for (int64_t i = 0; i < size; i++) line[i * along] /= sum + epsilon;
    }
}

static Fault weigh_tokens(const void *arguments, int64_t start, int64_t stop) {
    const WeighStreams *op = arguments;
    int64_t size = op->read.size[1];
    float parts[(2 + size) * size], *square = parts + 2 * size, row[size + LANES];
    float epsilon = op->epsilon;
    for (int64_t token = start; token < stop; token++) {
        for (int64_t i = 0; i < (2 + size) * size; i++)
            parts[i] = float_at(&op->logits, token, i) * float_at(&op->scale, i, 0) +
                       float_at(&op->bias, i, 0);
        for (int64_t i = 0; i < size; i++) {
            softmax(row, square + i * size, size);
            for (int64_t j = 0; j < size; j++) square[i * size + j] = row[j] + epsilon;
        }
        for (int64_t turn = 0; turn < 2 * op->iterations - 1; turn++)
            balance(square, size, turn % 2 ? size : 1, turn % 2 ? 1 : size, epsilon);
        for (int64_t i = 0; i < size; i++) {
            *(float *)at(&op->read, token, i) = sigmoid(splat(parts[i]))[0] + epsilon;
            float *carry = at(&op->carry, token, i);
            for (int64_t j = 0; j < size; j++) carry[j] = square[j * size + i];
            carry[size] = 2 * sigmoid(splat(parts[size + i]))[0];
        }
    }
    return NULL;
}

Fault weigh_streams(const WeighStreams *op, int threads) {
    int64_t cost = 8 * op->iterations * op->logits.size[1];
    return parallel(weigh_tokens, op, op->read.size[0], cost, threads);
}
