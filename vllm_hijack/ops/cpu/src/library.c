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

static int has_bit(int leaf, int in_c, int bit) {
    unsigned a = 0, b, c = 0, d;
    __get_cpuid_count(7, leaf, &a, &b, &c, &d);
    return (in_c ? c : a) >> bit & 1;
}

int has_avx2_vnni(void) { return has_avx2() && has_bit(1, 0, 4); }
int has_avx512_vnni(void) { return has_avx512() && has_bit(0, 1, 11); }
int has_avx512_bf16(void) { return has_avx512() && has_bit(1, 0, 5); }
#endif
