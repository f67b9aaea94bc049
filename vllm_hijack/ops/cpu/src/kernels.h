// The kernels that Python calls. Each takes one record of 8-byte fields, which `kernels.py` or
// `decoder.py` has checked and packed in the same order, and a number of threads.
//
// A file that includes this one defines LANES, and KERNEL(name) to declare an entry point.
#include "vector.h"
#include "team.h"
#include "matmul.h"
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
    return run(do_linear, c, threads, SIZES(room_to_multiply(c->tokens, c->linear.inputs)));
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
    i64 widest = most(c->mlp.gate_up.inputs, c->mlp.down.inputs);
    return run(do_mlp, c, threads,
               SIZES(room_for_mlp(&c->mlp, c->tokens), room_to_multiply(c->tokens, widest)));
}

typedef struct {
    i64 count;
    LayerCall calls[];
} LayersCall;
static void do_layers(Team *team, const void *arguments) {
    const LayersCall *all = arguments;
    for (i64 i = 0; i < all->count; i++) decode_layer(team, all->calls + i);
}
KERNEL(layers)(const LayersCall *all, int threads) {
    i64 sizes[BUFFERS] = {0};
    for (const LayerCall *c = all->calls; c < all->calls + all->count; c++) {
        const Layer *layer = &c->layer;
        i64 tokens = c->step.tokens, hidden = layer->qkv.inputs,
            widest = most(hidden, most(layer->out.inputs, layer->mlp.down.inputs));
        const i64 *own = SIZES(tokens * hidden, tokens * hidden, tokens * layer->qkv.outputs,
                               room_for_mlp(&layer->mlp, tokens), room_to_multiply(tokens, widest),
                               room_to_attend(&c->attention, &c->step));
        for (int i = 0; i < BUFFERS; i++) sizes[i] = most(sizes[i], own[i]);
    }
    return run(do_layers, all, threads, sizes);
}

typedef struct {
    Rows logits;
    const double *temperatures, *chances;
    i64 *tokens, rows, width;
} PickCall;
static void do_pick(Team *team, const void *arguments) {
    const PickCall *c = arguments;
    EACH_OWN (row, team, c->rows)
        c->tokens[row] = pick(c->logits, row, c->width, c->temperatures[row], c->chances[row]);
}
KERNEL(pick)(const PickCall *c, int threads) {
    return run(do_pick, c, least(threads, c->rows), SIZES(0));
}
