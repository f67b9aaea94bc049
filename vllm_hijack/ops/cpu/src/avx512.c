#ifdef __x86_64__
#define TARGET "avx512f,avx512vl,avx512bw,avx2,fma,f16c"
#include "target.h"
#define LANES 16
#define KERNEL(name) int avx512_##name
#include "kernels.h"
END_TARGET
#endif
