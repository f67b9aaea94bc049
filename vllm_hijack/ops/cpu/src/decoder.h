// Whole decoder layers in one call, with float32 between their parts.

typedef struct {
    Linear gate_up, down;
    i64 activation;
} Mlp;

// A norm without weights is left out.
typedef struct {
    Norm before_attention, query_norm, key_norm, after_attention, before_mlp, after_mlp;
    Linear qkv, out;
    Rotary rotary;
    Mlp mlp;
    Attention attention;
} Layer;

static const Rows ABSENT;

INLINE i64 room_for_mlp(const Mlp *mlp, i64 tokens) {
    return least(tokens, BLOCK) * mlp->gate_up.outputs;
}

INLINE i64 scratch_for_mlp(const Mlp *mlp, i64 tokens) {
    return most(room_to_multiply(&mlp->gate_up, tokens), room_to_multiply(&mlp->down, tokens));
}

static void feed_forward(Team *team, const Mlp *mlp, Rows x, Rows y, i64 tokens, float *inner,
                         float *scratch) {
    Rows both = floats(inner, mlp->gate_up.outputs);
    for (i64 done = 0; done < tokens; done += BLOCK) {
        i64 n = least(BLOCK, tokens - done);
        multiply(team, &mlp->gate_up, from(x, done, 0), both, n, scratch);
        gate(team, mlp->activation, both, both, n, mlp->down.inputs);
        multiply(team, &mlp->down, both, from(y, done, 0), n, scratch);
    }
}

static void normalise_heads(const Norm *norm, Rows x, i64 t, i64 count) {
    for (i64 head = 0; norm->weight.data && head < count; head++) {
        Rows own = from(x, 0, head * norm->width);
        normalise(norm, own, ABSENT, ABSENT, own, t);
    }
}

typedef struct {
    Step step;
    const i64 *positions;
    Rows x, residual, sum;  // x becomes a layer's output, and `sum` the residual for the next one
    i64 count;
    Layer layers[];
} LayersCall;

static void decode_layer(Team *team, const LayersCall *call, const Layer *layer) {
    const Attention *a = &layer->attention;
    Rows residual = layer == call->layers ? call->residual : call->sum;
    i64 tokens = call->step.tokens, hidden = layer->qkv.inputs;
    float **buffers = team->buffers, *scratch = buffers[4];
    Rows stream = floats(buffers[0], hidden), x = floats(buffers[1], hidden),
         query = floats(buffers[2], layer->qkv.outputs);
    Rows key = from(query, 0, a->heads * a->size), value = from(key, 0, a->kv_heads * a->size);

    EACH_OWN (t, team, tokens) normalise(&layer->before_attention, call->x, residual, stream, x, t);
    meet(team);
    multiply(team, &layer->qkv, x, query, tokens, scratch);
    EACH_OWN (t, team, tokens) {
        normalise_heads(&layer->query_norm, query, t, a->heads);
        normalise_heads(&layer->key_norm, key, t, a->kv_heads);
        rotate(&layer->rotary, query, t, call->positions[t], a->heads + a->kv_heads, a->size);
        store_token(a, key, value, t, call->step.slots[t]);
    }
    meet(team);
    attend(team, a, &call->step, query, query,
           buffers[5]);  // no query is read after its result is written
    multiply(team, &layer->out, query, x, tokens, scratch);
    EACH_OWN (t, team, tokens) {
        if (layer->after_attention.weight.data)
            normalise(&layer->after_attention, x, ABSENT, ABSENT, x, t);
        normalise(&layer->before_mlp, x, stream, call->sum, x, t);
    }
    meet(team);
    feed_forward(team, &layer->mlp, x, layer->after_mlp.weight.data ? x : call->x, tokens,
                 buffers[3], scratch);
    if (!layer->after_mlp.weight.data) return;
    EACH_OWN (t, team, tokens) normalise(&layer->after_mlp, x, ABSENT, ABSENT, call->x, t);
    meet(team);
}
