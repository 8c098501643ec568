// The types and helpers that every op uses.
//
// An op is a function `Error name(const Arguments *, int num_threads)`. Its struct lists what
// Python passes, in order: a TensorView for a tensor, an int64_t for an int or a bool, and a double
// for a float. Python checks shapes and dtypes. The op checks indices, because a replay runs
// without Python and their values change between replays.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 48") for
#define CACHE_LINE 64

// NULL on success, or else an error message.
typedef const char *Error;
#define NO_MEMORY "the C kernels are out of memory"

// The order is that of TYPES in commands.py. Only a cache can be FLOAT8, which is e4m3.
typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT8 } Type;

typedef struct {
    char *data;
    int64_t type;       // a Type, if the tensor holds floats
    int64_t item_size;  // bytes per element
    int64_t size[5];
    int64_t stride[5];  // strides count elements
} TensorView;

// Call `function(type, ...)` with a constant type, so that it is compiled once for each.
#define WITH_TYPE(type, function, ...)                     \
    ((type) == BFLOAT16  ? function(BFLOAT16, __VA_ARGS__) \
     : (type) == FLOAT16 ? function(FLOAT16, __VA_ARGS__)  \
                         : function(FLOAT32, __VA_ARGS__))
#define WITH_CACHE_TYPE(type, function, ...) \
    ((type) == FLOAT8 ? function(FLOAT8, __VA_ARGS__) : WITH_TYPE(type, function, __VA_ARGS__))

INLINE int64_t type_size(Type type) {
    if (type == FLOAT32) return 4;
    return type == FLOAT8 ? 1 : 2;
}

INLINE int64_t min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE int64_t max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

INLINE int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

INLINE int64_t round_up(int64_t a, int64_t b) {
    return ceil_div(a, b) * b;
}

INLINE bool in_range(int64_t index, int64_t size) {
    return (uint64_t)index < (uint64_t)size;
}

// Wrap a negative index around, as torch does. Returns false if the index is out of range.
INLINE bool wrap_index(int64_t *index, int64_t size) {
    if (*index < 0) {
        *index += size;
    }
    return in_range(*index, size);
}

// The address of view[i, j]. The strides of dimensions that a view lacks are 0.
INLINE void *at(const TensorView *view, int64_t i, int64_t j) {
    return view->data + (i * view->stride[0] + j * view->stride[1]) * view->item_size;
}

INLINE int32_t int_at(const TensorView *view, int64_t i, int64_t j) {
    return *(int32_t *)at(view, i, j);
}

INLINE float float_at(const TensorView *view, int64_t i, int64_t j) {
    return *(float *)at(view, i, j);
}

// MurmurHash3's finaliser, in place, on a uint32_t or a vector of them.
#define MIX(x) (x = (x ^ x >> 16) * 0x85EBCA6Bu, x = (x ^ x >> 13) * 0xC2B2AE35u, x ^= x >> 16)

// A function that processes items [start, stop) of an op's work.
typedef Error WorkFn(const void *arguments, int64_t start, int64_t stop);

// Process `num_items` items on up to `num_threads` threads. `cost` is roughly the cycles that one
// item takes, so that work too small to be worth sharing stays on the calling thread.
Error parallel_for(WorkFn *work, const void *arguments, int64_t num_items, int64_t cost,
                   int num_threads);
