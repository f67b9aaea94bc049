#if defined(__x86_64__) && (__GNUC__ >= 9 || __clang_major__ >= 8)
#define TARGET "avx512vnni,avx512f,avx512vl,avx512bw,avx2,fma,f16c"
#include "target.h"
#define LANES 16
#define VNNI
#define KERNEL(name) int avx512_vnni_##name
#include "products.h"
END_TARGET
#endif
