// Choosing the best few of many scores.
#pragma once

#include <math.h>
#include <string.h>

#include "op.h"

// A score and its index, as one number that is larger for the better: for the higher score, and
// of equals for the first. As in torch's sort, NaN is above everything.
typedef uint64_t Rank;

INLINE Rank rank_of(float score, uint32_t index) {
    uint32_t bits;
    score = score == score ? score + 0.0f : NAN;  // the sum turns -0 into 0
    memcpy(&bits, &score, sizeof bits);
    return (Rank)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index;
}

INLINE int32_t index_of(Rank rank) { return ~(uint32_t)rank; }

// `best` is a heap of the `count` best ranks so far, with the worst on top. It begins as zeros,
// which are below every rank.
static inline void offer(Rank *best, int64_t count, Rank rank) {
    if (rank < best[0]) return;
    int64_t place = 0;
    for (int64_t child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && best[child + 1] < best[child];
        if (rank < best[child]) break;
        best[place] = best[child];
    }
    best[place] = rank;
}

// Turn such a heap into a list, the best first.
static inline void sort_heap(Rank *best, int64_t count) {
    while (--count > 0) {
        Rank worst = best[0];
        offer(best, count, best[count]);
        best[count] = worst;
    }
}
