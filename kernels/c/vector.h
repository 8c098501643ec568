// SIMD primitives, for AVX2 with FMA and F16C, or else for the 16-byte vectors that GCC and Clang
// offer everywhere. Only this file and the AVX-512 loop in tile.h depend on the processor.
//
// The build forbids the compiler to fuse or reorder arithmetic. A value therefore depends only on
// the operations written down, whichever specialised copy of a loop computes it.
#pragma once

#include <string.h>

#include "op.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#if defined(__clang__) || __GNUC__ > 14 || defined(__AVX512BW__)
#include <immintrin.h>
#else
// Including all of immintrin.h would nearly double GCC's time on each file.
#include <smmintrin.h>
#define _IMMINTRIN_H_INCLUDED
#include <avxintrin.h>
// These need the types of the one above.
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#endif
#define LANES 8
#else
#define LANES 4
#endif

#define VECTOR_BYTES (4 * LANES)

typedef float FloatVec __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t UintVec __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t IntVec __attribute__((vector_size(VECTOR_BYTES)));  // a comparison gives 0 or -1

INLINE FloatVec vec_load(const void *src) {
    FloatVec x;
    memcpy(&x, src, sizeof x);
    return x;
}

INLINE void vec_store(void *dst, FloatVec x) {
    memcpy(dst, &x, sizeof x);
}

INLINE FloatVec blend(IntVec mask, FloatVec yes, FloatVec no) {
    return (FloatVec)((mask & (IntVec)yes) | (~mask & (IntVec)no));
}

#if LANES == 8

static const IntVec LANE_INDEX = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE FloatVec splat(float x) {
    return _mm256_set1_ps(x);
}

INLINE FloatVec fmadd(FloatVec a, FloatVec b, FloatVec c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE bool any_lane(IntVec mask) {
    return _mm256_movemask_ps((FloatVec)mask);
}

// vec_max and vec_min return b in lanes where either input is NaN.
INLINE FloatVec vec_max(FloatVec a, FloatVec b) {
    return _mm256_max_ps(a, b);
}

INLINE FloatVec vec_min(FloatVec a, FloatVec b) {
    return _mm256_min_ps(a, b);
}

INLINE FloatVec widen_float16(const void *src) {
    return _mm256_cvtph_ps(_mm_loadu_si128(src));
}

INLINE FloatVec widen_bfloat16(const void *src) {
    return (FloatVec)((UintVec)_mm256_cvtepu16_epi32(_mm_loadu_si128(src)) << 16);
}

INLINE FloatVec widen_float8(const void *src) {
    // Reinterpret e4m3 as a float16 that is 256 times too small. The shift also leaves the sign in
    // the exponent's top bit. The XOR clears that bit, or sets it for NaN, which is the only
    // magnitude whose sum carries into it.
    __m128i bits = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(src)), 7);
    bits ^= _mm_add_epi16(bits, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000);
    return _mm256_cvtph_ps(bits) * 256.0f;
}

// Fill a vector with 16-byte pieces that lie `gap` bytes apart.
INLINE FloatVec load_pieces(const char *src, int64_t gap) {
    return _mm256_loadu2_m128((const float *)(src + gap), (const float *)src);
}

INLINE void store_pieces(char *dst, int64_t gap, FloatVec x) {
    _mm256_storeu2_m128((float *)(dst + gap), (float *)dst, x);
}

// Write to an aligned address without first reading its cache line. Follow the last such store with
// `fence_nontemporal`.
INLINE void store_nontemporal(void *dst, FloatVec x) {
    _mm256_stream_ps(dst, x);
}

INLINE void fence_nontemporal(void) {
    _mm_sfence();
}

// Within each 16-byte piece, interleave the elements of the first halves of a and b, or of their
// second halves.
INLINE FloatVec interleave(int item_size, bool second, FloatVec a, FloatVec b) {
    __m256i x = (__m256i)a;
    __m256i y = (__m256i)b;
    if (item_size == 1) {
        return (FloatVec)(second ? _mm256_unpackhi_epi8(x, y) : _mm256_unpacklo_epi8(x, y));
    }
    if (item_size == 2) {
        return (FloatVec)(second ? _mm256_unpackhi_epi16(x, y) : _mm256_unpacklo_epi16(x, y));
    }
    return (FloatVec)(second ? _mm256_unpackhi_epi32(x, y) : _mm256_unpacklo_epi32(x, y));
}

#else

typedef uint8_t Bytes __attribute__((vector_size(16)));
typedef uint16_t Shorts __attribute__((vector_size(16)));

static const IntVec LANE_INDEX = {0, 1, 2, 3};

INLINE FloatVec splat(float x) {
    return (FloatVec){x, x, x, x};
}

INLINE bool any_lane(IntVec mask) {
    return mask[0] | mask[1] | mask[2] | mask[3];
}

INLINE FloatVec vec_max(FloatVec a, FloatVec b) {
    return blend(a > b, a, b);
}

INLINE FloatVec vec_min(FloatVec a, FloatVec b) {
    return blend(a < b, a, b);
}

#ifdef __aarch64__
#include <arm_neon.h>

INLINE FloatVec fmadd(FloatVec a, FloatVec b, FloatVec c) {
    return vfmaq_f32(c, a, b);
}
#else
INLINE FloatVec fmadd(FloatVec a, FloatVec b, FloatVec c) {
    return a * b + c;
}
#endif

INLINE FloatVec load_pieces(const char *src, int64_t gap) {
    (void)gap;
    return vec_load(src);
}

INLINE void store_pieces(char *dst, int64_t gap, FloatVec x) {
    (void)gap;
    vec_store(dst, x);
}

INLINE void store_nontemporal(void *dst, FloatVec x) {
    vec_store(dst, x);
}

INLINE void fence_nontemporal(void) {}

#ifdef __clang__
#define SHUFFLE(T, a, b, ...) (FloatVec) __builtin_shufflevector((T)a, (T)b, __VA_ARGS__)
#else
#define SHUFFLE(T, a, b, ...) (FloatVec) __builtin_shuffle((T)a, (T)b, (T){__VA_ARGS__})
#endif

INLINE FloatVec interleave(int item_size, bool second, FloatVec a, FloatVec b) {
    if (item_size == 4) {
        return second ? SHUFFLE(UintVec, a, b, 2, 6, 3, 7) : SHUFFLE(UintVec, a, b, 0, 4, 1, 5);
    }
    if (item_size == 2) {
        return second ? SHUFFLE(Shorts, a, b, 4, 12, 5, 13, 6, 14, 7, 15)
                      : SHUFFLE(Shorts, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
    }
    if (second) {
        return SHUFFLE(Bytes, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    return SHUFFLE(Bytes, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

INLINE FloatVec widen_bfloat16(const void *src) {
    typedef uint64_t Longs __attribute__((vector_size(16)));
    uint64_t four;
    memcpy(&four, src, sizeof four);
    return interleave(2, false, splat(0), (FloatVec)(Longs){four, 0});
}

INLINE FloatVec widen_float16(const void *src) {
    UintVec high = (UintVec)widen_bfloat16(src);
    UintVec magnitude = (high & 0x7FFFFFFF) >> 3;
    // Multiplying corrects the exponent's bias and normalises subnormals.
    UintVec finite = (UintVec)((FloatVec)magnitude * 0x1p112f);
    UintVec special = (UintVec)(magnitude >= 0x0F800000) & 0x7F800000;
    return (FloatVec)(finite | special | (high & 0x80000000));
}

INLINE FloatVec widen_float8(const void *src) {
    uint32_t four;
    memcpy(&four, src, sizeof four);
    UintVec high = (UintVec)interleave(2, false, splat(0),
                                       interleave(1, false, splat(0), (FloatVec)(UintVec){four}));
    UintVec magnitude = (high & 0x7FFFFFFF) >> 4;
    UintVec nan = (UintVec)(magnitude == 0x07F00000);
    return (FloatVec)((UintVec)((FloatVec)magnitude * 0x1p120f) | nan | (high & 0x80000000));
}

#endif

INLINE FloatVec widen(Type type, const void *src) {
    if (type == BFLOAT16) return widen_bfloat16(src);
    if (type == FLOAT8) return widen_float8(src);
    return type == FLOAT16 ? widen_float16(src) : vec_load(src);
}

static __attribute__((cold, unused)) FloatVec load_tail(const void *src, int count, float filler) {
    FloatVec x = splat(filler);
    memcpy(&x, src, 4 * count);
    return x;
}

static __attribute__((cold, unused)) void store_tail(void *dst, FloatVec x, int count) {
    memcpy(dst, &x, 4 * count);
}

// Load or store a vector that may run past the end of a row. Only the first `count` lanes touch
// memory.
INLINE FloatVec load_partial(const void *src, int64_t count, float filler) {
    return count >= LANES ? vec_load(src) : load_tail(src, count, filler);
}

INLINE void store_partial(void *dst, FloatVec x, int64_t count) {
    if (count >= LANES) {
        vec_store(dst, x);
    } else {
        store_tail(dst, x, count);
    }
}

INLINE float reduce_sum(FloatVec x) {
    float sum = 0;
    UNROLLED_FOR (int i = 0; i < LANES; i += 2) {
        sum += x[i] + x[i + 1];
    }
    return sum;
}

INLINE float reduce_max(FloatVec x) {
    float largest = x[0];
    UNROLLED_FOR (int i = 1; i < LANES; i++) {
        largest = x[i] > largest ? x[i] : largest;
    }
    return largest;
}

// An exponential is one long dependency chain. Interleaving this many keeps the core busy.
#define EXP_CHAINS 4

// Compute e**x in place, for a constant count of vectors up to EXP_CHAINS. It is accurate to 2e-7
// for x up to 88, exactly 1 at 0 and exactly 0 below -87. NaN stays NaN.
INLINE void vec_exp_many(int count, FloatVec *x) {
    // Adding this leaves n + 127 in the low bits, for the n nearest to x / ln 2.
    const FloatVec rounder = splat(0x1.8p23f + 127);
    FloatVec scale[EXP_CHAINS];
    FloatVec remainder[EXP_CHAINS];
    FloatVec power[EXP_CHAINS];
    UNROLLED_FOR (int c = 0; c < count; c++) {
        FloatVec rounded = fmadd(x[c], splat(1.44269504f), rounder);
        FloatVec n = rounded - rounder;
        remainder[c] = fmadd(n, splat(-0.693359375f), x[c]);
        remainder[c] = fmadd(n, splat(2.12194440e-4f), remainder[c]);
        scale[c] = (FloatVec)((UintVec)rounded << 23);
        power[c] = splat(0.00828929059f);
    }
    // A minimax fit of e**remainder for |remainder| <= ln 2 / 2.
    const float terms[] = {0.0418978221f, 0.166676521f, 0.499991506f, 0.999999701f, 1};
    UNROLLED_FOR (int i = 0; i < 5; i++) {
        UNROLLED_FOR (int c = 0; c < count; c++) {
            power[c] = fmadd(power[c], remainder[c], splat(terms[i]));
        }
    }
    UNROLLED_FOR (int c = 0; c < count; c++) {
        x[c] = blend(x[c] < -87.0f, splat(0), power[c] * scale[c]);
    }
}

INLINE FloatVec vec_exp(FloatVec x) {
    vec_exp_many(1, &x);
    return x;
}

// x / (1 + e**-inner)
INLINE FloatVec times_sigmoid(FloatVec x, FloatVec inner) {
    return x / (1 + vec_exp(-vec_max(splat(-87), inner)));
}

INLINE FloatVec sigmoid(FloatVec x) {
    return times_sigmoid(splat(1), x);
}

// log(1 + e**x), which is max(x, 0) + 2 * atanh(z / (2 + z)) for z = e**-|x|.
INLINE FloatVec softplus(FloatVec x) {
    FloatVec z = vec_exp(vec_min(x, -x));
    FloatVec ratio = z / (2 + z);
    FloatVec series = splat(0);
    UNROLLED_FOR (int n = 13; n > 0; n -= 2) {
        series = fmadd(series, ratio * ratio, splat(2.0f / n));
    }
    return fmadd(series, ratio, vec_max(splat(0), x));
}
