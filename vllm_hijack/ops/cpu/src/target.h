// What follows is compiled for the instructions that TARGET names, until END_TARGET.
#ifndef END_TARGET
#include <immintrin.h>

#define PRAGMA(words) _Pragma(#words)
#define EXPANDED_PRAGMA(words) PRAGMA(words)
#ifdef __clang__
EXPANDED_PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#define END_TARGET _Pragma("clang attribute pop")
#else
EXPANDED_PRAGMA(GCC target(TARGET))
#define END_TARGET
#endif
#endif
