// The ways to take a product. Python puts the address of one into each `Linear`.
//
// A file for an extension of the instruction set includes only this one, and defines VNNI or PAIRS.
#include "vector.h"
#include "team.h"
#include "linear.h"
#include "matmul.h"
#include "levels.h"
#include "quantised.h"

#define PRODUCT(name, call)                                                                       \
    KERNEL(name)(Team * team, const Linear *linear, Rows x, Rows y, i64 tokens, float *scratch) { \
        return call, 0;                                                                           \
    }

#ifdef PAIRS
PRODUCT(pairs, multiply_dense(team, linear, x, y, tokens, scratch))
#else
PRODUCT(bytes, multiply_packed(team, linear, x, y, tokens, scratch, IN_BYTES))
#ifndef VNNI
PRODUCT(floats, multiply_dense(team, linear, x, y, tokens, scratch))
PRODUCT(levels, multiply_packed(team, linear, x, y, tokens, scratch, IN_FLOATS))
#endif
#endif
