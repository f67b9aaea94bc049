// Choosing a token from a row of logits, with no table of probabilities.

static void widen_logits(float *to, Rows logits, i64 row, i64 first, i64 n) {
    widen(to, logits, row, first, n, 0);
    for (i64 i = n; i < PIECE; i++) to[i] = -INFINITY;
}

// Leaves a piece's unnormalised probabilities in `shares`, and returns their sum.
static float shares_of(float *shares, Rows logits, i64 row, i64 first, i64 n, float top,
                       float temperature) {
    vec total = splat(0);
    widen_logits(shares, logits, row, first, n);
    for (vec *v = (vec *)shares; v < (vec *)(shares + PIECE); v++)
        total += *v = exponential((*v - top) / temperature);
    return sum_of(total);
}

// At temperature 0, the first of the likeliest. Otherwise the token at which the cumulative
// probability passes `chance`. Whatever the logits hold, the result is one of the `width` ids.
static i64 pick(Rows logits, i64 row, i64 width, float temperature, double chance) {
    float piece[PIECE] ALIGNED, top = -INFINITY;
    i64 best = 0;
    for (i64 k = 0; k < width; k += PIECE) {
        ivec higher = {0};
        widen_logits(piece, logits, row, k, least(PIECE, width - k));
        for (i64 i = 0; i < PIECE; i += LANES) higher |= load(F32, piece, i) > top;
        if (sum_of(choose(higher, splat(1), splat(0))))
            for (i64 i = 0; i < PIECE; i++)
                if (piece[i] > top) top = piece[i], best = k + i;
    }
    if (temperature == 0) return best;
    double left = 0;
    for (i64 k = 0; k < width; k += PIECE)
        left += shares_of(piece, logits, row, k, least(PIECE, width - k), top, temperature);
    left *= chance;
    for (i64 k = 0; k < width; k += PIECE) {
        float sum = shares_of(piece, logits, row, k, least(PIECE, width - k), top, temperature);
        if (left < sum) {
            for (i64 i = 0; i < PIECE && left >= 0; i++)
                if (piece[i] > 0) best = k + i, left -= piece[i];
            break;
        }
        left -= sum;
    }
    return best;
}
