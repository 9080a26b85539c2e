/* A layer is a mixer (KDA, or sparse MLA) and then a feed-forward (dense, or a mixture of experts).
 * Before each stands a residual operation, which also adds in the result of the one before.
 * The draft block is one more layer, always with a plain residual. */
#include "models/forward.h"

/* One layer's part of the model. */
typedef struct {
    const forward_pass *pass;
    int index;
    const layer_config *config;
    const matrix *w; /* by role */
    const layer_memory *memory;
} layer;

static layer layer_at(const forward_pass *f, int index) {
    return (layer){f, index, &f->config->layer[index], f->weights->layer[index], &f->memory->layer[index]};
}

static void begin(const forward_pass *f, stage next) {
    if (f->profile) profiler_mark(f->profile, f->be, next);
    if (f->watch) watch_stage(f->watch, next);
}

static projection product(float *y, matrix w, const float *x) {
    return (projection){.w = w, .x = x, .x_stride = w.cols, .y = y};
}

/* Each head's share of `w` times that head's `stride` channels of x. */
static projection product_by_head(float *y, matrix w, const float *x, int heads, int stride) {
    return (projection){
        .w = w, .x = x, .x_stride = heads * stride, .heads = heads, .head_stride = stride, .y = y};
}

static projection independent(projection job) {
    job.independent = true;
    return job;
}

/* Runs the jobs whose matrix this layer has. */
static void project(const forward_pass *f, stage name, const projection jobs[MAX_PROJECTIONS]) {
    project_op op = {0};
    for (int i = 0; i < MAX_PROJECTIONS; i++)
        if (jobs[i].w.data) op.job[op.count++] = jobs[i];
    if (op.count == 0) return;
    if (name != SAME_STAGE) begin(f, name);
    f->be->ops->project(f->be, &f->step, &op);
}

#define PROJECT(f, name, ...) project((f), (name), (const projection[MAX_PROJECTIONS]){__VA_ARGS__})

/* What a sublayer leaves for the next residual operation. */
typedef struct {
    bool branch, experts;
} result;

static int streams_of(const layer *l) {
    return l->index < l->pass->config->layers ? l->pass->config->streams : 1;
}

/* `hc` is the three mHC tensors of the coming sublayer, or NULL. */
static void residual(const forward_pass *f, int streams, result last, const matrix *norm, const matrix *hc) {
    const model_config *c = f->config;
    const activations *a = f->a;
    residual_op op = {
        .hidden = c->hidden,
        .streams = streams,
        .residual = a->residual,
        .gates = a->gates,
        .picks = last.experts ? c->experts_used : 0,
        .expert_out = a->ffn.expert_out,
        .pick_weights = a->ffn.pick_weights,
        .branch = last.branch ? a->branch : NULL,
        .sinkhorn_iterations = c->sinkhorn_iterations,
        .hc_eps = c->hc_eps,
        .norm_eps = c->norm_eps,
        .norm = norm->data,
        .x = a->x,
    };
    if (hc) op.hc = (hc_weights){.fn = hc[0].data, .base = hc[1].data, .scale = hc[2].data};
    begin(f, STAGE_RESIDUAL);
    f->be->ops->residual(f->be, &f->step, &op);
}

static void recur(const forward_pass *f, const layer *l, const kda_inputs *in) {
    const matrix *w = l->w;
    const kda_op op = {
        .heads = f->config->kda_heads,
        .qkv = {in->qkv[0], in->qkv[1], in->qkv[2]},
        .conv = {w[T_KDA_Q_CONV].data, w[T_KDA_K_CONV].data, w[T_KDA_V_CONV].data},
        .decay = in->decay,
        .decay_bias = w[T_KDA_DECAY_BIAS].data,
        .decay_rate = w[T_KDA_DECAY_RATE].data,
        .decay_floor = f->config->kda_decay_floor,
        .beta = in->beta,
        .gate = f->a->kda.gate,
        .norm = w[T_KDA_NORM].data,
        .norm_eps = f->config->norm_eps,
        .state = l->memory->kda,
        .state_stride_bytes = f->memory->state_bytes,
        .out = f->a->kda.out,
    };
    begin(f, STAGE_KDA);
    f->be->ops->kda(f->be, &f->step, &op);
}

/* The decay and the gate take two products each. With one row, k and v go with the second ones, so that a GPU
 * has weights to read while it waits for the first. */
static void project_for_kda(const forward_pass *f, const matrix *w, const kda_inputs *in) {
    const activations *a = f->a;
    const projection q = product(in->qkv[0], w[T_KDA_Q], a->x), k = product(in->qkv[1], w[T_KDA_K], a->x),
                     v = product(in->qkv[2], w[T_KDA_V], a->x), beta = product(in->beta, w[T_KDA_BETA], a->x);
    const projection decay_low = product(a->kda.decay_low, w[T_KDA_DECAY_A], a->x),
                     gate_low = product(a->kda.gate_low, w[T_KDA_GATE_A], a->x);
    const projection decay = product(in->decay, w[T_KDA_DECAY_B], a->kda.decay_low),
                     gate = product(a->kda.gate, w[T_KDA_GATE_B], a->kda.gate_low);
    if (f->step.decode && f->step.rows == 1) {
        PROJECT(f, STAGE_KDA_IN, q, decay_low, gate_low, beta);
        PROJECT(f, SAME_STAGE, independent(k), independent(v), decay, gate);
    } else {
        PROJECT(f, STAGE_KDA_IN, q, k, v, decay_low, gate_low, beta);
        PROJECT(f, SAME_STAGE, decay, gate);
    }
}

static void kda(const forward_pass *f, const layer *l) {
    const activations *a = f->a;
    const matrix *w = l->w;
    const kda_inputs *in = f->step.decode && l->memory->log.beta ? &l->memory->log : &a->kda.in;
    project_for_kda(f, w, in);
    recur(f, l, in);
    PROJECT(f, STAGE_MIXER_OUT, product(a->branch, w[T_KDA_OUT], a->kda.out));
}

static void append_to_caches(const forward_pass *f, const layer *l) {
    const activations *a = f->a;
    const matrix *w = l->w;
    PROJECT(f, STAGE_MLA_IN, product(a->mla.index_weights, w[T_INDEX_WEIGHTS], a->x),
            product(a->mla.q_low, w[T_MLA_Q_A], a->x), product(a->mla.kv, w[T_MLA_KV_A], a->x),
            product(a->mla.index_key, w[T_INDEX_K], a->x),
            product(a->mla.pool_gate, w[T_INDEX_POOL_GATE], a->x));
    const kv_write_op op = {
        .q_rank = f->config->q_rank,
        .q = a->mla.q_low,
        .q_norm = l->w[T_MLA_Q_NORM].data,
        .kv = a->mla.kv,
        .kv_norm = l->w[T_MLA_KV_NORM].data,
        .norm_eps = f->config->norm_eps,
        .latents = l->memory->latents,
        .key = l->config->mixer == MIXER_MLA ? a->mla.index_key : NULL,
        .key_norm = l->w[T_INDEX_K_NORM].data,
        .key_norm_bias = l->w[T_INDEX_K_NORM_BIAS].data,
        .key_norm_eps = f->config->index_norm_eps,
        .keys = l->memory->keys,
        .pool_gate = a->mla.pool_gate,
        .pool_bias = l->w[T_INDEX_POOL_BIAS].data,
        .ring = l->memory->ring,
        .ring_stride_bytes = f->memory->state_bytes,
    };
    begin(f, STAGE_APPEND);
    f->be->ops->kv_write(f->be, &f->step, &op);
}

static void select_tokens(const forward_pass *f, const layer *l) {
    const indexer_topk_op op = {
        .heads = f->config->index_heads,
        .q = f->a->mla.index_q,
        .head_weights = f->a->mla.index_weights,
        .keys = l->memory->keys,
        .top_tokens = f->config->index_top_tokens,
        .selection = f->a->selection,
    };
    begin(f, STAGE_SELECT);
    f->be->ops->indexer_topk(f->be, &f->step, &op);
}

/* MLA is "absorbed": in place of expanding every cached latent into each head's key and value, the
 * query is carried into the latent space, and the attended latent is carried back out. */
static void mla(const forward_pass *f, const layer *l) {
    const model_config *c = f->config;
    const activations *a = f->a;
    const matrix *w = l->w;
    append_to_caches(f, l);
    PROJECT(f, STAGE_QUERY, product(a->mla.q, w[T_MLA_Q_B], a->mla.q_low),
            product(a->mla.index_q, w[T_INDEX_Q], a->mla.q_low));
    if (l->config->mixer == MIXER_MLA && !f->selected_for) select_tokens(f, l);
    PROJECT(f, STAGE_ABSORB, product_by_head(a->mla.latent, w[T_MLA_K_B], a->mla.q, c->heads, QK_DIM));

    const sparse_attention_op op = {
        .heads = c->heads,
        .latent_q = a->mla.latent,
        .q = a->mla.q,
        .latents = l->memory->latents,
        .pool = c->index_pool,
        .top_tokens = c->index_top_tokens,
        .selection = a->selection,
    };
    step selected = f->step;
    if (f->selected_for) selected.row = f->selected_for;
    begin(f, STAGE_ATTEND);
    f->be->ops->sparse_attention(f->be, &selected, &op);
    PROJECT(f, STAGE_VALUES, product_by_head(a->mla.q, w[T_MLA_V_B], a->mla.latent, c->heads, LATENT_DIM));
    PROJECT(f, STAGE_MIXER_OUT, product(a->branch, w[T_MLA_OUT], a->mla.q));
}

static void route(const forward_pass *f, const layer *l) {
    const model_config *c = f->config;
    const int64_t layer_picks = (int64_t)f->step.rows * c->experts_used;
    const route_op op = {
        .experts = c->experts,
        .used = c->experts_used,
        .logits = f->a->ffn.router_logits,
        .bias = l->w[T_ROUTER_BIAS].data,
        .normalize = c->expert_normalize,
        .scale = c->expert_scale,
        .forced = f->forced_picks ? f->forced_picks + l->index * layer_picks : NULL,
        .picks = f->a->ffn.picks,
        .weights = f->a->ffn.pick_weights,
    };
    begin(f, STAGE_ROUTE);
    f->be->ops->route(f->be, &f->step, &op);
    if (f->store) store_send_picks(f->store, op.picks);
}

static sluice_status run_experts(const forward_pass *f, const layer *l, sluice_error *err) {
    const model_config *c = f->config;
    experts_op op = {
        .hidden = c->hidden,
        .width = c->expert_width,
        .experts = c->experts,
        .used = c->experts_used,
        .type = {l->w[T_EXPERTS_GATE].type, l->w[T_EXPERTS_UP].type, l->w[T_EXPERTS_DOWN].type},
        .clamp = l->config->routed_clamp,
        .picks = f->a->ffn.picks,
        .x = f->a->x,
        .out = f->a->ffn.expert_out,
    };
    begin(f, STAGE_EXPERTS);
    if (f->store) return store_run_layer(f->store, l->index, &f->step, &op, err);
    op.table = f->weights->expert_table + (int64_t)l->index * c->experts;
    op.independent = true;
    if (f->watch) TRY(watch_experts(f->watch, l->index, &f->step, &op, err));
    f->be->ops->experts(f->be, &f->step, &op);
    return SLUICE_OK;
}

static result result_of(const layer *l) {
    return (result){.branch = l->w[T_FFN_DOWN].data != NULL, .experts = l->config->moe};
}

static void begin_layer(const forward_pass *f, const layer *l) {
    result last = {.branch = l->index == f->config->layers}; /* from join() */
    if (l->index > 0 && !last.branch) {
        const layer before = layer_at(f, l->index - 1);
        last = result_of(&before);
    }
    residual(f, streams_of(l), last, &l->w[T_MIXER_NORM], &l->w[T_MIXER_HC_FN]);
}

/* A layer as far as its router: all that does not depend on where the experts are. */
static void mix_and_route(void *context) {
    const layer *l = context;
    const forward_pass *f = l->pass;
    const activations *a = f->a;
    begin_layer(f, l);
    (l->config->mixer == MIXER_KDA ? kda : mla)(f, l);
    residual(f, streams_of(l), (result){.branch = true}, &l->w[T_FFN_NORM], &l->w[T_FFN_HC_FN]);
    PROJECT(f, STAGE_FFN_IN, product(a->ffn.router_logits, l->w[T_ROUTER], a->x),
            product(a->ffn.gate, l->w[T_FFN_GATE], a->x), product(a->ffn.up, l->w[T_FFN_UP], a->x));
    if (l->config->moe) route(f, l);
    if (f->profile) f->profile->marks_at_router[l->index] = f->profile->marks;
}

/* A mixture's shared expert is a dense feed-forward. Its second half comes between the router and the
 * routed experts, so that they can fetch their weights, and even start, while it runs. */
static sluice_status run_layer(const forward_pass *f, int index, sluice_error *err) {
    layer l = layer_at(f, index);
    if (f->watch) watch_layer(f->watch, index);
    if (f->layer_keys) {
        device_run_graph(f->be->device, f->layer_keys + index, mix_and_route, &l);
        if (f->profile) f->profile->marks = f->profile->marks_at_router[index];
    } else {
        mix_and_route(&l);
    }
    if (f->store && l.config->moe) store_fence_picks(f->store);

    projection down = product(f->a->branch, l.w[T_FFN_DOWN], f->a->ffn.gate);
    down.up = f->a->ffn.up;
    down.clamp = l.config->dense_clamp;
    PROJECT(f, STAGE_FFN_OUT, down);
    return l.config->moe ? run_experts(f, &l, err) : SLUICE_OK;
}

static void embed(const forward_pass *f, int streams) {
    const embed_op op = {f->weights->global[T_EMBEDDING], streams, f->a->residual};
    begin(f, STAGE_EMBED);
    f->be->ops->embed(f->be, &f->step, &op);
}

static void end_after(const forward_pass *f, int index, const matrix *norm) {
    const layer last = layer_at(f, index);
    if (f->watch) watch_layer(f->watch, NO_LAYER);
    residual(f, streams_of(&last), result_of(&last), norm, NULL);
}

sluice_status forward_trunk(const forward_pass *f, int first, int end, sluice_error *err) {
    if (first == 0) embed(f, f->config->streams);
    for (int i = first; i < end; i++) TRY(run_layer(f, i, err));
    if (end == f->config->layers) end_after(f, end - 1, &f->weights->global[T_OUTPUT_NORM]);
    return SLUICE_OK;
}

void forward_recurrences(const forward_pass *f) {
    for (int i = 0; i < f->config->layers; i++) {
        const layer l = layer_at(f, i);
        if (l.config->mixer == MIXER_KDA) recur(f, &l, &l.memory->log);
    }
}

/* ---- The draft block */

/* RMSNorm is a residual operation that adds nothing. */
static void normalize(const forward_pass *f, float *to, float *from, const matrix *norm) {
    activations a = {.residual = from, .x = to};
    forward_pass plain = *f;
    plain.a = &a;
    residual(&plain, 1, (result){0}, norm, NULL);
}

/* The block's input is one matrix times [embedding, hidden]. Its halves are applied apart, and the layer's
 * first residual operation adds them. */
static void join(const forward_pass *f, const layer *l, float *hidden) {
    const activations *a = f->a;
    matrix left = l->w[T_MTP_PROJECTION], right = left;
    right.rows = left.rows /= 2;
    right.data = (const uint8_t *)left.data + left.rows * quant_bytes(left.type, left.cols);

    embed(f, 1);
    normalize(f, a->join.embedding, a->residual, &l->w[T_MTP_EMBEDDING_NORM]);
    normalize(f, a->join.hidden, hidden, &l->w[T_MTP_HIDDEN_NORM]);
    PROJECT(f, STAGE_JOIN, product(a->residual, left, a->join.embedding),
            product(a->branch, right, a->join.hidden));
}

sluice_status forward_draft(const forward_pass *f, float *hidden, sluice_error *err) {
    const layer l = layer_at(f, f->config->layers);
    join(f, &l, hidden);
    TRY(run_layer(f, l.index, err));
    end_after(f, l.index, &l.w[T_MTP_OUTPUT_NORM]);
    return SLUICE_OK;
}

void forward_draft_cache(const forward_pass *f, float *hidden) {
    const layer l = layer_at(f, f->config->layers);
    join(f, &l, hidden);
    begin_layer(f, &l);
    append_to_caches(f, &l);
}

/* ---- From hidden states to tokens */

/* The head always rounds as in decode, so a hidden state has the same logits in any step. */
void forward_head(const forward_pass *f, int first_row, int rows) {
    forward_pass head = *f;
    head.step = (step){.decode = true, .rows = rows};
    const float *hidden = f->a->x + (int64_t)first_row * f->config->hidden;
    PROJECT(&head, STAGE_HEAD, product(f->a->logits, f->weights->global[T_OUTPUT], hidden));
}

void forward_sample(const forward_pass *f, int rows, const sample_request *requests, int32_t *tokens) {
    const sample_op op = {f->config->vocab, f->a->logits, requests, f->memory->adjustments, tokens};
    begin(f, STAGE_SAMPLE);
    f->be->ops->sample(f->be, &(step){.decode = true, .rows = rows}, &op);
}
