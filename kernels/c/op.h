// What every op is made of.
//
// An op is `Fault name(const Arguments *, int threads)`. Its struct lists what Python passes, in
// order: a View for a tensor, an int64_t for an int or a bool, a double for a float. Python checks
// shapes and dtypes. The op checks indices, which it alone can read at the time it runs.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 48") for
#define CACHE_LINE 64

// NULL, or what went wrong.
typedef const char *Fault;
#define NO_MEMORY "the C kernels are out of memory"

// The order is that of TYPES in commands.py. Only a cache can be FLOAT8, which is e4m3.
typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT8 } Type;

typedef struct {
    char *data;
    int64_t type;                // a Type, if it holds floats
    int64_t item;                // bytes per element
    int64_t size[5], stride[5];  // strides count elements
} View;

// Call `function(type, ...)` with a constant type, so that it is compiled once for each.
#define WITH_TYPE(type, function, ...)                     \
    ((type) == BFLOAT16  ? function(BFLOAT16, __VA_ARGS__) \
     : (type) == FLOAT16 ? function(FLOAT16, __VA_ARGS__)  \
                         : function(FLOAT32, __VA_ARGS__))
#define WITH_CACHE_TYPE(type, function, ...) \
    ((type) == FLOAT8 ? function(FLOAT8, __VA_ARGS__) : WITH_TYPE(type, function, __VA_ARGS__))

INLINE int64_t item_size(Type type) { return type == FLOAT32 ? 4 : type == FLOAT8 ? 1 : 2; }
INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
INLINE bool within(int64_t index, int64_t size) { return (uint64_t)index < (uint64_t)size; }

// As in torch, a negative index counts from the end. False if it is out of range.
INLINE bool resolve(int64_t *index, int64_t size) {
    if (*index < 0) *index += size;
    return within(*index, size);
}

// The address of view[i, j]. The strides of dimensions that a view lacks are 0.
INLINE void *at(const View *view, int64_t i, int64_t j) {
    return view->data + (i * view->stride[0] + j * view->stride[1]) * view->item;
}

INLINE int32_t int_at(const View *view, int64_t i, int64_t j) { return *(int32_t *)at(view, i, j); }
INLINE float float_at(const View *view, int64_t i, int64_t j) { return *(float *)at(view, i, j); }

// MurmurHash3's finaliser, in place, on a uint32_t or a vector of them.
#define MIX(x) (x = (x ^ x >> 16) * 0x85EBCA6Bu, x = (x ^ x >> 13) * 0xC2B2AE35u, x ^= x >> 16)

// Does the items in [start, stop) of an op's work.
typedef Fault Work(const void *arguments, int64_t start, int64_t stop);

// Do `items` items on up to `threads` threads. `cost` is roughly the cycles that one item takes,
// so that work too small to be worth handing over stays on this thread.
Fault parallel(Work *work, const void *arguments, int64_t items, int64_t cost, int threads);
