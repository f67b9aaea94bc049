#if defined(__x86_64__) && (__GNUC__ >= 10 || __clang_major__ >= 9)
#define TARGET "avx512bf16,avx512f,avx512vl,avx512bw,avx2,fma,f16c"
#include "target.h"
#define LANES 16
#define PAIRS
#define KERNEL(name) int avx512_bf16_##name
#include "products.h"
END_TARGET
#endif
