// From a row of logits to a token and its log-probabilities, in the steps of vLLM's sampler:
// penalties, temperature, top-k, top-p and min-p. Nothing is sorted.

typedef struct {
    const i64 *ids;
    i64 count;
} Tokens;

typedef struct {
    i64 row, top_k, logprobs;  // `logprobs` is -1 where none is wanted
    i64 seed;                  // of the noise for a race, or 0 to take the quantile `chance`
    double chance, temperature, top_p, min_p, repetition, frequency, presence;
    Tokens prompt, output;
} Draw;

typedef struct {
    i64 token, rank;
    double logprob;
} Entry;

enum { STRETCH = 4 * LANES };  // rows are padded to this, with minus infinity
#define EACH_VECTOR(i, n) for (i64 i = 0; i < (n); i += LANES)

INLINE int any_reaches(const float *values, float floor) {
    ivec found = {0};
    UNROLLED (v, STRETCH / LANES) found |= load(F32, values, v * LANES) >= floor;
    return any(found);
}

// `counts` is scratch. Only the places of these tokens are read.
static void penalise(float *logits, int32_t *counts, i64 width, const Draw *d) {
#define EACH_ID(of)                          \
    for (i64 i = 0, id; i < (of).count; i++) \
        if ((uint64_t)(id = (of).ids[i]) < (uint64_t)width)
    EACH_ID (d->prompt) counts[id] = 0;
    EACH_ID (d->output) counts[id] = 0;
    EACH_ID (d->output) counts[id]++;
    float repetition = d->repetition, frequency = d->frequency, presence = d->presence;
    for (const Tokens *own = &d->prompt; own <= &d->output; own++)
        EACH_ID (*own) {
            if (counts[id] < 0) continue;
            float x = logits[id] > 0 ? logits[id] / repetition : logits[id] * repetition;
            logits[id] = x - frequency * counts[id] - (counts[id] ? presence : 0);
            counts[id] = -1;
        }
}

static i64 gather_from(float *to, const float *values, i64 n, float floor) {
    i64 count = 0;
    for (i64 k = 0; k < n; k += STRETCH)
        if (any_reaches(values + k, floor))
            for (i64 i = k; i < k + STRETCH; i++)
                to[count] = values[i], count += values[i] >= floor;
    return count;
}

// The least of the largest values whose sum, or else whose number, reaches `goal`. It is a
// quickselect, and uses the values up.
static float least_kept(float *values, i64 n, double goal, int by_sum) {
    for (uint32_t chance = 1;; chance = chance * 747796405 + 1) {
        float pivot = values[(uint64_t)(chance * 2654435761u) * n >> 32];
        vec above = splat(0), level = splat(0);
        *(vec *)(values + n) = splat(NAN);
        EACH_VECTOR (i, n) {
            vec x = load(F32, values, i), worth = by_sum ? x : splat(1);
            above += choose(x > pivot, worth, splat(0));
            level += choose(x == pivot, worth, splat(0));
        }
        i64 left = 0;
        if (sum_of(above) >= goal)
            for (i64 i = 0; i < n; i++) {
                float x = values[left] = values[i];
                left += x > pivot;
            }
        else if ((goal -= (double)sum_of(above) + sum_of(level)) > 0)
            for (i64 i = 0; i < n; i++) {
                float x = values[left] = values[i];
                left += x < pivot;
            }
        if (!(n = left)) return pivot;
    }
}

static float kth_largest(const float *values, i64 n, i64 k, float *spare) {
    // Each of k or more disjoint sets has a largest value, so the least of those is low enough.
    i64 sets = round_up(k, STRETCH);
    memcpy(spare, values, 4 * sets);
    for (i64 first = sets; first + sets <= n; first += sets)
        EACH_VECTOR (i, sets)
            *(vec *)(spare + i) = larger(load(F32, spare, i), load(F32, values + first, i));
    float floor = spare[0];
    for (i64 i = 1; i < sets; i++) floor = spare[i] < floor ? spare[i] : floor;
    return least_kept(spare, gather_from(spare, values, n, floor), k, 0);
}

// Zeroes the shares below `floor`, makes their logits minus infinity, and returns what is left.
static float cut_below(float *logits, float *shares, i64 n, float floor) {
    vec total = splat(0);
    EACH_VECTOR (i, n) {
        vec *share = (vec *)(shares + i), *logit = (vec *)(logits + i);
        *logit = choose(*share < floor, splat(-INFINITY), *logit);
        total += *share = choose(*share < floor, splat(0), *share);
    }
    return sum_of(total);
}

static i64 at_quantile(const float *shares, i64 n, double chance) {
    double left = 0;
    i64 last = 0;
    for (int pass = 0; pass < 2; pass++, left *= chance)
        for (i64 k = 0; k < n; k += STRETCH) {
            vec sums = splat(0);
            UNROLLED (v, STRETCH / LANES) sums += load(F32, shares + k, v * LANES);
            float sum = sum_of(sums);
            if (sum > 0) last = k;
            if (pass && left < sum) goto found;
            left += pass ? -sum : sum;
        }
    left = INFINITY;
found:;
    i64 token = last;
    for (i64 i = last; i < last + STRETCH && left >= 0; i++)
        if (shares[i] > 0) token = i, left -= shares[i];
    return token;
}

// vLLM takes the largest share over exponential noise. On x86, torch makes that noise from this
// multiplicative generator, so a seed gives the tokens that it gives in vLLM.
enum { MODULUS = 2147483647, MULTIPLIER = 1132489760 };

INLINE uint32_t times(uint32_t a, uint32_t b) {
    uint64_t product = (uint64_t)a * b;
    uint32_t folded = (product & MODULUS) + (product >> 31), lower = folded - MODULUS;
    return lower < folded ? lower : folded;
}

static i64 by_race(const float *shares, i64 n, uint32_t seed) {
    uint32_t powers[STRETCH + 1] = {1};
    for (int i = 0; i < STRETCH; i++) powers[i + 1] = times(powers[i], MULTIPLIER);
    float best = 0;
    i64 token = 0;
    for (i64 k = 0; k < n; k += STRETCH, seed = times(seed, powers[STRETCH])) {
        if (!any_reaches(shares + k, 0x1p-126f)) continue;
        float uniform[STRETCH], lead[STRETCH];
        for (int i = 0; i < STRETCH; i++) uniform[i] = (int32_t)times(seed, powers[i]) * 0x1p-31f;
        // The noise is at least 1 - uniform, so few tokens need its logarithm.
        for (int i = 0; i < STRETCH; i++) lead[i] = shares[k + i] - best * (1 - uniform[i]);
        if (!any_reaches(lead, 0)) continue;
        for (int i = 0; i < STRETCH; i++) {
            float pace = lead[i] < 0 ? 0 : shares[k + i] / (0x1p-126f - logf(uniform[i]));
            if (pace > best) best = pace, token = k + i;
        }
    }
    return token;
}

// The likeliest `count` tokens, in order.
static void list_best(Entry *best, i64 count, const float *logits, i64 width) {
    i64 filled = 0;
    for (i64 k = 0; k < width; k += STRETCH) {
        if (filled == count &&
            !any_reaches(logits + k, nextafterf(best[count - 1].logprob, INFINITY)))
            continue;
        for (i64 i = k; i < least(k + STRETCH, width); i++) {
            if (filled == count && logits[i] <= best[count - 1].logprob) continue;
            i64 place = filled < count ? filled++ : count - 1;
            for (; place && best[place - 1].logprob < logits[i]; place--)
                best[place] = best[place - 1];
            best[place] = (Entry){i, 0, logits[i]};
        }
    }
}

INLINE i64 room_to_pick(i64 width) { return 3 * round_up(width, STRETCH) + STRETCH; }

// `entries` gets the token, and then the likeliest. The token is -1 for a row with no distribution,
// which has a NaN or no finite maximum.
static void pick(Rows rows, i64 width, const Draw *d, Entry *entries, float *logits) {
    i64 n = round_up(width, STRETCH), token = 0;
    float *shares = logits + n, *spare = shares + n, heat = d->temperature ? d->temperature : 1;
    widen(logits, rows, d->row, 0, width, 0);
    for (i64 i = width; i < n; i++) logits[i] = -INFINITY;
    penalise(logits, (int32_t *)shares, width, d);
    if (heat != 1)
        EACH_VECTOR (i, n) *(vec *)(logits + i) /= heat;
    vec tops[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    ivec lost = {0};
    for (i64 k = 0; k < n; k += STRETCH)
        UNROLLED (v, 4) {
            vec x = load(F32, logits + k, v * LANES);
            tops[v] = larger(tops[v], x), lost |= x != x;
        }
    float top = max_of(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]))), total = 0;
    entries->token = -1;
    if (any(lost) || isinf(top)) return;

    if (d->temperature || d->logprobs >= 0) {
        int limited = 0 < d->top_k && d->top_k < width;
        float floor = limited ? kth_largest(logits, n, d->top_k, spare) : -INFINITY;
        vec sums = splat(0);
        EACH_VECTOR (i, n) {
            vec *x = (vec *)(logits + i);
            ivec kept = *x >= floor;
            *x = choose(kept, *x, splat(-INFINITY));
            sums += *(vec *)(shares + i) = any(kept) ? exponential(*x - top) : splat(0);
        }
        total = sum_of(sums), floor = d->min_p;
        if (d->top_p < 1) {
            // Tokens below this can't together hold what top-p leaves out.
            i64 count = gather_from(spare, shares, n, (1 - d->top_p) * total / n);
            floor = fmaxf(floor, least_kept(spare, count, d->top_p * total, 1));
        }
        if (floor > 0) total = cut_below(logits, shares, n, floor);
    }
    if (d->temperature) {
        token = d->seed ? by_race(shares, n, d->seed) : at_quantile(shares, n, d->chance);
    } else {
        while (!any_reaches(logits + token, top)) token += STRETCH;
        while (logits[token] != top) token++;
    }
    *entries = (Entry){token, 1, logits[token]};
    if (d->logprobs < 0) return;
    vec ahead = splat(0);
    EACH_VECTOR (i, n) ahead += choose(load(F32, logits, i) > logits[token], splat(1), splat(0));
    entries->rank += sum_of(ahead);
    if (d->logprobs) list_best(entries + 1, d->logprobs, logits, width);
    for (i64 i = 0; i <= d->logprobs; i++) {
        entries[i].logprob = ((float)entries[i].logprob - top) - logf(total);
        if (i) entries[i].rank = i;
    }
}
