// Read quantised weights, PANEL rows and up to REACH inputs at a time.
//
// A lane is a row, and holds the levels of four inputs as bytes. So no sum crosses lanes, and the
// rows' scales are a vector.

enum { STRIP = 16, REACH = 256 };

typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Two vectors of words for each step through the inputs.
typedef struct {
    const char *start;
    i64 step, second;
} Words;

// A weight is `level * scale + offset`. Those two are the same within a unit of 16 or 32 inputs.
typedef struct {
    vec scale[2], offset[2];
} Unit;

INLINE i64 unit_of(const Packed *p) { return p->group % 32 ? 16 : 32; }
INLINE i64 low_bits(i64 bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
INLINE ivec word(Words w, i64 i, int v) {
    return *(const ivec *)(w.start + i * w.step + v * w.second);
}

// The plane of codes that are `bits` wide, from input `k` of the panel that begins at `row`.
INLINE Words plane(const char *data, const Packed *p, i64 bits, i64 row, i64 k) {
    i64 strip = p->depth * bits * STRIP / 8;
    return (Words){data + row / STRIP * strip + k * bits * STRIP / 8, 4 * STRIP,
                   LANES == STRIP ? strip : 4 * LANES};
}

// The `i`th four codes of a plane, as bytes.
INLINE ivec quad(Words w, int bits, i64 i, int v) {
    if (bits == 8) return word(w, i, v);
    return (ivec)((uvec)word(w, i / (8 / bits), v) >> i % (8 / bits) * bits) &
           ((1 << bits) - 1) * 0x01010101;
}

INLINE void unpack_as(int bits, ivec *to, const Packed *p, i64 row, i64 k, i64 n) {
    const int below = low_bits(bits), above = bits - below;
    Words low = plane(p->low, p, below, row, k),
          high = above ? plane(p->high, p, above, row, k) : low;
    ivec table;
    UNROLLED (i, LANES / 4) memcpy((char *)&table + 16 * i, p->table, 16);
    for (i64 done = 0; done < n; done += 32) {
        UNROLLED (i, 8)
            UNROLLED (v, 2) {
                ivec levels = quad(low, below, i, v);
                if (above) levels |= quad(high, above, i, v) << below;
                *to++ =
                    bits == 4 && p->has_table ? ON_INTEGERS(shuffle_epi8, table, levels) : levels;
            }
        low.start += below * low.step, high.start += above * high.step;
    }
}

// The levels of `n` inputs, each in a byte. `room` holds them unless they are stored so.
static Words unpack(ivec *room, const Packed *p, i64 row, i64 k, i64 n) {
    switch (p->bits) {
        case 2:
            unpack_as(2, room, p, row, k, n);
            break;
        case 3:
            unpack_as(3, room, p, row, k, n);
            break;
        case 4:
            unpack_as(4, room, p, row, k, n);
            break;
        case 5:
            unpack_as(5, room, p, row, k, n);
            break;
        case 6:
            unpack_as(6, room, p, row, k, n);
            break;
        default:
            return plane(p->low, p, 8, row, k);
    }
    return (Words){(char *)room, 2 * sizeof(ivec), sizeof(ivec)};
}

// Where a panel has got to among its groups.
typedef struct {
    i64 fine[2], coarse[2];  // for each vector, the index of its next number
    i64 inputs, groups;      // that are left in this group, and in this span of groups
    Unit unit;
} Cursor;

INLINE Cursor cursor_at(const Packed *p, i64 row) {
    i64 groups = count_of(p->depth, p->group), spans = count_of(groups, p->span);
    Cursor c = {.groups = p->span};
    for (int v = 0; v < 2; v++, row += LANES) {
        c.fine[v] = row / STRIP * groups * STRIP + row % STRIP;
        c.coarse[v] = row / STRIP * spans * STRIP + row % STRIP;
    }
    return c;
}

INLINE vec scales_at(Scales s, i64 i) {
    if (s.type == F16) return load(F16, s.data, i);
    if (s.type == BF16) return load(BF16, s.data, i);
    if (s.type == F32) return load(F32, s.data, i);
#if LANES == 16
    return __builtin_convertvector(
        (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((void *)(s.data + i))), vec);
#else
    return __builtin_convertvector(
        (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((void *)(s.data + i))), vec);
#endif
}

// The units of the next `n` inputs.
INLINE void read_units(Unit *to, Cursor *c, const Packed *p, i64 n) {
    const float zero = -p->zero;
    for (i64 unit = unit_of(p); n > 0; n -= unit, c->inputs -= unit) {
        if (!c->inputs) {
            UNROLLED (v, 2) {
                vec base = scales_at(p->scales, c->coarse[v]);
                vec scale = base;
                if (p->steps.data) scale *= scales_at(p->steps, c->fine[v]);
                vec offset = zero * scale;
                if (p->minima.data) base = scales_at(p->minima, c->coarse[v]);
                if (p->zeros.data)
                    offset -= base * scales_at(p->zeros, c->fine[v]);
                else if (p->minima.data)
                    offset -= base;
                c->unit.scale[v] = scale, c->unit.offset[v] = offset, c->fine[v] += STRIP;
            }
            c->inputs = p->group;
            if (!--c->groups) c->groups = p->span, c->coarse[0] += STRIP, c->coarse[1] += STRIP;
        }
        UNROLLED (v, 2) to->scale[v] = c->unit.scale[v], to->offset[v] = c->unit.offset[v];
        to++;
    }
}

// The E4M3 number in the top byte of each lane. No step has a subnormal, which would be slow.
INLINE vec from_fp8(ivec top) {
    vec normal = (vec)((top >> 4 & 0x07f00000) + (120 << 23)), subnormal = 2 * normal - 0x1p-6f;
    return (vec)(ON_INTEGERS(min_epi32, subnormal, normal) | (top & INT32_MIN));
}

// Writes weights as `to[input][PANEL]`. With an `x`, it adds their product to `to[PANEL]` instead.
INLINE void dequantise_as(int fp8, float *to, const float *x, Words levels, const Unit *units,
                          i64 unit, i64 n) {
    UNROLLED (v, 2)
        for (i64 first = 0, u = 0; first < n; first += unit, u++) {
            vec sums[2] = {0}, scale = units[u].scale[v], offset = units[u].offset[v];
            for (i64 k = first; k < first + unit; k += 4) {
                ivec four = word(levels, k / 4, v);
                UNROLLED (j, 4) {
                    vec w = __builtin_convertvector(four >> 8 * j & 255, vec) * scale + offset;
                    if (fp8) w = from_fp8(four << (24 - 8 * j));
                    if (fp8 && !x) w *= scale;
                    if (x)
                        sums[j % 2] += w * x[k + j];
                    else
                        ((vec *)to)[2 * (k + j) + v] = w;
                }
            }
            if (!fp8) scale = splat(1);
            if (x) ((vec *)to)[v] += (sums[0] + sums[1]) * scale;
        }
}

static void dequantise(float *to, const float *x, const Packed *p, Cursor *c, i64 row, i64 k,
                       i64 n) {
    ivec room[REACH / 2] ALIGNED;
    Unit units[REACH / 16] ALIGNED;
    Words levels = unpack(room, p, row, k, n);
    i64 unit = unit_of(p);
    read_units(units, c, p, n);
    if (x)
        p->ceiling ? dequantise_as(0, to, x, levels, units, unit, n)
                   : dequantise_as(1, to, x, levels, units, unit, n);
    else
        p->ceiling ? dequantise_as(0, to, 0, levels, units, unit, n)
                   : dequantise_as(1, to, 0, levels, units, unit, n);
}

// One row of the weights, as an embedding has it, into row `t` of `y`.
INLINE void read_row(const Packed *p, i64 row, Rows y, i64 t, i64 width) {
    float weights[REACH * PANEL] ALIGNED;
    Cursor c = cursor_at(p, row - row % PANEL);
    for (i64 k = 0; k < width; k += REACH) {
        float own[REACH];
        i64 n = least(REACH, p->depth - k);
        dequantise(weights, 0, p, &c, row - row % PANEL, k, n);
        for (i64 i = 0; i < n; i++) own[i] = weights[i * PANEL + row % PANEL];
        narrow(y, t, k, own, least(n, width - k));
    }
}
