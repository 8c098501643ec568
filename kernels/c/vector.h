// The only code that knows the processor: AVX2 with FMA and F16C, or else the 16-byte vectors
// that GCC and Clang offer everywhere. Only tile.h goes further, with AVX-512.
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
// The whole header would nearly double GCC's time on each file.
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

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Integers __attribute__((vector_size(VECTOR_BYTES)));  // a comparison gives 0 or -1

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void save(void *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE Floats choose(Integers mask, Floats yes, Floats no) {
    return (Floats)((mask & (Integers)yes) | (~mask & (Integers)no));
}

#if LANES == 8

static const Integers LANE_INDEX = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(Integers mask) { return _mm256_movemask_ps((Floats)mask); }
// These give b where either is NaN.
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }

INLINE Floats widen_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE Floats widen_bfloat16(const void *from) {
    return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

INLINE Floats widen_float8(const void *from) {
    // As a float16 that is 256 times too small. The shift leaves the sign in the top bit of the
    // exponent too. The sum clears it there, or sets it for NaN, whose magnitude alone carries.
    __m128i bits = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    bits ^= _mm_add_epi16(bits, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000);
    return _mm256_cvtph_ps(bits) * 256.0f;
}

// Fill a vector with 16-byte pieces that lie `gap` bytes apart.
INLINE Floats load_pieces(const char *from, int64_t gap) {
    return _mm256_loadu2_m128((const float *)(from + gap), (const float *)from);
}

INLINE void save_pieces(char *to, int64_t gap, Floats x) {
    _mm256_storeu2_m128((float *)(to + gap), (float *)to, x);
}

// Write to an aligned address without first reading its line. End with `finish_bypassing`.
INLINE void save_bypassing(void *to, Floats x) { _mm256_stream_ps(to, x); }
INLINE void finish_bypassing(void) { _mm_sfence(); }

// Within each 16-byte piece, alternate the items of a and b: their first halves, or their second.
INLINE Floats zip(int item, bool second, Floats a, Floats b) {
    __m256i x = (__m256i)a, y = (__m256i)b;
    if (item == 1)
        return (Floats)(second ? _mm256_unpackhi_epi8(x, y) : _mm256_unpacklo_epi8(x, y));
    if (item == 2)
        return (Floats)(second ? _mm256_unpackhi_epi16(x, y) : _mm256_unpacklo_epi16(x, y));
    return (Floats)(second ? _mm256_unpackhi_epi32(x, y) : _mm256_unpacklo_epi32(x, y));
}

#else

typedef uint8_t Bytes __attribute__((vector_size(16)));
typedef uint16_t Shorts __attribute__((vector_size(16)));

static const Integers LANE_INDEX = {0, 1, 2, 3};

INLINE Floats splat(float x) { return (Floats){x, x, x, x}; }
INLINE bool any(Integers mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }

#ifdef __aarch64__
#include <arm_neon.h>
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

INLINE Floats load_pieces(const char *from, int64_t gap) {
    (void)gap;
    return load(from);
}

INLINE void save_pieces(char *to, int64_t gap, Floats x) {
    (void)gap;
    save(to, x);
}

INLINE void save_bypassing(void *to, Floats x) { save(to, x); }
INLINE void finish_bypassing(void) {}

#ifdef __clang__
#define SHUFFLE(T, a, b, ...) (Floats) __builtin_shufflevector((T)a, (T)b, __VA_ARGS__)
#else
#define SHUFFLE(T, a, b, ...) (Floats) __builtin_shuffle((T)a, (T)b, (T){__VA_ARGS__})
#endif

INLINE Floats zip(int item, bool second, Floats a, Floats b) {
    if (item == 4)
        return second ? SHUFFLE(Words, a, b, 2, 6, 3, 7) : SHUFFLE(Words, a, b, 0, 4, 1, 5);
    if (item == 2)
        return second ? SHUFFLE(Shorts, a, b, 4, 12, 5, 13, 6, 14, 7, 15)
                      : SHUFFLE(Shorts, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
    if (second)
        return SHUFFLE(Bytes, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    return SHUFFLE(Bytes, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

INLINE Floats widen_bfloat16(const void *from) {
    typedef uint64_t Longs __attribute__((vector_size(16)));
    uint64_t four;
    memcpy(&four, from, sizeof four);
    return zip(2, false, splat(0), (Floats)(Longs){four, 0});
}

INLINE Floats widen_float16(const void *from) {
    Words high = (Words)widen_bfloat16(from), magnitude = (high & 0x7FFFFFFF) >> 3;
    // Multiplying corrects the exponent's bias and normalises subnormals.
    Words finite = (Words)((Floats)magnitude * 0x1p112f);
    Words special = (Words)(magnitude >= 0x0F800000) & 0x7F800000;
    return (Floats)(finite | special | (high & 0x80000000));
}

INLINE Floats widen_float8(const void *from) {
    uint32_t four;
    memcpy(&four, from, sizeof four);
    Words high = (Words)zip(2, false, splat(0), zip(1, false, splat(0), (Floats)(Words){four}));
    Words magnitude = (high & 0x7FFFFFFF) >> 4, nan = (Words)(magnitude == 0x07F00000);
    return (Floats)((Words)((Floats)magnitude * 0x1p120f) | nan | (high & 0x80000000));
}

#endif

INLINE Floats widen(Type type, const void *from) {
    if (type == BFLOAT16) return widen_bfloat16(from);
    if (type == FLOAT8) return widen_float8(from);
    return type == FLOAT16 ? widen_float16(from) : load(from);
}

static __attribute__((cold, unused)) Floats load_few(const void *from, int count, float filler) {
    Floats x = splat(filler);
    memcpy(&x, from, 4 * count);
    return x;
}

static __attribute__((cold, unused)) void save_few(void *to, Floats x, int count) {
    memcpy(to, &x, 4 * count);
}

// The end of a row: only the first `count` lanes, which may be all, are in memory.
INLINE Floats load_some(const void *from, int64_t count, float filler) {
    return count >= LANES ? load(from) : load_few(from, count, filler);
}

INLINE void save_some(void *to, Floats x, int64_t count) {
    count >= LANES ? save(to, x) : save_few(to, x, count);
}

INLINE float sum_of(Floats x) {
    float sum = 0;
    UNROLLED_FOR (int i = 0; i < LANES; i += 2) sum += x[i] + x[i + 1];
    return sum;
}

INLINE float largest_of(Floats x) {
    float largest = x[0];
    UNROLLED_FOR (int i = 1; i < LANES; i++) largest = x[i] > largest ? x[i] : largest;
    return largest;
}

// An exponential is one long chain. The core is kept busy by this many, written side by side.
#define CHAINS 4

// e**x in place, for a constant count of vectors up to CHAINS. It is good to 2e-7 for x up to 88,
// exactly 1 at 0 and exactly 0 below -87. NaN stays NaN.
INLINE void exponentials(int count, Floats *x) {
    // Adding this leaves n + 127 in the low bits, for the n nearest to x / ln 2.
    const Floats rounder = splat(0x1.8p23f + 127);
    Floats scale[CHAINS], rest[CHAINS], power[CHAINS];
    UNROLLED_FOR (int c = 0; c < count; c++) {
        Floats rounded = multiply_add(x[c], splat(1.44269504f), rounder), n = rounded - rounder;
        rest[c] = multiply_add(n, splat(-0.693359375f), x[c]);
        rest[c] = multiply_add(n, splat(2.12194440e-4f), rest[c]);
        scale[c] = (Floats)((Words)rounded << 23), power[c] = splat(0.00828929059f);
    }
    // A minimax fit of e**rest for |rest| <= ln 2 / 2.
    const float terms[] = {0.0418978221f, 0.166676521f, 0.499991506f, 0.999999701f, 1};
    UNROLLED_FOR (int i = 0; i < 5; i++)
        UNROLLED_FOR (int c = 0; c < count; c++)
            power[c] = multiply_add(power[c], rest[c], splat(terms[i]));
    UNROLLED_FOR (int c = 0; c < count; c++)
        x[c] = choose(x[c] < -87.0f, splat(0), power[c] * scale[c]);
}

INLINE Floats exponential(Floats x) {
    exponentials(1, &x);
    return x;
}

// x / (1 + e**-inner)
INLINE Floats times_sigmoid(Floats x, Floats inner) {
    return x / (1 + exponential(-larger(splat(-87), inner)));
}

INLINE Floats sigmoid(Floats x) { return times_sigmoid(splat(1), x); }

// log(1 + e**x), which is max(x, 0) + 2 * atanh(z / (2 + z)) for z = e**-|x|.
INLINE Floats softplus(Floats x) {
    Floats z = exponential(smaller(x, -x)), ratio = z / (2 + z), series = splat(0);
    UNROLLED_FOR (int n = 13; n > 0; n -= 2)
        series = multiply_add(series, ratio * ratio, splat(2.0f / n));
    return multiply_add(series, ratio, larger(splat(0), x));
}
