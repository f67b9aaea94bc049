#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512vl,avx512bw,avx2,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512vl,avx512bw,avx2,fma,f16c")
#endif

#define LANES 16
#define KERNEL(name) int avx512_##name
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
