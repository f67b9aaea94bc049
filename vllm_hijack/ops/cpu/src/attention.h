// Causal attention that reads the paged cache in place.
//
// A sequence with one query is cut along its keys, so that one long sequence keeps every thread
// busy. With more queries, the lanes of a vector are queries, and the softmax is taken as it goes.

typedef struct {
    Rows keys, values;   // a row for each slot of the cache
    Rows slopes, sinks;  // a number for each head, or absent
    i64 heads, kv_heads, size, window;
    double scale, cap;
} Attention;

typedef struct {
    i64 first_token, queries, length, first_block;
} Sequence;

typedef struct {
    const Sequence *sequences;
    const i64 *blocks,
        *slots;  // all block tables, end to end; and the slot of each of the step's tokens
    i64 count, tokens, block_size;
} Step;

enum {
    PART = 64,                    // keys in a task of a lone query
    KEYS = 48,                    // keys that are widened together for several queries
    PANELS = 128 / PANEL,         // panels of queries that share them
    COLUMNS = LANES == 8 ? 4 : 8  // of the values, in a tile
};
#define LOWEST (-1e30f)  // finite, so that no difference of two maxima is a NaN

static void find_slots(i64 *slots, const Step *step, const Sequence *s, i64 first, i64 n) {
    const i64 *block = step->blocks + s->first_block + first / step->block_size;
    for (i64 i = 0, within = first % step->block_size; i < n; i++) {
        slots[i] = *block * step->block_size + within;
        if (++within == step->block_size) within = 0, block++;
    }
}

INLINE i64 first_seen(const Attention *a, i64 position) {
    return a->window ? most(position + 1 - a->window, 0) : 0;
}
INLINE float of_head(Rows numbers, i64 head, float absent) {
    return numbers.data ? load_one(numbers.type, numbers.data, head) : absent;
}
INLINE i64 parts_of(const Attention *a, const Sequence *s) {
    return s->queries == 1 ? count_of(s->length - first_seen(a, s->length - 1), PART) : 0;
}

// The score of a key that is `behind` positions before its query.
INLINE vec score(const Attention *a, vec product, ivec behind, vec slope) {
    vec s = product * (float)a->scale;
    if (a->cap) {
        vec z = s * (float)(1 / a->cap), squared = z * z;  // near 0 the sigmoid would lose digits
        vec series =
            z * (1.0f + squared * (-1 / 3.0f + squared * (2 / 15.0f - squared * (17 / 315.0f))));
        s = (float)a->cap * choose(squared < 0.04f, series, 2.0f * sigmoid(2.0f * z) - 1.0f);
    }
    if (a->slopes.data) s -= slope * __builtin_convertvector(behind, vec);
    return choose(a->window ? (behind < 0) | (behind >= (int32_t)a->window) : behind < 0,
                  splat(-INFINITY), s);
}

static void store_token(const Attention *a, Rows key, Rows value, i64 t, i64 slot) {
    float head[PIECE];
    for (i64 k = 0; k < a->kv_heads * a->size; k += a->size) {
        widen(head, key, t, k, a->size, 0), narrow(a->keys, slot, k, head, a->size);
        widen(head, value, t, k, a->size, 0), narrow(a->values, slot, k, head, a->size);
    }
}

// out[i] = sum over keys of shares[i][key] * that key's value, for up to three heads.
INLINE void mix_as(i64 type, int count, float *out, i64 stride, float shares[3][PART],
                   char **values, i64 n, i64 size) {
    i64 k = 0;
    for (; k + 4 * LANES <= size; k += 4 * LANES) {
        vec sums[3][4];
        CLEAR(sums, count, 4);
        for (i64 key = 0; key < n; key++)
            UNROLLED (v, 4)
                UNROLLED (i, count)
                    sums[i][v] += shares[i][key] * load(type, values[key], k + v * LANES);
        UNROLLED (i, count)
            UNROLLED (v, 4) *(vec *)(out + i * stride + k + v * LANES) = sums[i][v];
    }
    for (; k + LANES <= size; k += LANES) {
        vec sums[3] = {0};
        for (i64 key = 0; key < n; key++)
            UNROLLED (i, count) sums[i] += shares[i][key] * load(type, values[key], k);
        UNROLLED (i, count) *(vec *)(out + i * stride + k) = sums[i];
    }
    for (; k < size; k++)
        for (int i = 0; i < count; i++) {
            float sum = 0;
            for (i64 key = 0; key < n; key++)
                sum += shares[i][key] * load_one(type, values[key], k);
            out[i * stride + k] = sum;
        }
}

INLINE void fetch(const char *start, i64 bytes) {
    for (i64 i = 0; i < bytes; i += 64) __builtin_prefetch(start + i, 0, 2);
}

// Some of a lone query's keys. They are all in the cache, though `slots` repeats the last to its
// end.
typedef struct {
    const Sequence *sequence;
    i64 index, first, count, slots[PART];
} Part;

// The part that comes `ahead` parts after the start of this sequence's.
static void find_part(Part *part, const Attention *a, const Step *step, const Sequence *s,
                      i64 ahead) {
    while (ahead >= parts_of(a, s)) ahead -= parts_of(a, s++);
    part->sequence = s, part->index = ahead,
    part->first = first_seen(a, s->length - 1) + ahead * PART;
    part->count = least(PART, s->length - part->first);
    find_slots(part->slots, step, s, part->first, part->count);
    for (i64 i = part->count; i < PART; i++) part->slots[i] = part->slots[i - 1];
}

// For each head, `out` gets the unscaled mix of one part's values, its top score and its sum of
// shares. Meanwhile the next part is fetched from memory.
static void attend_part(const Attention *a, const Part *part, const Part *next, Rows query,
                        float *out) {
    const Sequence *s = part->sequence;
    i64 first = part->first, n = part->count, size = a->size, group = a->heads / a->kv_heads,
        stride = size + 2, type = a->keys.type;
    i64 row = 0, column = 0;  // of the next part, as far as it has been fetched
    for (i64 head = 0, count; head < a->heads; head += count, out += count * stride) {
        float q[3][PIECE] ALIGNED, shares[3][PART] ALIGNED = {0};
        char *keys[PART], *values[PART];
        count = group == 4 ? 2 : least(3, group - head % group);
        for (i64 i = 0; i < count; i++)
            widen(q[i], query, s->first_token, (head + i) * size, size, 0);
        for (i64 key = 0; key < round_up(n, 4); key++) {
            keys[key] = at(a->keys, part->slots[key], head / group * size);
            values[key] = at(a->values, part->slots[key], head / group * size);
        }
        for (i64 key = 0; key < n; key += 4) {
            __m128 sums[3];
            for (int j = 0; j < 4 && row < next->count; j++) {
                fetch(at(a->keys, next->slots[row], column), size * bytes_of(type));
                fetch(at(a->values, next->slots[row], column), size * bytes_of(type));
                if ((column += size) == a->kv_heads * size) column = 0, row++;
            }
            dots(type, count, sums, q[0], PIECE, keys + key, size, 0);
            for (i64 i = 0; i < count; i++) _mm_storeu_ps(shares[i] + key, sums[i]);
        }
        for (i64 i = 0; i < count; i++) {
            vec *row = (vec *)shares[i], top = splat(LOWEST), total = splat(0),
                slope = splat(of_head(a->slopes, head + i, 0));
            for (i64 v = 0; v * LANES < n; v++) {
                row[v] =
                    score(a, row[v], (int32_t)(s->length - 1 - first - v * LANES) - lane_numbers(),
                          slope);
                top = larger(top, row[v]);
            }
            float highest = out[i * stride + size] = max_of(top);
            for (i64 v = 0; v * LANES < n; v++) total += row[v] = exponential(row[v] - highest);
            out[i * stride + size + 1] = sum_of(total);
        }
        if (count == 1)
            BY_TYPE(type, mix_as, 1, out, stride, shares, values, n, size);
        else if (count == 2)
            BY_TYPE(type, mix_as, 2, out, stride, shares, values, n, size);
        else
            BY_TYPE(type, mix_as, 3, out, stride, shares, values, n, size);
    }
}

static void merge_parts(const Attention *a, const float *parts, i64 count, Rows output, i64 token,
                        i64 head) {
    i64 size = a->size, stride = a->heads * (size + 2);
    float mixed[PIECE], sink = of_head(a->sinks, head, LOWEST), top = sink;
    parts += head * (size + 2);
    for (i64 p = 0; p < count; p++)
        top = parts[p * stride + size] > top ? parts[p * stride + size] : top;
    float total = exponential(splat(sink - top))[0];
    memset(mixed, 0, 4 * size);
    for (i64 p = 0; p < count; p++, parts += stride) {
        float share = exponential(splat(parts[size] - top))[0];
        total += share * parts[size + 1];
        for (i64 k = 0; k < size; k++) mixed[k] += share * parts[k];
    }
    for (i64 k = 0; k < size; k++) mixed[k] /= total;
    narrow(output, token, head * size, mixed, size);
}

// The running softmax of PANEL queries. A lane is one head of one token.
typedef struct {
    float query[PIECE * PANEL], mixed[PIECE * PANEL];
    vec top[2], total[2], slope[2];
    ivec position[2];
} Panel;

static void absorb(const Attention *a, Panel *p, const float *keys, const float *values, i64 first,
                   i64 n) {
    float shares[KEYS * PANEL] ALIGNED;
    i64 size = round_up(a->size, 8);
    for (i64 key = 0; key < n; key += TILE_ROWS)
        tile(TILE_ROWS, 2, shares + key * PANEL, 1, keys + key * size, size, 1, p->query, size, 0);
    for (int v = 0; v < 2; v++) {
        vec *column = (vec *)shares + v, top = p->top[v], total = splat(0);
        for (i64 key = 0; key < n; key++) {
            column[2 * key] =
                score(a, column[2 * key], p->position[v] - (int32_t)(first + key), p->slope[v]);
            top = larger(top, column[2 * key]);
        }
        for (i64 key = 0; key < n; key++)
            total += column[2 * key] = exponential(column[2 * key] - top);
        for (i64 key = n; key % 4; key++) column[2 * key] = splat(0);
        vec shrink = exponential(p->top[v] - top);
        for (i64 k = 0; k < size; k++) ((vec *)p->mixed)[2 * k + v] *= shrink;
        p->total[v] = p->total[v] * shrink + total, p->top[v] = top;
    }
    for (i64 k = 0; k < size; k += COLUMNS)
        tile(COLUMNS, 2, p->mixed + k * PANEL, 0, values + k, 1, size, shares, n, 0);
}

// Up to PANELS panels of the queries that share one key head, from lane `start` on.
static void attend_lanes(const Attention *a, const Step *step, const Sequence *s, Rows query,
                         Rows output, i64 kv_head, i64 start) {
    Panel panels[PANELS] ALIGNED;
    float keys[KEYS * PIECE] ALIGNED, values[KEYS * PIECE] ALIGNED, rows[8][PIECE] ALIGNED;
    i64 group = a->heads / a->kv_heads, size = round_up(a->size, 8), past = s->length - s->queries;
    i64 lanes = least(PANELS * PANEL, s->queries * group - start), used = count_of(lanes, PANEL);
    for (i64 i = 0; i < used * PANEL; i++) {
        Panel *p = panels + i / PANEL;
        i64 own = start + least(i, lanes - 1), head = kv_head * group + own % group,
            v = i % PANEL / LANES, lane = i % LANES;
        widen(rows[i % 8], query, s->first_token + own / group, head * a->size, a->size, size);
        for (i64 k = 0; i % 8 == 7 && k < size; k += 8)
            transpose_8x8(p->query + k * PANEL + i % PANEL - 7, PANEL, rows[0] + k, PIECE);
        p->position[v][lane] = past + own / group, p->slope[v][lane] = of_head(a->slopes, head, 0);
        p->top[v][lane] = of_head(a->sinks, head, LOWEST), p->total[v][lane] = !!a->sinks.data;
        if (i % PANEL == 0) memset(p->mixed, 0, 4 * size * PANEL);
    }
    i64 end = past + (start + lanes - 1) / group + 1;
    for (i64 first = first_seen(a, past + start / group); first < end; first += KEYS) {
        i64 n = least(KEYS, end - first), slots[KEYS] = {0};
        find_slots(slots, step, s, first, n);
        for (i64 key = 0; key < round_up(n, BAND); key++) {
            widen(keys + key * size, a->keys, slots[key], kv_head * a->size, key < n ? a->size : 0,
                  size);
            widen(values + key * size, a->values, slots[key], kv_head * a->size,
                  key < n ? a->size : 0, size);
        }
        for (Panel *p = panels; p < panels + used; p++) {
            i64 seen = least(n, p->position[1][LANES - 1] + 1 - first);
            if (seen > 0 && first + seen > first_seen(a, p->position[0][0]))
                absorb(a, p, keys, values, first, seen);
        }
    }
    for (i64 i = 0; i < lanes; i++) {
        Panel *p = panels + i / PANEL;
        for (i64 k = 0; i % 8 == 0 && k < size; k += 8)
            transpose_8x8(rows[0] + k, PIECE, p->mixed + k * PANEL + i % PANEL, PANEL);
        float *row = rows[i % 8], scale = 1 / p->total[i % PANEL / LANES][i % LANES];
        for (i64 k = 0; k < size; k++) row[k] *= scale;
        narrow(output, s->first_token + (start + i) / group,
               (kv_head * group + (start + i) % group) * a->size, row, a->size);
    }
}

static i64 room_to_attend(const Attention *a, const Step *step) {
    i64 parts = 0;
    for (i64 i = 0; i < step->count; i++) parts += parts_of(a, step->sequences + i);
    return parts * a->heads * (a->size + 2);
}

// The step's own keys and values must be in the cache already.
static void attend(Team *team, const Attention *a, const Step *step, Rows query, Rows output,
                   float *scratch) {
    const Sequence *s, *end = step->sequences + step->count;
    i64 stride = a->heads * (a->size + 2), parts = room_to_attend(a, step) / stride;
    i64 first = share_start(team, parts, 1), last = share_end(team, parts, 1) - 1;
    Part part, next;
    if (first <= last) {
        find_part(&next, a, step, step->sequences, first);
        for (i64 i = 0; i < next.count; i++) fetch(at(a->keys, next.slots[i], 0), a->keys.stride);
        for (i64 i = 0; i < next.count; i++)
            fetch(at(a->values, next.slots[i], 0), a->values.stride);
    }
    for (i64 i = first; i <= last; i++) {
        part = next;
        if (i < last) find_part(&next, a, step, part.sequence, part.index + 1);
        attend_part(a, &part, &next, query, scratch + i * stride);
    }
    i64 task = 0, own = claim(team);
    for (s = step->sequences; s < end; s++) {
        // The last queries see the most keys, and go first so that short tasks even out the end.
        i64 blocks =
            s->queries > 1 ? count_of(s->queries * (a->heads / a->kv_heads), PANELS * PANEL) : 0;
        for (i64 i = blocks * a->kv_heads - 1; i >= 0; i--)
            if (task++ == own)
                attend_lanes(a, step, s, query, output, i % a->kv_heads,
                             i / a->kv_heads * PANELS * PANEL),
                    own = claim(team);
    }
    meet(team);
    if (!parts) return;
    for (s = step->sequences; s < end; scratch += parts_of(a, s++) * stride)
        if (s->queries == 1)
            EACH_OWN (head, team, a->heads)
                merge_parts(a, scratch, parts_of(a, s), output, s->first_token, head);
    meet(team);
}
