// Top-k selection with a heap.
#pragma once

#include <math.h>
#include <string.h>

#include "op.h"

// A score and its index, packed so that a larger key is better. The higher score wins, and ties go
// to the lower index. As in torch's sort, NaN ranks above everything.
typedef uint64_t SortKey;

INLINE SortKey make_sort_key(float score, uint32_t index) {
    uint32_t bits;
    score = score == score ? score + 0.0f : NAN;  // the sum turns -0 into 0
    memcpy(&bits, &score, sizeof bits);
    return (SortKey)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index;
}

INLINE int32_t index_of(SortKey key) {
    return ~(uint32_t)key;
}

// Offer a key to a min-heap of the `count` best keys so far. The heap must start as zeros, which
// are below every key.
static inline void heap_offer(SortKey *heap, int64_t count, SortKey key) {
    if (key < heap[0]) return;
    int64_t parent = 0;
    for (int64_t child; (child = 2 * parent + 1) < count; parent = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (key < heap[child]) break;
        heap[parent] = heap[child];
    }
    heap[parent] = key;
}

// Sort such a heap in place, with the best key first.
static inline void sort_heap(SortKey *heap, int64_t count) {
    while (--count > 0) {
        SortKey worst = heap[0];
        heap_offer(heap, count, heap[count]);
        heap[count] = worst;
    }
}
