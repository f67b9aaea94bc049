// Instructions that this machine may lack, on AVX2 and by their published definitions. It is
// included before a kernel's source, and takes the place of that source's `target.h`.
#include <immintrin.h>
#include <math.h>
#pragma GCC target("avx2,fma,f16c")
#define END_TARGET

// The compiler splits each 16-lane vector in two.
typedef int wide __attribute__((vector_size(64)));
typedef union {
    __m256i halves[2];
    wide whole;
    unsigned char unsigned_bytes[64];
    signed char bytes[64];
    unsigned short pairs[32];
    int sums[16];
    float floats[16];
} Halves;
#define __m512bh wide
#define OF(x) ((Halves){.whole = (wide)(x)})
#define JOINED(low, high) ((Halves){{(__m256i)(low), (__m256i)(high)}}.whole)
#define WIDENED(f, x) JOINED(f(_mm256_castsi256_si128(x)), f(_mm256_extracti128_si256(x, 1)))
#define BY_HALVES(f, a, b) \
    JOINED(f(OF(a).halves[0], OF(b).halves[0]), f(OF(a).halves[1], OF(b).halves[1]))

#define _mm512_cvtph_ps(x) WIDENED(_mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) WIDENED(_mm256_cvtepu16_epi32, x)
#define _mm512_cvtepi8_epi32(x) \
    JOINED(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))
#define _mm512_madd_epi16(a, b) BY_HALVES(_mm256_madd_epi16, a, b)
#define _mm512_maddubs_epi16(a, b) BY_HALVES(_mm256_maddubs_epi16, a, b)
#define _mm512_min_epi32(a, b) BY_HALVES(_mm256_min_epi32, a, b)
#define _mm512_shuffle_epi8(a, b) BY_HALVES(_mm256_shuffle_epi8, a, b)

static __attribute__((noinline)) Halves dot_bytes(Halves sum, Halves a, Halves b) {
    for (int i = 0; i < 64; i++) sum.sums[i / 4] += a.unsigned_bytes[i] * b.bytes[i];
    return sum;
}
#define _mm512_dpbusd_epi32(sum, a, b) dot_bytes(OF(sum), OF(a), OF(b)).whole
#define _mm256_dpbusd_avx_epi32(sum, a, b) \
    dot_bytes((Halves){{sum}}, (Halves){{a}}, (Halves){{b}}).halves[0]

// Subnormal inputs count as zero, and each lane takes its odd pair first.
static __attribute__((noinline)) Halves dot_pairs(Halves sum, Halves a, Halves b) {
    for (int i = 31; i >= 0; i--) {
        union {
            unsigned bits;
            float value;
        } x = {(unsigned)a.pairs[i] << 16}, y = {(unsigned)b.pairs[i] << 16};
        x.bits = x.bits & 0x7f800000 ? x.bits : 0, y.bits = y.bits & 0x7f800000 ? y.bits : 0;
        sum.floats[i / 2] = __builtin_fmaf(x.value, y.value, sum.floats[i / 2]);
    }
    return sum;
}
#define _mm512_dpbf16_ps(sum, a, b) dot_pairs(OF(sum), OF(a), OF(b)).whole
