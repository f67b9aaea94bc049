// A linear layer, y = x W^T + b, with weights as torch holds them or quantised.

// Numbers for each strip, each group of inputs, and each of the strip's rows. They may be absent.
typedef struct {
    const char *data;
    i64 type;
} Scales;

// `ops/quantised.py` describes this layout.
typedef struct {
    const char *low, *high;
    Scales scales, steps, minima, zeros;
    const int32_t *order;
    i64 outputs, depth, bits, zero, group, span;
    i64 ceiling;  // no level is higher. It is 0 for FP8, whose codes are no whole numbers
    i64 has_table;
    uint8_t table[16];
} Packed;

typedef struct Linear Linear;
struct Linear {
    int (*product)(Team *, const Linear *, Rows x, Rows y, i64 tokens, float *scratch);
    Rows weight, bias;
    i64 outputs, inputs;
    const Packed *parts;  // in the place of `weight`, one below another
    i64 count, depth;     // their number, and the most inputs of any with its padding
};

enum {
    PANEL = 2 * LANES,  // the width of a tile
    CHUNK = 48,         // the most outputs that are written together
    BLOCK = 128,        // tokens that share one reading of the weights
};

// The floats of scratch that any product needs.
INLINE i64 room_to_multiply(const Linear *linear, i64 tokens) {
    return round_up(least(tokens, BLOCK), PANEL) * (round_up(linear->depth, 8) + 16);
}

// All of the team have the whole result when this returns.
INLINE void multiply(Team *team, const Linear *linear, Rows x, Rows y, i64 tokens, float *scratch) {
    for (i64 done = 0; done < tokens; done += BLOCK)
        linear->product(team, linear, from(x, done, 0), from(y, done, 0),
                        least(BLOCK, tokens - done), scratch);
}

static void put_outputs(const Linear *linear, Rows y, i64 token, i64 first, float *values, i64 n) {
    if (linear->bias.data) {
        float bias[CHUNK];
        widen(bias, linear->bias, 0, first, n, n);
        for (i64 i = 0; i < n; i++) values[i] += bias[i];
    }
    narrow(y, token, first, values, n);
}
