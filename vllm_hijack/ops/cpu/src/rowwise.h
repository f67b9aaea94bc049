// What works on one token at a time: norms, gated activations and rotary embeddings.

enum { PIECE = 256 };  // numbers that are widened at a time; also the largest head

typedef struct {
    Rows weight;
    i64 width;
    double epsilon, offset;  // each number is scaled by `offset + weight`
} Norm;

typedef struct {
    Rows table;  // for each position, cosines and then sines
    i64 width, neox;
} Rotary;

enum { SILU, GELU_TANH };

static void widen_sum(float *to, Rows x, Rows residual, i64 t, i64 column, i64 n) {
    widen(to, x, t, column, n, round_up(n, LANES));
    if (!residual.data) return;
    float more[PIECE];
    widen(more, residual, t, column, n, n);
    for (i64 i = 0; i < n; i++) to[i] += more[i];
}

// sum = x + residual, and y = its RMS norm. `residual` and `sum` may be absent. Any may be the
// same.
static void normalise(const Norm *norm, Rows x, Rows residual, Rows sum, Rows y, i64 t) {
    float values[PIECE] ALIGNED, weight[PIECE], offset = norm->offset;
    vec squares = splat(0);
    for (i64 k = 0; k < norm->width; k += PIECE) {
        i64 n = least(PIECE, norm->width - k);
        widen_sum(values, x, residual, t, k, n);
        for (i64 i = 0; i < n; i += LANES) squares += load(F32, values, i) * load(F32, values, i);
    }
    float scale = 1 / sqrtf(sum_of(squares) / norm->width + (float)norm->epsilon);
    for (i64 k = 0; k < norm->width; k += PIECE) {
        i64 n = least(PIECE, norm->width - k);
        widen_sum(values, x, residual, t, k, n);
        if (sum.data) narrow(sum, t, k, values, n);
        widen(weight, norm->weight, 0, k, n, n);
        for (i64 i = 0; i < n; i++) values[i] = values[i] * scale * (offset + weight[i]);
        narrow(y, t, k, values, n);
    }
}

// y = activation(first half of x) * second half of x. y may be x.
static void gate(Team *team, i64 kind, Rows x, Rows y, i64 tokens, i64 width) {
    i64 pieces = count_of(width, PIECE);
    EACH_OWN (task, team, tokens * pieces) {
        i64 t = task / pieces, k = task % pieces * PIECE, n = least(PIECE, width - k);
        float gates[PIECE] ALIGNED, values[PIECE] ALIGNED;
        widen(gates, x, t, k, n, round_up(n, LANES));
        widen(values, x, t, width + k, n, round_up(n, LANES));
        for (i64 i = 0; i < n; i += LANES) {
            vec g = load(F32, gates, i), z = g;
            if (kind == GELU_TANH)
                z = 1.59576912f * (g + 0.044715f * g * g * g);  // 1 + tanh(z) = 2 sigmoid(2z)
            *(vec *)(values + i) *= g * sigmoid(z);
        }
        narrow(y, t, k, values, n);
    }
    meet(team);
}

// Rotates the first `count` heads of token `t` in place.
static void rotate(const Rotary *rotary, Rows x, i64 t, i64 position, i64 count, i64 size) {
    float angles[PIECE], in[PIECE], out[PIECE];
    i64 width = rotary->width, half = width / 2;
    const float *cosine = angles, *sine = angles + half;
    widen(angles, rotary->table, position, 0, width, width);
    for (i64 head = 0; head < count; head++) {
        widen(in, x, t, head * size, width, width);
        if (rotary->neox) {
            for (i64 i = 0; i < half; i++) out[i] = in[i] * cosine[i] - in[half + i] * sine[i];
            for (i64 i = 0; i < half; i++)
                out[half + i] = in[half + i] * cosine[i] + in[i] * sine[i];
        } else {
            for (i64 i = 0; i < half; i++) {
                out[2 * i] = in[2 * i] * cosine[i] - in[2 * i + 1] * sine[i];
                out[2 * i + 1] = in[2 * i + 1] * cosine[i] + in[2 * i] * sine[i];
            }
        }
        narrow(x, t, head * size, out, width);
    }
}
