// The 16-lane kernels on AVX2, for a machine that lacks AVX-512. The compiler splits each vector in
// two, and the two AVX-512 instructions that the kernels name are made of their 8-lane kin.
#include <immintrin.h>
#pragma GCC target("avx2,fma,f16c")

typedef int wide __attribute__((vector_size(64)));
typedef union {
    __m256i halves[2];
    wide whole;
} Halves;
#define BY_HALVES(f, x)                                                                            \
    ((Halves){{(__m256i)f(_mm256_castsi256_si128(x)), (__m256i)f(_mm256_extracti128_si256(x, 1))}} \
         .whole)
#define _mm512_cvtph_ps(x) BY_HALVES(_mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) BY_HALVES(_mm256_cvtepu16_epi32, x)

#define LANES 16
#define KERNEL(name) int avx512_##name
#include "kernels.h"
