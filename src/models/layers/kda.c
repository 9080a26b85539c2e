/* kda.c - Kimi delta attention. Each head keeps a matrix from keys to values, which every token decays and
 * corrects.
 *
 * That state cannot be cut back. So a step with drafts leaves it as it was, and logs the recurrence's inputs.
 * The rollback runs the recurrence again on the rows that were kept, which gives the bits of plain decoding.
 */
#include <math.h>

#include "base/arith.h"
#include "models/layer.h"
#include "ops/scratch.h"

#define LABEL_INPUTS "KDA inputs"
#define LABEL_STATE "KDA state"

enum {
    Q,
    K,
    V,
    Q_CONV,
    K_CONV,
    V_CONV,
    DECAY_A,
    DECAY_B,
    DECAY_BIAS,
    DECAY_RATE,
    BETA,
    GATE_A,
    GATE_B,
    NORM,
    OUT
};
enum { STATE, INPUT_LOG };

static float negated(float value) {
    return -value;
}

static tensor_specs tensors(const model_config *model, const sublayer *s) {
    const int hidden = model->hidden, heads = s->kda.heads, width = heads * KDA_DIM;
    /* clang-format off */
    tensor_specs t = {{
        [Q]          = {"attn_q.weight",       {hidden, width},      WEIGHT_BLOCKS, LABEL_INPUTS,    .antirez_name = "kda_q.weight"},
        [K]          = {"attn_k.weight",       {hidden, width},      WEIGHT_BLOCKS, LABEL_INPUTS,    .antirez_name = "kda_k.weight"},
        [V]          = {"attn_v.weight",       {hidden, width},      WEIGHT_BLOCKS, LABEL_INPUTS,    .antirez_name = "kda_v.weight"},
        [Q_CONV]     = {"ssm_conv1d_q.weight", {KDA_TAPS, 1, width}, WEIGHT_F32,    LABEL_STATE,     .antirez_name = "kda_q_conv.weight"},
        [K_CONV]     = {"ssm_conv1d_k.weight", {KDA_TAPS, 1, width}, WEIGHT_F32,    LABEL_STATE,     .antirez_name = "kda_k_conv.weight"},
        [V_CONV]     = {"ssm_conv1d_v.weight", {KDA_TAPS, 1, width}, WEIGHT_F32,    LABEL_STATE,     .antirez_name = "kda_v_conv.weight"},
        [DECAY_A]    = {"ssm_f_a.weight",      {hidden, KDA_DIM},    WEIGHT_BLOCKS, LABEL_INPUTS,    .antirez_name = "kda_f_a.weight"},
        [DECAY_B]    = {"ssm_f_b.weight",      {KDA_DIM, width},     WEIGHT_BLOCKS, LABEL_INPUTS,    .antirez_name = "kda_f_b.weight"},
        [DECAY_BIAS] = {"ssm_dt.bias",         {width},              WEIGHT_F32,    NULL,            .antirez_name = "kda_dt_bias.weight"},
        [DECAY_RATE] = {"ssm_a",               {heads},              WEIGHT_F32,    NULL,            .antirez_name = "kda_a_log.weight"},
        [BETA]       = {"ssm_beta.weight",     {hidden, heads},      WEIGHT_BLOCKS, LABEL_INPUTS,    .antirez_name = "kda_beta.weight"},
        [GATE_A]     = {"ssm_g_a.weight",      {hidden, KDA_DIM},    WEIGHT_BLOCKS, LABEL_INPUTS,    .antirez_name = "kda_g_a.weight"},
        [GATE_B]     = {"ssm_g_b.weight",      {KDA_DIM, width},     WEIGHT_BLOCKS, LABEL_INPUTS,    .antirez_name = "kda_g_b.weight"},
        [NORM]       = {"ssm_norm.weight",     {KDA_DIM},            WEIGHT_F32,    NULL,            .antirez_name = "kda_o_norm.weight"},
        [OUT]        = {"attn_output.weight",  {width, hidden},      WEIGHT_BLOCKS, LABEL_MIXER_OUT, .antirez_name = "kda_output.weight"},
    }};
    /* clang-format on */
    /* The operation wants exp(A_log). One dialect stores A_log, and the other -exp(A_log). */
    t.of[DECAY_RATE].map = model->dialect == DIALECT_ANTIREZ ? expf : negated;
    return t;
}

/* ---- Memory */

/* All that the recurrence takes from the rows of a step. */
typedef struct {
    float *qkv[3], *decay; /* [heads][KDA_DIM] */
    float *beta;           /* [heads] */
} inputs;

typedef struct {
    inputs in;
    float *gate, *out;           /* [heads][KDA_DIM] */
    float *decay_low, *gate_low; /* [KDA_DIM] */
} activations;

static inputs lay_out_inputs(const kda_config *c, int64_t rows, arena *memory) {
    inputs in;
    for (size_t i = 0; i < COUNT_OF(in.qkv); i++) in.qkv[i] = take_floats(memory, rows * c->heads * KDA_DIM);
    in.decay = take_floats(memory, rows * c->heads * KDA_DIM);
    in.beta = take_floats(memory, rows * c->heads);
    return in;
}

static activations lay_out(const kda_config *c, int64_t rows, arena *memory) {
    activations a = {.in = lay_out_inputs(c, rows, memory)};
    a.gate = take_floats(memory, rows * c->heads * KDA_DIM);
    a.out = take_floats(memory, rows * c->heads * KDA_DIM);
    a.decay_low = take_floats(memory, rows * KDA_DIM);
    a.gate_low = take_floats(memory, rows * KDA_DIM);
    return a;
}

/* A head's state includes the ring of its convolution's inputs. */
static cache_specs caches(const sublayer *s, quant_type cache_type) {
    (void)cache_type;
    arena log = {0};
    lay_out_inputs(&s->kda, SEGMENT_ROWS, &log);
    return (cache_specs){{
        [STATE] = {CACHE_STATE, sizeof(kda_head_state), .rows = s->kda.heads},
        [INPUT_LOG] = {CACHE_STEP_LOG, .row_bytes = log.used_bytes / SEGMENT_ROWS},
    }};
}

static workspace_needs needs(const model_config *model, const sublayer *s, workspace_size size) {
    arena counter = {0};
    lay_out(&s->kda, size.rows, &counter);
    const int widest = MAX_OF(model->hidden, s->kda.heads * KDA_DIM);
    return (workspace_needs){.temporary_bytes = counter.used_bytes,
                             .scratch_bytes = project_scratch_bytes((int)size.rows, 1, widest)};
}

static activations activations_of(const layer_pass *l) {
    arena memory = temporary_memory(l), log = {l->cache[INPUT_LOG], 0};
    activations a = lay_out(&l->self->kda, l->work->rows, &memory);
    if (l->pass->step.decode) a.in = lay_out_inputs(&l->self->kda, l->work->rows, &log);
    return a;
}

static void cost(const model_config *model, const sublayer *s, const step_load *load, cost_table *total) {
    (void)model;
    const double cells = (double)s->kda.heads * KDA_DIM * KDA_DIM;
    sluice_stage *state = cost_of(total, LABEL_STATE);
    state->bytes += 2 * cells * load->segments * sizeof(float);
    state->flops += 7 * cells * load->rows;
}

/* ---- The step */

/* The decay and the gate take two products each. In decode a GPU gives those a few of its blocks, while the
 * others make q, k and v. */
static void project_inputs(const layer_pass *l, const activations *a) {
    const matrix *w = l->w;
    const float *x = l->work->x;
    const projection k = product(a->in.qkv[1], w[K], x), v = product(a->in.qkv[2], w[V], x);
    const projection q = product(a->in.qkv[0], w[Q], x), beta = product(a->in.beta, w[BETA], x);
    const projection decay_low = product(a->decay_low, w[DECAY_A], x),
                     gate_low = product(a->gate_low, w[GATE_A], x);
    const projection decay = product(a->in.decay, w[DECAY_B], a->decay_low),
                     gate = product(a->gate, w[GATE_B], a->gate_low);
    if (l->pass->step.decode) {
        PROJECT(l, LABEL_INPUTS, gate_low, decay_low, beta);
        PROJECT(l, LABEL_INPUTS, decay, gate, q, k, v);
    } else {
        PROJECT(l, LABEL_INPUTS, q, k, v, decay_low, gate_low, beta);
        PROJECT(l, LABEL_INPUTS, decay, gate);
    }
}

static void recur(const layer_pass *l, const activations *a) {
    const matrix *w = l->w;
    const kda_op op = {
        .heads = l->self->kda.heads,
        .qkv = {a->in.qkv[0], a->in.qkv[1], a->in.qkv[2]},
        .conv = {w[Q_CONV].data, w[K_CONV].data, w[V_CONV].data},
        .decay = a->in.decay,
        .decay_bias = w[DECAY_BIAS].data,
        .decay_rate = w[DECAY_RATE].data,
        .decay_floor = l->self->kda.decay_floor,
        .beta = a->in.beta,
        .gate = a->gate,
        .norm = w[NORM].data,
        .norm_eps = l->model->norm_eps,
        .state = l->cache[STATE],
        .state_stride_bytes = l->pass->state_stride_bytes,
        .out = a->out,
    };
    add_op(l, LABEL_STATE, (operation){.kind = OP_KDA, .kda = op});
}

static void forward(const layer_pass *l) {
    const activations a = activations_of(l);
    project_inputs(l, &a);
    recur(l, &a);
    PROJECT(l, LABEL_MIXER_OUT, product(l->work->branch, l->w[OUT], a.out));
}

static void rollback(const layer_pass *l) {
    const activations a = activations_of(l);
    recur(l, &a);
}

static sluice_status divide(const model_config *model, sublayer *s, sluice_error *err) {
    return divide_count(model, s, &s->kda.heads, 1, "KDA heads", err);
}

const layer_kind KDA_KIND = {.name = "KDA",
                             .tensors = tensors,
                             .caches = caches,
                             .workspace = needs,
                             .cost = cost,
                             .forward = forward,
                             .rollback = rollback,
                             .divide = divide};
