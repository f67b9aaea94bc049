#ifdef __x86_64__
#define TARGET "avx2,fma,f16c"
#include "target.h"
#define LANES 8
#define KERNEL(name) int avx2_##name
#include "kernels.h"
END_TARGET
#endif
