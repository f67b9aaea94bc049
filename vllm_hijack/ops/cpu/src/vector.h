// Vectors of LANES floats, and rows of 16- or 32-bit numbers. All sums are in float32.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)
// With `= {0}`, GCC would clear a tile's sums in memory, and then load them.
#define CLEAR(tile, rows, columns) \
    UNROLLED (r_, rows)            \
        UNROLLED (c_, columns) tile[r_][c_] = (__typeof__(**tile)){0}

typedef int64_t i64;
// A pair of bfloat16 numbers, which passes as a float, may lie at any even address.
typedef float single __attribute__((aligned(2), may_alias));
typedef float vec __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// sum += a * b, in place and in order. Left to itself, GCC moves a tile's sums about and spills
// some.
#if LANES == 8 || defined(__AVX512F__)
#define IN_ORDER(sum) __asm__ volatile("" : "+v"(sum))
#define FUSED(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define IN_ORDER(sum)
#define FUSED(sum, a, b) ((sum) += (a) * (b))
#endif
#ifdef PAIRS  // each lane of `a` and `b` is two bfloat16 numbers
#define ACCUMULATE(sum, a, b)                                                       \
    do {                                                                            \
        (sum) = (vec)_mm512_dpbf16_ps((__m512)(sum), (__m512bh)(a), (__m512bh)(b)); \
        IN_ORDER(sum);                                                              \
    } while (0)
#else
#define ACCUMULATE FUSED
#endif

#if LANES == 16
#define ON_INTEGERS(name, a, b) ((ivec)_mm512_##name((__m512i)(a), (__m512i)(b)))
#else
#define ON_INTEGERS(name, a, b) ((ivec)_mm256_##name((__m256i)(a), (__m256i)(b)))
#endif

enum { F32, BF16, F16, I8 };

// A matrix whose rows are dense and `stride` bytes apart. An absent one has no data.
typedef struct {
    char *data;
    i64 stride, type;
} Rows;

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 count_of(i64 n, i64 unit) { return (n + unit - 1) / unit; }
INLINE i64 round_up(i64 n, i64 unit) { return count_of(n, unit) * unit; }
INLINE i64 bytes_of(i64 type) { return type == F32 ? 4 : 2; }

INLINE char *at(Rows m, i64 row, i64 column) {
    return m.data + row * m.stride + column * bytes_of(m.type);
}
INLINE Rows from(Rows m, i64 row, i64 column) {
    return (Rows){m.data ? at(m, row, column) : 0, m.stride, m.type};
}
INLINE Rows floats(float *data, i64 width) { return (Rows){(char *)data, 4 * width, F32}; }

// Calls `f(type, ...)` with a constant type, so that its loops are compiled once for each.
#define BY_TYPE(type, f, ...)               \
    ((type) == BF16  ? f(BF16, __VA_ARGS__) \
     : (type) == F16 ? f(F16, __VA_ARGS__)  \
                     : f(F32, __VA_ARGS__))

INLINE vec load(i64 type, const void *row, i64 i) {
    if (type == F32) return *(const vec *)((const single *)row + i);
    const void *p = (const uint16_t *)row + i;
#if LANES == 16
    __m256i bits = _mm256_loadu_si256(p);
    return type == F16 ? (vec)_mm512_cvtph_ps(bits)
                       : (vec)((ivec)_mm512_cvtepu16_epi32(bits) << 16);
#else
    __m128i bits = _mm_loadu_si128(p);
    return type == F16 ? (vec)_mm256_cvtph_ps(bits)
                       : (vec)((ivec)_mm256_cvtepu16_epi32(bits) << 16);
#endif
}

INLINE float load_one(i64 type, const void *row, i64 i) {
    if (type == F32) return ((const single *)row)[i];
    uint16_t half = ((const uint16_t *)row)[i];
    union {
        uint32_t bits;
        float value;
    } wide = {(uint32_t)half << 16};
    return type == F16 ? _cvtsh_ss(half) : wide.value;
}

INLINE void widen_as(i64 type, float *to, const void *row, i64 n) {
    i64 i = 0;
#pragma GCC unroll 4
    for (; i + LANES <= n; i += LANES) *(vec *)(to + i) = load(type, row, i);
    for (; i < n; i++) to[i] = load_one(type, row, i);
}

// Reads `n` numbers of a row, and fills up with zeros to `padded`.
INLINE void widen(float *to, Rows m, i64 row, i64 column, i64 n, i64 padded) {
    if (n) BY_TYPE(m.type, widen_as, to, at(m, row, column), n);
    for (i64 i = n; i < padded; i++) to[i] = 0;
}

// Writes `n` numbers of a row, rounded to the nearest.
static void narrow(Rows m, i64 row, i64 column, const float *values, i64 n) {
    uint16_t *to = (uint16_t *)at(m, row, column);
    if (m.type == F32) {
        i64 i = 0;
        for (; i + LANES <= n; i += LANES) *(vec *)(to + 2 * i) = load(F32, values, i);
        for (; i < n; i++) ((float *)to)[i] = values[i];
    } else if (m.type == F16) {
        i64 i = 0;
        for (; i + 8 <= n; i += 8)
            _mm_storeu_si128((void *)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(values + i), 0));
        for (; i < n; i++) to[i] = _cvtss_sh(values[i], 0);
    } else {
        for (i64 i = 0; i < n; i++) {
            union {
                float value;
                uint32_t bits;
            } x = {values[i]};
            uint32_t rounded = (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16;
            to[i] = (x.bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded;
        }
    }
}

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)(((ivec)yes & mask) | ((ivec)no & ~mask));
}
INLINE vec larger(vec a, vec b) { return choose(b > a, b, a); }

INLINE int any(ivec mask) {
    union {
        ivec whole;
        __m256i halves[LANES / 8];
    } parts = {mask};
    __m256i both = parts.halves[0] | parts.halves[LANES / 8 - 1];
    return !_mm256_testz_si256(both, both);
}

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ivec *)numbers;
}

INLINE __m256 folded(vec v) {
    union {
        vec whole;
        __m256 halves[LANES / 8];
    } parts = {v};
    if (LANES > 8) parts.halves[0] += parts.halves[LANES / 8 - 1];
    return parts.halves[0];
}

// The sums of four vectors' lanes.
INLINE __m128 sums_of(vec a, vec b, vec c, vec d) {
    __m256 s =
        _mm256_hadd_ps(_mm256_hadd_ps(folded(a), folded(b)), _mm256_hadd_ps(folded(c), folded(d)));
    return _mm256_castps256_ps128(s) + _mm256_extractf128_ps(s, 1);
}
INLINE float sum_of(vec v) { return sums_of(v, v, v, v)[0]; }

INLINE float max_of(vec v) {
    float top = v[0];
    for (int i = 1; i < LANES; i++) top = v[i] > top ? v[i] : top;
    return top;
}

// e^x, to 3e-7 of its value. It is exactly 0 below -87, which is what masks rely on.
INLINE vec exponential(vec x) {
    ivec vanishes = x < -87.0f;
    x = choose(x > 88.0f, splat(88), x);
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits.
    vec shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec p = r * (1 / 720.0f) + 1 / 120.0f;
    p = ((((p * r + 1 / 24.0f) * r + 1 / 6.0f) * r + 0.5f) * r + 1.0f) * r + 1.0f;
    return choose(vanishes, splat(0), p * (vec)((((ivec)shifted & 511) + 127) << 23));
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE void transpose_8x8(float *to, i64 to_stride, const float *source, i64 stride) {
    __m256 a[8], b[8];
    UNROLLED (i, 8) a[i] = _mm256_loadu_ps(source + i * stride);
    // Three rounds of the same interleaving of rows, within 128-bit halves and then across them.
#pragma GCC unroll 4
    for (int i = 0; i < 8; i += 4) {
        b[i] = _mm256_unpacklo_ps(a[i], a[i + 2]), b[i + 1] = _mm256_unpackhi_ps(a[i], a[i + 2]);
        b[i + 2] = _mm256_unpacklo_ps(a[i + 1], a[i + 3]),
              b[i + 3] = _mm256_unpackhi_ps(a[i + 1], a[i + 3]);
        a[i] = _mm256_unpacklo_ps(b[i], b[i + 2]), a[i + 1] = _mm256_unpackhi_ps(b[i], b[i + 2]);
        a[i + 2] = _mm256_unpacklo_ps(b[i + 1], b[i + 3]),
              a[i + 3] = _mm256_unpackhi_ps(b[i + 1], b[i + 3]);
    }
    UNROLLED (i, 4) {
        _mm256_storeu_ps(to + i * to_stride, _mm256_permute2f128_ps(a[i], a[i + 4], 0x20));
        _mm256_storeu_ps(to + (i + 4) * to_stride, _mm256_permute2f128_ps(a[i], a[i + 4], 0x31));
    }
}
