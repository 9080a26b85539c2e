#include "models/memory.h"

#include <assert.h>

#include "base/arith.h"
#include "ops/scratch.h"

static_assert(V_DIM <= QK_DIM, "the heads' values reuse the queries' memory");

static void lay_out_pages(model_memory *memory, const model_config *config, const model_limits *limits,
                          arena *pages) {
    const quant_type type = limits->exact ? QUANT_F32 : QUANT_F16;
    const uint64_t slots = (uint64_t)limits->pages * PAGE_TOKENS;
    for (int i = 0; i < loaded_layers(config, limits); i++) {
        layer_memory *layer = &memory->layer[i];
        if (config->layer[i].mixer == MIXER_KDA) continue;
        void *latents = arena_take(pages, quant_bytes(type, slots * (LATENT_DIM + config->rope_dims)));
        layer->latents = (latent_cache){latents, type, config->rope_dims};
        if (config->layer[i].mixer != MIXER_MLA) continue;
        void *keys = arena_take(pages, quant_bytes(type, slots / config->index_pool * INDEX_DIM));
        layer->keys = (index_cache){keys, type, config->index_pool};
    }
}

static void lay_out_state(model_memory *memory, const model_config *config, int layers, arena *state) {
    for (int i = 0; i < layers; i++)
        if (config->layer[i].mixer == MIXER_KDA)
            memory->layer[i].kda = ARENA_ARRAY(state, kda_head_state, config->kda_heads);
    for (int i = 0; i < layers; i++)
        if (config->layer[i].mixer == MIXER_MLA && config->index_pool > 1)
            memory->layer[i].ring = ARENA_ARRAY(state, index_ring, 1);
}

static float *floats(arena *memory, int64_t count) {
    return ARENA_ARRAY(memory, float, count);
}

static void lay_out_kda_inputs(kda_inputs *in, const model_config *c, int64_t rows, arena *memory) {
    for (size_t i = 0; i < COUNT_OF(in->qkv); i++) in->qkv[i] = floats(memory, rows * c->kda_heads * KDA_DIM);
    in->decay = floats(memory, rows * c->kda_heads * KDA_DIM);
    in->beta = floats(memory, rows * c->kda_heads);
}

static void lay_out_drafts(model_memory *memory, const model_config *config, arena *states) {
    for (int i = 0; i < config->layers; i++)
        if (config->layer[i].mixer == MIXER_KDA)
            lay_out_kda_inputs(&memory->layer[i].log, config, DECODE_ROWS, states);
    memory->draft_x = floats(states, (int64_t)DECODE_ROWS * config->hidden);
}

void memory_lay_out(model_memory *memory, const model_config *config, const model_limits *limits,
                    arena *pages, arena *states) {
    *memory = (model_memory){.pages_per_sequence = CEIL_DIV(limits->context, PAGE_TOKENS)};
    lay_out_pages(memory, config, limits, pages);

    arena first = {arena_take(states, 0), 0};
    lay_out_state(memory, config, loaded_layers(config, limits), &first);
    memory->state_bytes = (int64_t)first.used_bytes;
    memory->states = arena_take(states, first.used_bytes * limits->sequences);
    memory->adjustments = ARENA_ARRAY(states, token_adjustment, (int64_t)limits->sequences * config->vocab);
    memory->page_table =
        ARENA_ARRAY(states, int32_t, (int64_t)limits->sequences * memory->pages_per_sequence);
    if (loaded_layers(config, limits) > config->layers) lay_out_drafts(memory, config, states);
}

static int widest_ffn(const model_config *config) {
    int width = config->shared_width;
    for (int i = 0; i < config->layers; i++)
        if (!config->layer[i].moe) width = MAX_OF(width, config->dense_width);
    return width;
}

static uint64_t scratch_bytes(const model_config *c, const model_limits *limits, int rows) {
    const uint64_t needs[] = {
        residual_scratch_bytes(rows, c->hidden),
        project_scratch_bytes(rows, 1, MAX_OF(c->hidden, c->q_rank)),
        project_scratch_bytes(rows, 1, MAX_OF(c->kda_heads * KDA_DIM, widest_ffn(c))),
        project_scratch_bytes(rows, c->heads, LATENT_DIM),
        indexer_topk_scratch_bytes(rows, limits->context, c->index_pool),
        sparse_attention_scratch_bytes(rows, c->heads),
        experts_scratch_bytes(rows, c->hidden, c->expert_width, c->experts, c->experts_used),
        sample_scratch_bytes(DECODE_ROWS, c->vocab),
    };
    uint64_t most = 0;
    for (size_t i = 0; i < COUNT_OF(needs); i++) most = MAX_OF(most, needs[i]);
    return most;
}

static void lay_out_kda(activations *a, const model_config *c, int64_t rows, arena *memory) {
    lay_out_kda_inputs(&a->kda.in, c, rows, memory);
    a->kda.gate = floats(memory, rows * c->kda_heads * KDA_DIM);
    a->kda.out = floats(memory, rows * c->kda_heads * KDA_DIM);
    a->kda.decay_low = floats(memory, KDA_DIM * rows);
    a->kda.gate_low = floats(memory, KDA_DIM * rows);
}

static void lay_out_mla(activations *a, const model_config *c, int64_t rows, arena *memory) {
    a->mla.q_low = floats(memory, rows * c->q_rank);
    a->mla.kv = floats(memory, rows * (LATENT_DIM + c->rope_dims));
    a->mla.index_key = floats(memory, rows * INDEX_DIM);
    a->mla.pool_gate = floats(memory, rows * INDEX_DIM);
    a->mla.index_q = floats(memory, rows * c->index_heads * INDEX_DIM);
    a->mla.index_weights = floats(memory, rows * c->index_heads);
    a->mla.q = floats(memory, rows * c->heads * QK_DIM);
    a->mla.latent = floats(memory, rows * c->heads * LATENT_DIM);
}

static void lay_out_ffn(activations *a, const model_config *c, int64_t rows, arena *memory) {
    a->ffn.gate = floats(memory, rows * widest_ffn(c));
    a->ffn.up = floats(memory, rows * widest_ffn(c));
    a->ffn.router_logits = floats(memory, rows * c->experts);
    a->ffn.picks = ARENA_ARRAY(memory, int32_t, rows * c->experts_used);
    a->ffn.pick_weights = floats(memory, rows * c->experts_used);
    a->ffn.expert_out = floats(memory, rows * c->experts_used * c->hidden);
}

void activations_lay_out(activations *a, const model_config *c, const model_limits *limits, int step_rows,
                         arena *memory) {
    const int64_t rows = MAX_OF(step_rows, DECODE_ROWS);
    a->residual = floats(memory, rows * c->streams * c->hidden);
    a->gates = ARENA_ARRAY(memory, hc_gates, rows);
    a->x = floats(memory, rows * c->hidden);
    a->branch = floats(memory, rows * c->hidden);
    a->selection =
        ARENA_ARRAY(memory, int32_t, rows * most_selected_tokens(c->index_pool, c->index_top_tokens));

    arena kda = *memory, mla = *memory, ffn = *memory, join = *memory;
    lay_out_kda(a, c, rows, &kda);
    lay_out_mla(a, c, rows, &mla);
    lay_out_ffn(a, c, rows, &ffn);
    a->join.embedding = floats(&join, rows * c->hidden);
    a->join.hidden = floats(&join, rows * c->hidden);
    memory->used_bytes =
        MAX_OF(MAX_OF(kda.used_bytes, mla.used_bytes), MAX_OF(ffn.used_bytes, join.used_bytes));

    a->logits = floats(memory, (int64_t)DECODE_ROWS * c->vocab);
    a->scratch_bytes = scratch_bytes(c, limits, (int)rows);
    a->scratch = arena_take(memory, a->scratch_bytes);
}

void step_block_lay_out(step_block *block, const model_config *config, int rows, bool forced, arena *memory) {
    *block = (step_block){0};
    block->faults = ARENA_ARRAY(memory, int32_t, rows);
    block->drawn = ARENA_ARRAY(memory, int32_t, rows);
    block->result_bytes = memory->used_bytes;
    block->requests = ARENA_ARRAY(memory, sample_request, rows);
    block->segment = ARENA_ARRAY(memory, step_segment, rows);
    block->row = ARENA_ARRAY(memory, step_row, rows);
    block->kept = ARENA_ARRAY(memory, step_segment, DECODE_ROWS);
    block->anchor = ARENA_ARRAY(memory, step_row, DECODE_ROWS);
    if (config->rope_dims > 0)
        block->rotations = ARENA_ARRAY(memory, rotation, (int64_t)rows * ROPE_DIMS / 2);
    if (forced)
        block->forced_picks =
            ARENA_ARRAY(memory, int32_t, (int64_t)(config->layers + 1) * rows * config->experts_used);
}

uint64_t step_block_bytes(const model_config *config, const model_limits *limits) {
    step_block block;
    arena counter = {0};
    step_block_lay_out(&block, config, MAX_OF(limits->step_rows, DECODE_ROWS), true, &counter);
    return counter.used_bytes;
}
