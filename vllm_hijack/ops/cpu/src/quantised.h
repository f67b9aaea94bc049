// Products with quantised weights: in floats, or with the input rounded to bytes as well.

// A token's inputs for one unit. They are `bytes * scale`, and add up to `sum`.
typedef struct {
    int8_t bytes[32];
    float scale, sum;
} Rounded;

enum { TOGETHER = 4 };                  // tokens in a tile
enum { NIBBLES, SMALL, MEDIUM, FULL };  // codes as stored, or levels up to 15, 127 and 255

typedef int16_t svec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int8_t bvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE i64 in_tile(i64 tokens) { return tokens <= 2 ? 1 : TOGETHER; }

// `n` of a token's inputs, in the order of the weights' and with zeros for padding.
static void gather(float *to, const Packed *p, Rows x, i64 inputs, i64 t, i64 k, i64 n) {
    if (!p->order) return widen(to, x, t, k, most(least(n, inputs - k), 0), n);
    for (i64 i = 0; i < n; i++)
        to[i] = p->order[k + i] < 0 ? 0 : load_one(x.type, at(x, t, 0), p->order[k + i]);
}

// The largest magnitude is found by its bits, so that a NaN wins and becomes the scale.
INLINE void round_unit(Rounded *to, const float *x, int unit) {
    union {
        int32_t bits;
        float value;
    } top = {0};
    for (int i = 0; i < unit; i++) {
        int32_t own;
        memcpy(&own, x + i, 4), own &= INT32_MAX;
        top.bits = own > top.bits ? own : top.bits;
    }
    __m256 factor = _mm256_set1_ps(top.value > 1e-30f ? 127 / top.value : 0);
    __m256i whole[4], sums = {0};
    UNROLLED (i, 4) {
        whole[i] = 8 * i < unit ? _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * i) * factor) : sums;
        if (8 * i < unit) sums = _mm256_add_epi32(sums, whole[i]);
    }
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                                       _mm256_packs_epi32(whole[2], whole[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((void *)to->bytes, bytes);
    __m256 parts = _mm256_cvtepi32_ps(sums);
    __m128 four = _mm256_castps256_ps128(parts) + _mm256_extractf128_ps(parts, 1);
    to->scale = top.value / 127, to->sum = to->scale * ((four[0] + four[1]) + (four[2] + four[3]));
}

// sum += four levels times four inputs, in each lane. Small levels keep two sums of 16 bits there.
INLINE ivec add_products(int kind, ivec sum, ivec levels, ivec inputs) {
#if defined(VNNI) && LANES == 16
    return (ivec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)levels, (__m512i)inputs);
#elif defined(VNNI)
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)levels, (__m256i)inputs);
#else
    if (kind == FULL) {  // a pair's sum would saturate, so count from 128 and move the sign over
        bvec centred = (bvec)(levels ^ (int32_t)0x80808080), negative = centred < 0;
        levels = (ivec)((centred ^ negative) - negative);
#if LANES == 8
        inputs = ON_INTEGERS(sign_epi8, inputs, centred);
#else
        inputs = (ivec)(((bvec)inputs ^ negative) - negative);
#endif
    }
    ivec pairs = ON_INTEGERS(maddubs_epi16, levels, inputs);
    if (kind <= SMALL) return (ivec)((svec)sum + (svec)pairs);
    return sum + ON_INTEGERS(madd_epi16, pairs, (svec){0} + 1);
#endif
}

INLINE void add_units(int kind, int count, int unit, vec (*sums)[2], Words levels, const Unit *own,
                      const Rounded *x, i64 n, Coming *coming, i64 bits) {
    vec totals[TOGETHER][2];
    UNROLLED (t, count)
        UNROLLED (v, 2) totals[t][v] = sums[t][v];
    const char *next = coming->next;
    for (; n > 0; n -= unit, own++, x += count) {
        ivec whole[TOGETHER][2];
        CLEAR(whole, count, 2);
        if (next < coming->end)
            for (i64 line = 0; line < bits * unit * PANEL / 512; line++)
                __builtin_prefetch(next, 0, 2), next += 64;
        UNROLLED (i, unit / 4) {
            ivec four[2] = {quad(levels, kind == NIBBLES ? 4 : 8, i, 0),
                            quad(levels, kind == NIBBLES ? 4 : 8, i, 1)};
            UNROLLED (t, count) {
                int32_t inputs;
                memcpy(&inputs, x[t].bytes + 4 * i, 4);
                UNROLLED (v, 2) {
                    whole[t][v] = add_products(kind, whole[t][v], four[v], inputs + (ivec){0});
                    IN_ORDER(whole[t][v]);
                }
            }
        }
        levels.start += unit / (kind == NIBBLES ? 8 : 4) * levels.step;
        UNROLLED (v, 2) {
            vec offset = own->offset[v];
            UNROLLED (t, count) {
#ifndef VNNI
                if (kind == FULL && !t) offset += 128 * own->scale[v];
                if (kind <= SMALL)
                    whole[t][v] = ON_INTEGERS(madd_epi16, whole[t][v], (svec){0} + 1);
#endif
                totals[t][v] +=
                    __builtin_convertvector(whole[t][v], vec) * (own->scale[v] * x[t].scale);
                totals[t][v] += offset * x[t].sum;
            }
        }
    }
    coming->next = next;
    UNROLLED (t, count)
        UNROLLED (v, 2) sums[t][v] = totals[t][v];
}

// The codes of the panel after the one at `row`.
INLINE Coming after(const Packed *p, i64 row) {
    i64 bytes = p->depth * low_bits(p->bits) / 8, rows = round_up(p->outputs, 2 * STRIP);
    return (Coming){p->low + least(row + PANEL, rows) * bytes,
                    p->low + least(row + 2 * PANEL, rows) * bytes};
}

static void panel_in_bytes(vec (*sums)[2], const Packed *p, i64 row, const Rounded *x, i64 tokens) {
    i64 unit = unit_of(p), count = in_tile(tokens), bits = low_bits(p->bits);
    int kind = p->ceiling > 127 ? FULL : p->ceiling > 15 || unit == 16 ? MEDIUM : SMALL;
#ifdef VNNI
    kind = unit == 32 && kind == SMALL ? SMALL : MEDIUM;
#endif
    if (kind == SMALL && p->bits == 4 && tokens <= TOGETHER) kind = NIBBLES;
    Cursor cursor = cursor_at(p, row);
    Coming coming = after(p, row);
    for (i64 k = 0; k < p->depth; k += REACH) {
        ivec room[REACH / 2] ALIGNED;
        Unit units[REACH / 16] ALIGNED;
        i64 n = least(REACH, p->depth - k);
        Words levels = kind == NIBBLES ? plane(p->low, p, 4, row, k) : unpack(room, p, row, k, n);
        read_units(units, &cursor, p, n);
        for (i64 t = 0; t < tokens; t += count) {
            const Rounded *own = x + ((t * p->depth + k * count) >> (unit == 32 ? 5 : 4));
#define AS(kind, unit)                                                                     \
    (count == 1 ? add_units(kind, 1, unit, sums + t, levels, units, own, n, &coming, bits) \
                : add_units(kind, TOGETHER, unit, sums + t, levels, units, own, n, &coming, bits))
            if (unit == 16)
                kind == FULL ? AS(FULL, 16) : AS(MEDIUM, 16);
            else if (kind <= SMALL)
                kind == SMALL ? AS(SMALL, 32) : AS(NIBBLES, 32);
            else
                kind == FULL ? AS(FULL, 32) : AS(MEDIUM, 32);
        }
    }
}

static void panel_in_floats(vec (*sums)[2], const Packed *p, i64 row, const float *x, i64 tokens) {
    enum { PIECE = 2048 / PANEL * 2 };  // inputs whose weights fill half of the L1 cache
    i64 stride = p->depth + 16;         // not a power of two
    Cursor cursor = cursor_at(p, row);
    Coming coming = after(p, row);
    for (i64 k = 0; k < p->depth; k += PIECE) {
        float weights[PIECE * PANEL] ALIGNED;
        i64 n = least(PIECE, p->depth - k), t = 0;
        for (i64 i = 0; i < n * low_bits(p->bits) * PANEL / 512 && coming.next < coming.end; i++)
            __builtin_prefetch(coming.next, 0, 2), coming.next += 64;
        if (tokens == 1) {
            dequantise((float *)sums, x + k, p, &cursor, row, k, n);
            continue;
        }
        dequantise(weights, 0, p, &cursor, row, k, n);
        for (; t + TILE_ROWS <= tokens - tokens % BAND; t += TILE_ROWS)
            tile(TILE_ROWS, 2, (float *)sums[t], 0, x + t * stride + k, stride, 1, weights, n, 0);
        for (; t < tokens; t += 4)
            tile(4, 2, (float *)sums[t], 0, x + t * stride + k, stride, 1, weights, n, 0);
    }
}

enum { IN_FLOATS, IN_BYTES };

INLINE void multiply_packed(Team *team, const Linear *linear, Rows x, Rows y, i64 tokens,
                            float *scratch, int way) {
    i64 count = way == IN_BYTES || tokens == 1 ? in_tile(tokens) : TOGETHER,
        padded = round_up(tokens, count), first = 0;
    for (const Packed *p = linear->parts; p < linear->parts + linear->count;
         first += p++->outputs) {
        i64 runs = count_of(p->depth, REACH), unit = unit_of(p);
        EACH_OWN (task, team, padded * runs) {
            i64 t = task / runs, k = task % runs * REACH, n = least(REACH, p->depth - k);
            float own[REACH] ALIGNED,
                *to = way == IN_BYTES ? own : scratch + t * (p->depth + 16) + k;
            gather(to, p, x, linear->inputs, least(t, tokens - 1), k, n);
            Rounded *rounded =
                (Rounded *)scratch + ((t - t % count) * p->depth + k * count) / unit + t % count;
            for (i64 i = 0; way == IN_BYTES && i < n; i += unit, rounded += count)
                unit == 32 ? round_unit(rounded, own + i, 32) : round_unit(rounded, own + i, 16);
        }
        meet(team);
        i64 end = share_end(team, p->outputs, PANEL);
        for (i64 row = share_start(team, p->outputs, PANEL); row < end; row += PANEL) {
            vec sums[BLOCK][2] ALIGNED;
            for (i64 t = 0; t < padded; t++) sums[t][0] = sums[t][1] = splat(0);
            if (way == IN_BYTES)
                panel_in_bytes(sums, p, row, (Rounded *)scratch, tokens);
            else
                panel_in_floats(sums, p, row, scratch, tokens);
            for (i64 t = 0; t < tokens; t++)
                put_outputs(linear, y, t, first + row, (float *)sums[t], least(PANEL, end - row));
        }
        meet(team);
    }
}
