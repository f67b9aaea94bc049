#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define TARGET "avxvnni,avx2,fma,f16c"
#include "target.h"
#define LANES 8
#define VNNI
#define KERNEL(name) int avx2_vnni_##name
#include "products.h"
END_TARGET
#endif
