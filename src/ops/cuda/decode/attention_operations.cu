/* The operations of attention in a decode step, as instructions. */
#include "ops/cuda/compress.cuh"
#include "ops/cuda/decode/recorder.cuh"

/* A cache or a ring is always named by its start, so that stands for all of it. */
static memory_access uses_cache(access_kind kind, const void *data) {
    return {kind, data, 1};
}

/* ---- The caches */

void decode_kv_write(cuda_backend *cuda, const step *s, const kv_write_op *op) {
    reserve_instructions(cuda, s, 1);
    const bool pools = op->key && op->keys.pool > 1;
    append_for_few(cuda, DO_KV_WRITE,
                   kv_write_operands{*op, s->rotations, op->only_ring ? s->segments : s->rows},
                   {uses(READS, op->kv, s->rows * (LATENT_DIM + op->latents.rope_dims)),
                    uses(READS, op->key, s->rows * INDEX_DIM),
                    uses(READS, pools ? op->pool_gate : nullptr, s->rows * INDEX_DIM),
                    uses_cache(WRITES, op->latents.data), uses_cache(WRITES, op->keys.data),
                    uses_cache(WRITES, op->ring)});
}

void decode_compress(cuda_backend *cuda, const step *s, const compress_op *op) {
    static_assert(MAX_COMPRESSORS == 2, "the list below");
    reserve_instructions(cuda, s, 1);
    const compressor &first = op->of[0], &second = op->of[1];
    const auto reads = [&](const float *data, int dim) {
        return uses(READS, data, s->rows * compressor_width(op->ratio, dim));
    };
    append_for_few(
        cuda, DO_COMPRESS,
        compress_operands{*op, s->rotations, s->rows * (compress_tasks(*op) + op->compressors)},
        {uses(READS, op->kv, s->rows * LATENT_DIM), uses(WRITES, (uint16_t *)op->keys, s->rows * LATENT_DIM),
         reads(first.value, first.dim), reads(first.gate, first.dim), uses_cache(WRITES, first.ring),
         uses_cache(WRITES, first.entries), reads(second.value, second.dim), reads(second.gate, second.dim),
         uses_cache(WRITES, second.ring), uses_cache(WRITES, second.entries)});
}

/* ---- The indexer */

void decode_indexer_topk(cuda_backend *cuda, const step *s, const indexer_topk_op *op) {
    const int most_pools = pools_to_score(op, s->max_length - 1);
    if (most_pools == 0 && op->lists_pools) return;
    indexer_operands a = {{*op, s->rotations}};
    a.ranks = (uint32_t *)cuda->scratch;
    a.tiles_at = score_stride(s->max_length, op->keys.pool);
    a.stride = a.tiles_at + tile_score_stride(a.tiles_at);
    const int rows_at_once = rows_in_scratch(cuda, s, a.stride * sizeof *a.ranks);
    for (; a.first_row < s->rows; a.first_row += rows_at_once) {
        reserve_instructions(cuda, s, 2);
        a.rows = MIN_OF(rows_at_once, s->rows - a.first_row);
        a.stripes = MAX_OF(cuda->gpu->multiprocessors / a.rows, 1);
        if (most_pools > 0)
            append_for_few(cuda, DO_SCORE, a,
                           {uses(READS, op->q, s->rows * op->heads * INDEX_DIM),
                            uses(READS, op->head_weights, s->rows * op->heads),
                            uses_cache(READS, op->keys.data), uses(WRITES, a.ranks, a.rows * a.stride)});
        select_operands select = a;
        select.items = a.rows;
        append_for_few(cuda, DO_SELECT, select,
                       {uses(READS, most_pools > 0 ? a.ranks : nullptr, a.rows * a.stride),
                        uses(WRITES, op->selection, selection_of(op, s->rows) - op->selection)});
    }
}

/* ---- Attention */

/* The count that ends soonest, if starting a run takes as long as two parts. */
static int count_runs(int groups, int parts, int blocks) {
    const auto cost = [&](int runs) { return CEIL_DIV(groups * runs, blocks) * (CEIL_DIV(parts, runs) + 2); };
    int best = 1;
    for (int runs = 2; runs <= parts; runs++)
        if (cost(runs) <= cost(best)) best = runs;
    return best;
}

/* The MTP head may attend for other rows than its step's, and that need not end the program. */
template <typename Op>
static attention_operands<Op> plan_attention(cuda_backend *cuda, const step *s, const Op *op, int most_keys) {
    step common = *s;
    if (cuda->gpu->gathered.launch) common.row = cuda->decode->p.s.row;
    reserve_instructions(cuda, &common, 2);
    attention_operands<Op> a = {*op, s->rotations, s->row};
    a.parts.most = MIN_OF(CEIL_DIV(most_keys, ATTENTION_TILE_KEYS), (int)ATTENTION_SPLITS);
    const int parts = s->rows * op->heads * a.parts.most;
    arena scratch = scratch_of(cuda);
    a.parts.means = ARENA_ARRAY(&scratch, uint16_t, (int64_t)parts * LATENT_DIM);
    a.parts.scales = ARENA_ARRAY(&scratch, float2, parts);
    a.runs =
        count_runs(s->rows * CEIL_DIV(op->heads, ATTENTION_HEADS), a.parts.most, cuda->gpu->multiprocessors);
    return a;
}

static memory_access uses_parts(access_kind kind, const attention_parts &parts, int queries) {
    return {kind, parts.means,
            (size_t)((uint8_t *)(parts.scales + queries * parts.most) - (uint8_t *)parts.means)};
}

void decode_sparse_attention(cuda_backend *cuda, const step *s, const sparse_attention_op *op) {
    const int most_keys = most_selected_tokens(op->pool, op->top_tokens), queries = s->rows * op->heads;
    sparse_attend_operands a = plan_attention(cuda, s, op, most_keys);
    const memory_access latents = uses_cache(READS, op->latents.data),
                        selection = uses(READS, op->selection, s->rows * most_keys);
    a.keys_after = await_early(*cuda->decode, {latents, selection});
    append(cuda, DO_SPARSE_ATTEND, a,
           {latents, selection, uses(READS, op->latent_q, queries * LATENT_DIM),
            uses(READS, op->q, queries * QK_DIM), uses_parts(WRITES, a.parts, queries)});
    append(cuda, DO_SPARSE_COMBINE, a,
           {uses_parts(READS, a.parts, queries), uses(WRITES, op->latent_q, queries * LATENT_DIM)});
}

void decode_window_attention(cuda_backend *cuda, const step *s, const window_attention_op *op) {
    const int most_entries = op->ratio > 0 ? s->max_length / op->ratio : 0, queries = s->rows * op->heads;
    window_attend_operands a =
        plan_attention(cuda, s, op, op->window + MIN_OF(most_entries, op->top_entries));
    const memory_access keys = uses(READS, (const uint16_t *)op->keys, s->rows * LATENT_DIM),
                        ring = uses_cache(READS, op->ring), entries = uses_cache(READS, op->entries),
                        selection = uses(READS, op->selection, (int64_t)s->rows * op->top_entries);
    a.keys_after = await_early(*cuda->decode, {keys, ring, entries, selection});
    append(cuda, DO_WINDOW_ATTEND, a,
           {keys, ring, entries, selection, uses(READS, op->q, queries * LATENT_DIM),
            uses_parts(WRITES, a.parts, queries)});
    append(cuda, DO_WINDOW_COMBINE, a,
           {uses_parts(READS, a.parts, queries), keys, uses(WRITES, op->q, queries * LATENT_DIM),
            uses_cache(WRITES, op->ring)});
}
