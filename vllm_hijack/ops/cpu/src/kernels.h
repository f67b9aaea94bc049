// The kernels that Python calls. Each takes one record of 8-byte fields, which `kernels.py` or
// `decoder.py` has checked and packed in the same order, and a number of threads.
//
// A file that includes this one defines LANES, and KERNEL(name) to declare an entry point.
#include "products.h"
#include "rowwise.h"
#include "attention.h"
#include "decoder.h"
#include "sampling.h"

typedef struct {
    Linear linear;
    Rows x, y;
    i64 tokens;
} LinearCall;
static void do_linear(Team *team, const void *arguments) {
    const LinearCall *c = arguments;
    multiply(team, &c->linear, c->x, c->y, c->tokens, team->buffers[0]);
}
KERNEL(linear)(const LinearCall *c, int threads) {
    return run(do_linear, c, threads, SIZES(room_to_multiply(&c->linear, c->tokens)));
}

typedef struct {
    Packed table;
    Rows y;
    const i64 *ids;
    i64 tokens, width;
} EmbedCall;
static void do_embed(Team *team, const void *arguments) {
    const EmbedCall *c = arguments;
    EACH_OWN (t, team, c->tokens) read_row(&c->table, c->ids[t], c->y, t, c->width);
}
KERNEL(embed)(const EmbedCall *c, int threads) {
    return run(do_embed, c, least(threads, c->tokens / 8), SIZES(0));
}

typedef struct {
    Norm norm;
    Rows x, residual, sum, y;
    i64 tokens;
} NormCall;
static void do_norm(Team *team, const void *arguments) {
    const NormCall *c = arguments;
    EACH_OWN (t, team, c->tokens) normalise(&c->norm, c->x, c->residual, c->sum, c->y, t);
}
KERNEL(norm)(const NormCall *c, int threads) {
    return run(do_norm, c, least(threads, c->tokens / 8), SIZES(0));
}

typedef struct {
    Rows x, y;
    i64 activation, tokens, width;
} GateCall;
static void do_gate(Team *team, const void *arguments) {
    const GateCall *c = arguments;
    gate(team, c->activation, c->x, c->y, c->tokens, c->width);
}
KERNEL(gate)(const GateCall *c, int threads) {
    return run(do_gate, c, least(threads, c->tokens / 2), SIZES(0));
}

typedef struct {
    Rotary rotary;
    Rows x;
    const i64 *positions;
    i64 tokens, heads, size;
} RotateCall;
static void do_rotate(Team *team, const void *arguments) {
    const RotateCall *c = arguments;
    EACH_OWN (t, team, c->tokens) rotate(&c->rotary, c->x, t, c->positions[t], c->heads, c->size);
}
KERNEL(rotate)(const RotateCall *c, int threads) {
    return run(do_rotate, c, least(threads, c->tokens / 8), SIZES(0));
}

typedef struct {
    Attention attention;
    Step step;
    Rows query, key, value, output;
} AttentionCall;
static void do_attention(Team *team, const void *arguments) {
    const AttentionCall *c = arguments;
    EACH_OWN (t, team, c->step.tokens)
        store_token(&c->attention, c->key, c->value, t, c->step.slots[t]);
    meet(team);
    attend(team, &c->attention, &c->step, c->query, c->output, team->buffers[0]);
}
KERNEL(attention)(const AttentionCall *c, int threads) {
    return run(do_attention, c, threads, SIZES(room_to_attend(&c->attention, &c->step)));
}

typedef struct {
    Mlp mlp;
    Rows x, y;
    i64 tokens;
} MlpCall;
static void do_mlp(Team *team, const void *arguments) {
    const MlpCall *c = arguments;
    feed_forward(team, &c->mlp, c->x, c->y, c->tokens, team->buffers[0], team->buffers[1]);
}
KERNEL(mlp)(const MlpCall *c, int threads) {
    return run(do_mlp, c, threads,
               SIZES(room_for_mlp(&c->mlp, c->tokens), scratch_for_mlp(&c->mlp, c->tokens)));
}

static void do_layers(Team *team, const void *arguments) {
    const LayersCall *c = arguments;
    for (i64 i = 0; i < c->count; i++) decode_layer(team, c, c->layers + i);
}
KERNEL(layers)(const LayersCall *c, int threads) {
    i64 sizes[BUFFERS] = {0};
    for (const Layer *layer = c->layers; layer < c->layers + c->count; layer++) {
        i64 tokens = c->step.tokens, hidden = layer->qkv.inputs,
            scratch =
                most(room_to_multiply(&layer->qkv, tokens), room_to_multiply(&layer->out, tokens));
        const i64 *own = SIZES(tokens * hidden, tokens * hidden, tokens * layer->qkv.outputs,
                               room_for_mlp(&layer->mlp, tokens),
                               most(scratch, scratch_for_mlp(&layer->mlp, tokens)),
                               room_to_attend(&layer->attention, &c->step));
        for (int i = 0; i < BUFFERS; i++) sizes[i] = most(sizes[i], own[i]);
    }
    return run(do_layers, c, threads, sizes);
}

typedef struct {
    Rows logits;
    Entry *entries;
    i64 each, width, count;
    Draw draws[];
} PickCall;
static void do_pick(Team *team, const void *arguments) {
    const PickCall *c = arguments;
    float *scratch = team->buffers[0] + team->rank * room_to_pick(c->width);
    for (i64 i; (i = claim(team)) < c->count;)
        pick(c->logits, c->width, c->draws + i, c->entries + i * c->each, scratch);
}
KERNEL(pick)(const PickCall *c, int threads) {
    threads = most(least(threads, c->count), 1);
    return run(do_pick, c, threads, SIZES(threads * room_to_pick(c->width)));
}
