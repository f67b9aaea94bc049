// y = x W^T + b, from weights as torch holds them, so that there is only ever one copy.
//
// Few rows are bound by memory: each weight is read once, into dot products. With more, the lanes
// of a vector are tokens, and a weight is widened once and broadcast to all of them.
//
// With PAIRS, inputs are rounded to bfloat16, and two of them or two weights pass as one float.

enum {
    FEW = LANES == 8 ? 4 : 6,         // the most rows that take dot products
    TILE_ROWS = LANES == 8 ? 6 : 12,  // weights' rows in a tile: its sums fill 3/4 of the registers
    BAND = 12,                        // weights' rows that are widened together
    DEPTH = 320,   // the most inputs of a panel, which stays in the L1 cache for a CHUNK of rows
    AHEAD = 1536,  // bytes between a read of weights and the prefetch before it
};

// out[i][j] = x[i] . rows[j], for up to three x and four rows.
INLINE void dots_as(i64 type, int count, __m128 *out, const float *x, i64 stride,
                    char *const rows[4], i64 n, i64 ahead) {
    vec sums[3][4];
    CLEAR(sums, count, 4);
    i64 k = 0;
    for (; k + LANES <= n; k += LANES) {
        UNROLLED (j, 4) {
            if (ahead) __builtin_prefetch(rows[j] + k * bytes_of(type) + ahead);
            vec w = load(type, rows[j], k);
            UNROLLED (i, count) sums[i][j] += w * load(F32, x + i * stride, k);
        }
    }
    UNROLLED (i, count) out[i] = sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    for (; k < n; k++)
        for (int i = 0; i < count; i++)
            for (int j = 0; j < 4; j++) out[i][j] += x[i * stride + k] * load_one(type, rows[j], k);
}

INLINE void dots(i64 type, i64 count, __m128 *out, const float *x, i64 stride, char *const rows[4],
                 i64 n, i64 ahead) {
    if (count == 1)
        BY_TYPE(type, dots_as, 1, out, x, stride, rows, n, ahead);
    else if (count == 2)
        BY_TYPE(type, dots_as, 2, out, x, stride, rows, n, ahead);
    else
        BY_TYPE(type, dots_as, 3, out, x, stride, rows, n, ahead);
}

static void multiply_few(Team *team, const Linear *linear, Rows x, Rows y, i64 tokens,
                         float *wide) {
#ifdef PAIRS  // so that a token's result doesn't depend on how many others there are
    if (x.type != BF16) {
        Rows rounded = {(char *)(wide + FEW * linear->inputs), 2 * linear->inputs, BF16};
        EACH_OWN (t, team, tokens) {
            widen(wide + t * linear->inputs, x, t, 0, linear->inputs, 0);
            narrow(rounded, t, 0, wide + t * linear->inputs, linear->inputs);
        }
        x = rounded;
    }
#endif
    if (x.type != F32) {
        EACH_OWN (t, team, tokens) widen(wide + t * linear->inputs, x, t, 0, linear->inputs, 0);
        meet(team);
        x = floats(wide, linear->inputs);
    }
    // Four streams through memory, each a quarter of this member's rows, keep more reads in flight.
    i64 start = share_start(team, linear->outputs, 4), end = share_end(team, linear->outputs, 4);
    i64 quarter = count_of(end - start, 4);
    for (i64 done = 0; done < quarter; done += CHUNK) {
        float out[FEW][4][CHUNK];
        i64 n = least(CHUNK, quarter - done);
        for (i64 r = 0; r < n; r++) {
            char *rows[4];
            for (int j = 0; j < 4; j++)
                rows[j] = at(linear->weight, least(start + j * quarter + done + r, end - 1), 0);
            for (i64 t = 0, count; t < tokens; t += count) {
                __m128 sums[3];
                count = tokens == 4 ? 2 : least(3, tokens - t);
                dots(linear->weight.type, count, sums, (float *)at(x, t, 0), x.stride / 4, rows,
                     linear->inputs, AHEAD);
                for (i64 i = 0; i < count; i++)
                    for (int j = 0; j < 4; j++) out[t + i][j][r] = sums[i][j];
            }
        }
        for (i64 t = 0; t < tokens; t++)
            for (i64 j = 0, first = start + done; j < 4 && first < end; j++, first += quarter)
                put_outputs(linear, y, t, first, out[t][j], least(n, end - first));
    }
    meet(team);
}

// Memory that will be needed next, fetched a line at a time while a tile computes.
typedef struct {
    const char *next, *end;
} Coming;

// c[r] (+)= sum over k of a[r * row + k * step] * x[k], where c[r] and x[k] are PANEL floats apart.
INLINE void tile(int rows, int vectors, float *c, int fresh, const float *a, i64 row, i64 step,
                 const float *x, i64 depth, Coming *coming) {
    vec sums[BAND][2];
    UNROLLED (r, rows)
        UNROLLED (v, vectors) sums[r][v] = fresh ? splat(0) : load(F32, c + r * PANEL, v * LANES);
    const char *next = coming ? coming->next : 0;
    for (i64 done = 0; done < depth; done += 4) {
        if (coming && next < coming->end)
            UNROLLED (line, rows / 6) __builtin_prefetch(next, 0, 2), next += 64;
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++, a += step, x += PANEL) {
            vec lanes[2] = {load(F32, x, 0), load(F32, x, (vectors - 1) * LANES)};
            UNROLLED (r, rows) {
                vec weight = splat(a[r * row]);
                UNROLLED (v, vectors) ACCUMULATE(sums[r][v], weight, lanes[v]);
            }
        }
    }
    if (coming) coming->next = next;
    UNROLLED (r, rows)
        UNROLLED (v, vectors) *(vec *)(c + r * PANEL + v * LANES) = sums[r][v];
}

// Lays tokens out as [panel][input][PANEL]. Absent tokens and inputs are zeros.
static void pack(Team *team, float *panels, Rows x, i64 tokens, i64 inputs) {
    enum {
        RUN = 64
    };  // inputs in a task, which takes whole panels so that no cache line has two writers
    i64 padded = round_up(inputs, 8), runs = count_of(padded, RUN);
    EACH_OWN (task, team, count_of(tokens, PANEL) * runs) {
        i64 first = task / runs * PANEL, k = task % runs * RUN, n = least(RUN, padded - k);
        float wide[PANEL][RUN] ALIGNED, *to = panels + first * padded + k * PANEL;
        for (int t = 0; t < PANEL; t++) {
            i64 real = first + t < tokens ? least(n, inputs - k) : 0;
#ifdef PAIRS
            float both[2 * RUN] ALIGNED;
            widen(both, x, first + t, 2 * k, 2 * real, 2 * n);
            narrow((Rows){(char *)wide[t], 0, BF16}, 0, 0, both, 2 * n);
#else
            widen(wide[t], x, first + t, k, real, n);
#endif
        }
        for (i64 i = 0; i < n; i += 8)
            for (int t = 0; t < PANEL; t += 8)
                transpose_8x8(to + i * PANEL + t, PANEL, wide[t] + i, RUN);
    }
    meet(team);
}

static void multiply_chunk(const Linear *linear, const float *panels, Rows y, i64 tokens, i64 first,
                           i64 rows, Coming *coming) {
    enum { STRIDE = DEPTH + 16 };  // not a power of two, at which rows would share the cache's sets
    float sums[BLOCK / PANEL][CHUNK * PANEL] ALIGNED, wide[CHUNK * STRIDE] ALIGNED;
    i64 padded = round_up(linear->inputs, 8),
        depth = round_up(count_of(padded, count_of(padded, DEPTH)), 16);
    for (i64 k = 0; k < padded; k += depth) {
        i64 n = least(depth, padded - k), real = least(n, linear->inputs - k);
        for (i64 t = 0; t < tokens; t += PANEL) {
            const float *x = panels + t * padded + k * PANEL;
            for (i64 band = 0; band < rows; band += BAND) {
                float *a = tokens > PANEL ? wide + band * STRIDE : wide,
                      *c = sums[t / PANEL] + band * PANEL;
                for (i64 r = 0; t == 0 && r < BAND; r++)
                    widen(a + r * STRIDE, linear->weight, first + band + r, k,
                          band + r < rows ? real : 0, n);
                if (tokens - t <= LANES)
                    tile(BAND, 1, c, k == 0, a, STRIDE, 1, x, n, coming);
                else
                    for (int r = 0; r < BAND; r += TILE_ROWS)
                        tile(TILE_ROWS, 2, c + r * PANEL, k == 0, a + r * STRIDE, STRIDE, 1, x, n,
                             coming);
            }
        }
    }
    for (i64 t = 0; t < tokens; t += 8) {
        float out[8][CHUNK] ALIGNED;
        for (i64 r = 0; r < rows; r += 8)
            transpose_8x8(out[0] + r, CHUNK, sums[t / PANEL] + r * PANEL + t % PANEL, PANEL);
        for (i64 i = 0; i < least(8, tokens - t); i++)
            put_outputs(linear, y, t + i, first, out[i], rows);
    }
}

INLINE void multiply_dense(Team *team, const Linear *linear, Rows x, Rows y, i64 tokens,
                           float *scratch) {
    if (tokens <= FEW) return multiply_few(team, linear, x, y, tokens, scratch);
#ifdef PAIRS
    Linear paired = *linear;
    paired.weight.type = F32, paired.inputs /= 2, linear = &paired;
#endif
    i64 outputs = linear->outputs,
        unit = least(CHUNK, round_up(count_of(outputs, 4 * team->size), BAND));
    pack(team, scratch, x, tokens, linear->inputs);
    // Each member claims a chunk ahead, so that it knows which weights to fetch meanwhile.
    for (i64 first = team->rank * unit, next; first < outputs; first = next) {
        next = least((team->size + claim(team)) * unit, outputs);
        Coming coming = {at(linear->weight, next, 0),
                         at(linear->weight, least(next + unit, outputs), 0)};
        multiply_chunk(linear, scratch, y, tokens, first, least(unit, outputs - first), &coming);
    }
    meet(team);
}
