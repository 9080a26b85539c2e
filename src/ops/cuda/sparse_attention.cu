/* Sparse attention in the latent space. Reference: cpu_sparse_attention().
 *
 * All heads of a row read the same selected latents, so the heads are the rows of a tensor-core product.
 * A team of warps serves 16 heads, each warp with a share of the channels of the queries and of the result in
 * registers; they swap partial scores through shared memory. Latents are gathered 32 at a time, the next
 * tile while this one is used, and the softmax is kept online.
 *
 * In decode there are too few rows to fill the GPU, so teams are larger, a selection is cut into parts, by
 * its greatest length alone, and a second kernel merges them. */
#include "ops/cuda/collective.cuh"

enum {
    TEAM_HEADS = 16,
    MOST_WARPS = 8,
    PREFILL_TEAM = 2,
    DECODE_TEAM = 4,
    FEW_ROWS = 3,
    TILE_KEYS = 32,
    MERGE_THREADS = LATENT_DIM / 2
};

struct sparse_attention_args {
    step s;
    sparse_attention_op op;
    int part_keys, parts;
    bool keys_ready;    /* before the previous kernel ends */
    float *part_sums;   /* [rows][heads][parts][LATENT_DIM], not normalised; NULL if there is no merge */
    float2 *part_scale; /* [rows][heads][parts]: the highest score, and the total weight */
};

/* Rows of a tile are padded so that eight of them fall in different banks. */
constexpr __host__ __device__ int key_pitch(int width) {
    return 2 * width + 16;
}

constexpr int shared_bytes(int width, int warps) {
    return 2 * TILE_KEYS * key_pitch(width) + warps * TEAM_HEADS * TILE_KEYS * (int)sizeof(float);
}

/* Lane i has the slot of the tile's key i, or -1 past the end, which gives a row of zeros. */
template <int WIDTH>
DEVICE void gather_tile(uint8_t *tile, const latent_cache &cache, int32_t own_slot) {
    for (int key = warp_id(); key < TILE_KEYS; key += blockDim.x / WARP) {
        const int32_t slot = __shfl_sync(ALL_LANES, own_slot, key);
        const uint8_t *from = (const uint8_t *)cache.data + (int64_t)max(slot, 0) * (2 * WIDTH);
#pragma unroll
        for (int first = 0; first < 2 * WIDTH; first += 16 * WARP) {
            const int at = first + 16 * lane_id();
            if (at < 2 * WIDTH) async_copy(tile + key * key_pitch(WIDTH) + at, from + at, slot >= 0 ? 16 : 0);
        }
    }
    async_commit();
}

/* This warp's share of 16 heads' queries as left operands, scaled so that scores are logarithms to base 2.
 * Everything is read before anything is rotated, so that the reads overlap. */
template <int WIDTH, int TEAM>
DEVICE void read_queries(f16x2 (&out)[WIDTH / TEAM / 16][4], const sparse_attention_args &a, int64_t row,
                         int first_head, int share) {
    constexpr float SCALE = 1.4426950408889634f / 16;
    static_assert(QK_DIM == 16 * 16, "the scale above");
    constexpr int OWN = WIDTH / TEAM, PAIRS = OWN / 8,
                  PLAIN = (LATENT_DIM - (TEAM - 1) * OWN) / 8; /* in the last share, RoPE comes after these */
    const bool has_rope = share == TEAM - 1;
    const int t = lane_id() % 4;
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int64_t query = row * a.op.heads + min(first_head + lane_id() / 4 + 8 * r, a.op.heads - 1);
        const float *latent = a.op.latent_q + query * LATENT_DIM + OWN * share + 2 * t;
        const float *last = has_rope ? a.op.q + (query + 1) * QK_DIM - ROPE_DIMS + 2 * t : latent + 8 * PLAIN;
        float2 q[PAIRS];
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            q[i] = *(const float2 *)(i < PLAIN ? latent + 8 * i : last + 8 * (i - PLAIN));
        if (has_rope)
#pragma unroll
            for (int i = PLAIN; i < PAIRS; i++) q[i] = rotated(q[i], a.s, row, 4 * (i - PLAIN) + t);
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            out[i / 2][i % 2 * 2 + r] = f16x2_pack(q[i].x * SCALE, q[i].y * SCALE);
    }
}

/* A warp's running softmax for heads g and g + 8. `total` is this lane's share. */
template <int CHANNELS>
struct running_sum {
    float top[2], total[2];
    float sum[CHANNELS / 8][4];
};

/* Turns a tile's scores into weights, rescaling what is already summed if a score beats all before. */
template <int CHANNELS>
DEVICE void weigh(running_sum<CHANNELS> &run, float (&scores)[TILE_KEYS / 8][4], int valid_keys) {
    float shrink[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float top = run.top[r];
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            float &score = scores[i / 2][2 * r + i % 2];
            if (i / 2 * 8 + lane_id() % 4 * 2 + i % 2 >= valid_keys) score = -INFINITY;
            top = fmaxf(top, score);
        }
        top = warp_reduce<4>(top, larger_value());
        shrink[r] = exp2f(run.top[r] - top);
        run.top[r] = top;
        run.total[r] *= shrink[r];
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            float &score = scores[i / 2][2 * r + i % 2];
            run.total[r] += score = exp2f(score - top);
        }
    }
    if (!__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < CHANNELS / 2; i++) run.sum[i / 4][i % 4] *= shrink[i % 4 / 2];
}

template <int CHANNELS>
DEVICE void write_result(const sparse_attention_args &a, const running_sum<CHANNELS> &run, int64_t row,
                         int first_head, int share) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int head = first_head + lane_id() / 4 + 8 * r;
        const float total = warp_sum<4>(run.total[r]), scale = a.part_sums ? 1 : 1 / total;
        if (head >= a.op.heads) continue;
        const int64_t query = row * a.op.heads + head, part = query * a.parts + blockIdx.z;
        float *out = (a.part_sums ? a.part_sums + part * LATENT_DIM : a.op.latent_q + query * LATENT_DIM) +
                     share * CHANNELS + lane_id() % 4 * 2;
#pragma unroll
        for (int n = 0; n < CHANNELS / 8; n++)
            *(float2 *)(out + 8 * n) = make_float2(run.sum[n][2 * r] * scale, run.sum[n][2 * r + 1] * scale);
        if (a.part_sums && share == 0 && lane_id() % 4 == 0)
            a.part_scale[part] = make_float2(run.top[r], total);
    }
}

/* Each warp of a team gets the same bits. */
template <int TEAM>
DEVICE void add_up_scores(float (&scores)[TILE_KEYS / 8][4], float4 *swap) {
    const auto of = [&](int warp, int n) -> float4 & {
        return swap[(warp * (TILE_KEYS / 8) + n) * WARP + lane_id()];
    };
#pragma unroll
    for (int n = 0; n < TILE_KEYS / 8; n++)
        of(warp_id(), n) = make_float4(scores[n][0], scores[n][1], scores[n][2], scores[n][3]);
    __syncthreads();
    static_assert(TEAM == 2 || TEAM == 4, "pairs, and then their sums, which may come in either order");
#pragma unroll
    for (int n = 0; n < TILE_KEYS / 8; n++) {
        float4 sum =
            make_float4(scores[n][0], scores[n][1], scores[n][2], scores[n][3]) + of(warp_id() ^ 1, n);
        if (TEAM == 4) sum = sum + (of(warp_id() ^ 2, n) + of(warp_id() ^ 3, n));
#pragma unroll
        for (int i = 0; i < 4; i++) scores[n][i] = component(sum, i);
    }
}

template <int WIDTH, int TEAM>
static __global__ void __launch_bounds__(MOST_WARPS *WARP)
    sparse_attention_kernel(KERNEL_PARAMETERS(sparse_attention_args)) {
    constexpr int PITCH = key_pitch(WIDTH), TILE_BYTES = TILE_KEYS * PITCH, STEPS = WIDTH / TEAM / 16,
                  CHANNELS = LATENT_DIM / TEAM;
    begin_small_kernel(a.s);
    const sparse_attention_op &op = a.op;
    const int64_t row = blockIdx.x;
    const int lane = lane_id(), share = warp_id() % TEAM,
              first_head = (blockIdx.y * (blockDim.x / WARP / TEAM) + warp_id() / TEAM) * TEAM_HEADS;
    const int first_key = blockIdx.z * a.part_keys;
    const int keys =
        min(selected_tokens(a.s.row[row].position, op.pool, op.top_tokens) - first_key, a.part_keys);
    if (keys <= 0) return begin_kernel(stamp);

    if (!a.keys_ready) wait_for_previous_kernel();
    const int32_t *slots = op.selection + row * most_selected_tokens(op.pool, op.top_tokens) + first_key;
    const auto slot_of = [&](int tile) {
        return tile * TILE_KEYS + lane < keys ? slots[tile * TILE_KEYS + lane] : -1;
    };
    int32_t next_slot = slot_of(1);
    gather_tile<WIDTH>(dynamic_shared(), op.latents, slot_of(0));
    begin_kernel(stamp);

    f16x2 q[STEPS][4];
    read_queries<WIDTH, TEAM>(q, a, row, first_head, share);
    running_sum<CHANNELS> run = {{-INFINITY, -INFINITY}};

    for (int tile = 0; tile * TILE_KEYS < keys; tile++) {
        const uint8_t *latents = dynamic_shared() + tile % 2 * TILE_BYTES;
        async_wait<0>();
        __syncthreads();
        if ((tile + 1) * TILE_KEYS < keys)
            gather_tile<WIDTH>(dynamic_shared() + (tile + 1) % 2 * TILE_BYTES, op.latents, next_slot);
        next_slot = slot_of(tile + 2);

        float scores[TILE_KEYS / 8][4] = {};
#pragma unroll
        for (int k = 0; k < STEPS; k++)
#pragma unroll
            for (int n = 0; n < TILE_KEYS / 8; n += 2) {
                const uint4 b = load_tiles(latents + (8 * (n + lane / 16) + lane % 8) * PITCH +
                                           32 * (STEPS * share + k) + lane / 8 % 2 * 16);
                mma(scores[n], q[k][0], q[k][1], q[k][2], q[k][3], b.x, b.y);
                mma(scores[n + 1], q[k][0], q[k][1], q[k][2], q[k][3], b.z, b.w);
            }
        add_up_scores<TEAM>(scores, (float4 *)(dynamic_shared() + 2 * TILE_BYTES));
        weigh(run, scores, keys - tile * TILE_KEYS);

#pragma unroll
        for (int k = 0; k < TILE_KEYS / 16; k++) {
            const float(&low)[4] = scores[2 * k], (&high)[4] = scores[2 * k + 1];
            const f16x2 p[4] = {f16x2_pack(low[0], low[1]), f16x2_pack(low[2], low[3]),
                                f16x2_pack(high[0], high[1]), f16x2_pack(high[2], high[3])};
#pragma unroll
            for (int n = 0; n < CHANNELS / 8; n += 2) {
                const uint4 b = load_tiles_transposed(latents + (16 * k + lane % 16) * PITCH +
                                                      2 * CHANNELS * share + 16 * (n + lane / 16));
                mma(run.sum[n], p[0], p[1], p[2], p[3], b.x, b.y);
                mma(run.sum[n + 1], p[0], p[1], p[2], p[3], b.z, b.w);
            }
        }
    }
    write_result(a, run, row, first_head, share);
}

/* Two blocks for each head of each row. All parts are read at once, since the time here is latency. */
static __global__ void BESIDE_GEMV(MERGE_THREADS)
    merge_parts_kernel(KERNEL_PARAMETERS(sparse_attention_args)) {
    begin_small_kernel(a.s);
    const int64_t query = (int64_t)blockIdx.y * a.op.heads + blockIdx.x;
    const int channel = blockIdx.z * MERGE_THREADS + threadIdx.x;
    const int parts =
        CEIL_DIV(selected_tokens(a.s.row[blockIdx.y].position, a.op.pool, a.op.top_tokens), a.part_keys);
    begin_kernel(stamp);
    float value[ATTENTION_SPLITS], top = -INFINITY, total = 0, sum = 0;
    float2 scale[ATTENTION_SPLITS];
#pragma unroll
    for (int i = 0; i < ATTENTION_SPLITS; i++) {
        scale[i] = i < parts ? a.part_scale[query * a.parts + i] : make_float2(-INFINITY, 0);
        value[i] = i < parts ? a.part_sums[(query * a.parts + i) * LATENT_DIM + channel] : 0;
        top = fmaxf(top, scale[i].x);
    }
#pragma unroll
    for (int i = 0; i < ATTENTION_SPLITS; i++) {
        const float weight = exp2f(scale[i].x - top);
        total = fmaf(weight, scale[i].y, total);
        sum = fmaf(weight, value[i], sum);
    }
    a.op.latent_q[query * LATENT_DIM + channel] = sum / total;
}

template <int TEAM>
static void launch_teams(cuda_backend *cuda, const sparse_attention_args &a) {
    /* A block's teams share its latents. With few rows, it pays more to spread them over more blocks. */
    const int rows = a.s.rows, worth_sharing = rows <= FEW_ROWS ? CEIL_DIV(rows, 2) : rows;
    const int all_teams = CEIL_DIV(a.op.heads, TEAM_HEADS),
              teams = MIN_OF(MIN_OF(all_teams, MOST_WARPS / TEAM), worth_sharing);
    const int width = LATENT_DIM + a.op.latents.rope_dims;
    launch(cuda,
           width == LATENT_DIM ? sparse_attention_kernel<LATENT_DIM, TEAM>
                               : sparse_attention_kernel<LATENT_DIM + ROPE_DIMS, TEAM>,
           {dim3(rows, CEIL_DIV(all_teams, teams), a.parts), teams * TEAM * WARP,
            shared_bytes(width, teams * TEAM)},
           a);
}

void cuda_sparse_attention(backend *be, const step *s, const sparse_attention_op *op) {
    assert(op->latents.type == QUANT_F16);
    const int most_keys = most_selected_tokens(op->pool, op->top_tokens);
    sparse_attention_args a = {*s, *op, most_keys, 1, follows_gemv(cuda_of(be))};
    if (!s->decode) return launch_teams<PREFILL_TEAM>(cuda_of(be), a);

    a.part_keys = ROUND_UP(CEIL_DIV(most_keys, ATTENTION_SPLITS), TILE_KEYS);
    a.parts = CEIL_DIV(most_keys, a.part_keys);
    arena scratch = scratch_of(be);
    a.part_sums = ARENA_ARRAY(&scratch, float, (int64_t)s->rows * op->heads * a.parts * LATENT_DIM);
    a.part_scale = ARENA_ARRAY(&scratch, float2, s->rows * op->heads * a.parts);
    launch_teams<DECODE_TEAM>(cuda_of(be), a);
    launch(cuda_of(be), merge_parts_kernel, {dim3(op->heads, s->rows, 2), MERGE_THREADS, 0}, a);
}
