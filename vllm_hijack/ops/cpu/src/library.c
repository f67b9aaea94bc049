// What is the same on every processor.
#include "openmp.h"

OpenMP openmp;

void use_openmp(const OpenMP *found) { openmp = *found; }

#ifdef __x86_64__
#include <cpuid.h>

int has_avx2(void) {
    unsigned a, b, c = 0, d;
    __get_cpuid(1, &a, &b, &c, &d);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && c & bit_F16C;
}

int has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw");
}

// Whether it multiplies bfloat16 itself, in vectors or in AMX's tiles.
int has_bfloat16(void) {
    unsigned a = 0, b, c, d;
    __get_cpuid_count(7, 1, &a, &b, &c, &d);
    return has_avx512() && a >> 5 & 1;
}
#endif
