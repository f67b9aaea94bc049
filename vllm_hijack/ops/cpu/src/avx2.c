#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define KERNEL(name) int avx2_##name
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
