/* Matrices times a few vectors. Limited by reading the weights once, and for the narrowest formats by the
 * instructions that decode them: judge it in GB/s.
 *
 * One kernel serves every format, and a launch may mix them. A block owns some tiles of 16 rows, and its
 * warps divide the spans of those rows. Each warp streams its tiles through its own ring in shared memory,
 * which it starts to fill before it waits for the previous kernel.
 *
 * Weights are decoded only as far as bytes. Each 32 values of a vector become 16-bit integers with a scale of
 * their own, so any range is safe, and their high and low bytes are two columns of an integer tensor-core
 * product. The four lanes that share a row hold different groups with different scales, so they must not be
 * summed yet: lane t's values stand in columns 2t and 2t + 1 alone, and those are the results that it gets.
 *
 * Which warp sums what depends on the matrix's width alone, so a vector's result is the same bits whatever
 * else is in the step. */
#include "backend/cuda/matvec.cuh"

/* What one block multiplies. */
struct block_work {
    const uint8_t *data;
    int index; /* among the matrix's blocks */
    int vectors;
    const int *x_offset, *y_offset; /* [vectors], in shared memory */
};

/* A warp's share of that, and its shared memory. */
struct warp_work {
    int first_row, rows, way;
    uint8_t *ring, *staged;
    float *sums;
};

struct staged_span {
    uint4 bytes[2][2][8]; /* [h][16 of the group's values][2t, and 1 for the low bytes] */
    struct __align__(16) {
        float sum[2], whole_sum; /* of the integers: of each 16, and of all */
        float scale;
    }
    group[2][4]; /* [h][t] */
};
static_assert(sizeof(staged_span) == STAGED_BYTES, "as the launcher counts it");

DEVICE float4 input4(const matvec_job &job, int offset) {
    const float4 x = load4(job.x + offset);
    return job.up ? swiglu4(x, load4(job.up + offset), job.clamp) : x;
}

/* Lane l converts values 8l to 8l + 7 of the span. Adding 1.5 * 2^23 rounds to an integer in the low bits,
 * and a further 128 makes the high byte right for a signed low byte. */
DEVICE void stage_span(const matvec_job &job, int offset, int span, bool iq2_order, staged_span &out) {
    constexpr float LARGEST = 127 * 256, ROUNDER = 0x1.8p23f + 128;
    const int lane = lane_id(), col = span * SPAN_COLS + 8 * lane, t = lane / 8, h = lane / 4 % 2;
    float4 a = splat4(0), b = splat4(0);
    if (col < job.cols) a = input4(job, offset + col), b = input4(job, offset + col + 4);
    const float x[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    float largest = 1e-30f;
#pragma unroll
    for (int i = 0; i < 8; i++) largest = max_or_nan(largest, fabsf(x[i]));
    largest = warp_reduce<4>(largest, [](float p, float q) { return max_or_nan(p, q); });

    const float to_integer = __fdividef(LARGEST, largest);
    uint32_t bits[8], pair[4];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float rounded = fmaf(x[i], to_integer, ROUNDER);
        bits[i] = __float_as_uint(rounded);
        sum += rounded - ROUNDER;
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        pair[i] =
            pick_bytes(iq2_order ? bits[i] : bits[2 * i], iq2_order ? bits[i + 4] : bits[2 * i + 1], 0x5140);
    uint2 *to = (uint2 *)&out.bytes[h][lane / 2 % 2][2 * t] + lane % 2;
    to[0] = make_uint2(pick_bytes(pair[0], pair[1], 0x7632), pick_bytes(pair[2], pair[3], 0x7632));
    to[2] = make_uint2(pick_bytes(pair[0], pair[1], 0x5410) ^ 0x80808080,
                       pick_bytes(pair[2], pair[3], 0x5410) ^ 0x80808080);

    sum = warp_sum<2>(sum);
    const float other = __shfl_xor_sync(ALL_LANES, sum, 2);
    if (lane % 4 == 0) out.group[h][t] = {{sum, other}, sum + other, largest * (1 / LARGEST)};
}

/* Adds group h of rows g and g + 8, times each vector, to a tile's sums. `x` is zero in the lanes that hold
 * no part of a vector, and stays so. */
template <quant_type TYPE>
DEVICE void multiply_group(const group<TYPE> (&rows)[2], int h, const staged_span *staged, int vectors,
                           uint4 (&x)[2], float *sums) {
    typedef group<TYPE> format;
    const int g = lane_id() / 4, t = lane_id() % 4;
    uint2 q[2][4];
#pragma unroll
    for (int i = 0; i < 8; i++) q[i / 4][i % 4] = rows[i / 4].eight(i % 4);
    sums += g + t % 2 * 8;
    int left = vectors;
#pragma unroll 1
    do {
        if (g / 2 == t) x[0] = staged->bytes[h][0][g], x[1] = staged->bytes[h][1][g];
        const auto about = staged->group[h][t];
        int32_t c[format::SCALES][4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++)
            mma_bytes(c[i * format::SCALES / 4], q[0][i].x, q[1][i].x, q[0][i].y, q[1][i].y,
                      i % 2 ? x[i / 2].z : x[i / 2].x, i % 2 ? x[i / 2].w : x[i / 2].y);
        float total[2] = {0, 0};
#pragma unroll
        for (int r = 0; r < 2; r++) {
#pragma unroll
            for (int k = 0; k < format::SCALES; k++) {
                const float sum = format::SCALES == 1 ? about.whole_sum : about.sum[k];
                float product = (float)(c[k][2 * r] * 256 + c[k][2 * r + 1]);
                if (format::ZERO != 0) product = fmaf(sum, -format::ZERO, product);
                total[r] = fmaf(rows[r].scale[k], product, total[r]);
                if (format::HAS_OFFSET) total[r] = fmaf(rows[r].offset[k], sum, total[r]);
            }
            total[r] *= about.scale;
        }
        /* Even lanes gather row g, and odd ones row g + 8. */
        float own =
            (t % 2 ? total[1] : total[0]) + __shfl_xor_sync(ALL_LANES, t % 2 ? total[0] : total[1], 1);
        own += __shfl_xor_sync(ALL_LANES, own, 2);
        if (t < 2) *sums += own;
        staged++;
        sums += TILE_ROWS;
    } while (--left > 0);
}

/* A warp takes its spans in turn, and in each all its tiles. */
struct cursor {
    int span, row;
    MEMBER void advance(const warp_work &own, int ways) {
        if ((row += TILE_ROWS) >= own.rows) row = 0, span += ways;
    }
};

template <quant_type TYPE>
DEVICE void multiply_tiles(uint64_t *stamp, const matvec_args &a, const matvec_job &job,
                           const block_work &work, const warp_work &own) {
    constexpr int TILE_BYTES = tile_bytes(TYPE), DEPTH = ring_depth(TYPE);
    const tiled_rows<TYPE> w(work.data, own.first_row, own.first_row + own.rows, job.cols);
    const int spans = own.rows > 0 ? CEIL_DIV(job.cols, SPAN_COLS) : 0;
    uint8_t *book = dynamic_shared();
    staged_span *staged = (staged_span *)own.staged;

    cursor fetched = {own.way, 0};
    const auto fetch_next = [&](uint8_t *tile) {
        if (fetched.span < spans) w.fetch(tile, fetched.row, fetched.span);
        async_commit();
        fetched.advance(own, job.ways);
    };
    fetch_codebook(book, a.books, codebook_of(TYPE));
#pragma unroll 1
    for (int slot = 0; slot < DEPTH; slot++) fetch_next(own.ring + slot * TILE_BYTES);
    if (codebook_of(TYPE).bytes > 0) async_wait<DEPTH - 1>();
    __syncthreads();
    begin_kernel(stamp);

    uint4 x[2] = {};
    int slot = 0;
    for (int span = own.way; span < spans; span += job.ways) {
#pragma unroll 1
        for (int v = 0; v < work.vectors; v++) {
            const int next_col = (span + job.ways) * SPAN_COLS + 8 * lane_id();
            if (next_col < job.cols) prefetch_to_l1(job.x + work.x_offset[v] + next_col);
            stage_span(job, work.x_offset[v], span, group<TYPE>::IN_IQ2_ORDER, staged[v]);
        }
        const span_view first = w.view(own.ring, span);
        float *sums = own.sums;
#pragma unroll 1
        for (int row = 0; row < own.rows; row += TILE_ROWS, sums += a.vectors * TILE_ROWS) {
            async_wait<DEPTH - 1>();
            __syncwarp();
            const span_view tile = {first.words + slot, first.skew};
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const group<TYPE> rows[2] = {w.group_of(tile, false, h, book),
                                             w.group_of(tile, true, h, book)};
                if (h == 1) { /* the tile's last groups are in registers now */
                    __syncwarp();
                    fetch_next(own.ring + slot);
                }
                multiply_group(rows, h, staged, work.vectors, x, sums);
            }
            slot = (DEPTH - 1) * TILE_BYTES - slot;
        }
        __syncwarp();
    }
}

template <quant_type TYPE>
DEVICE float4 load_weights4(const uint8_t *row, int col) {
    if (TYPE == QUANT_F32) return load4((const float *)row + col);
    const uint2 v = *(const uint2 *)(row + 2 * col);
    if (TYPE == QUANT_F16)
        return make_float4(f16_to_float((uint16_t)v.x), f16_to_float(v.x >> 16), f16_to_float((uint16_t)v.y),
                           f16_to_float(v.y >> 16));
    return make_float4(__uint_as_float(v.x << 16), __uint_as_float(v.x & 0xffff0000),
                       __uint_as_float(v.y << 16), __uint_as_float(v.y & 0xffff0000));
}

/* Float matrices, the router's among them, are multiplied in f32, a row at a time. */
template <quant_type TYPE>
DEVICE void multiply_floats(uint64_t *stamp, const matvec_args &a, const matvec_job &job,
                            const block_work &work, const warp_work &own) {
    constexpr int STRIDE = 4 * FLOAT_WAYS * WARP;
    const int row_bytes = job.cols * (span_bytes(TYPE) / SPAN_COLS), thread = own.way * WARP + lane_id();
    const uint8_t *w = work.data + (int64_t)own.first_row * row_bytes;
    const auto ask_for = [&](int row) {
        for (int at = 128 * thread; at < row_bytes && row < own.rows; at += 128 * FLOAT_WAYS * WARP)
            prefetch_to_l2(w + (int64_t)row * row_bytes + at);
    };
    ask_for(0);
    __syncthreads();
    begin_kernel(stamp);
    for (int row = 0; row < own.rows; row++) {
        ask_for(row + 1);
        const uint8_t *weights = w + (int64_t)row * row_bytes;
        for (int v = 0; v < work.vectors; v++) {
            const int offset = work.x_offset[v];
            float sum = 0;
            if (job.up) {
#pragma unroll 1
                for (int col = 4 * thread; col < job.cols; col += STRIDE)
                    sum = dot4(load_weights4<TYPE>(weights, col), input4(job, offset + col), sum);
            } else {
#pragma unroll 4
                for (int col = 4 * thread; col < job.cols; col += STRIDE)
                    sum = dot4(load_weights4<TYPE>(weights, col), load4(job.x + offset + col), sum);
            }
            sum = warp_sum(sum);
            if (lane_id() == 0)
                own.sums[(row / TILE_ROWS * a.vectors + v) * TILE_ROWS + row % TILE_ROWS] = sum;
        }
    }
}

/* A matrix's rows are dealt evenly to all the sets of warps in its blocks: whole tiles, unless they are
 * floats. */
DEVICE warp_work work_of_warp(const matvec_args &a, const matvec_job &job, const block_work &work) {
    const int shift = __ffs(job.ways) - 1, sets = blockDim.x / WARP >> shift,
              set = work.index * sets + (warp_id() >> shift);
    const uint32_t unit = is_float_type(job.type) ? 1 : TILE_ROWS, units = CEIL_DIV(job.rows, unit);
    const uint32_t each = units / (job.blocks * sets), extra = units - each * job.blocks * sets;
    const int first_row = (set * each + min((uint32_t)set, extra)) * unit;
    uint8_t *ring = dynamic_shared() + a.book_bytes + warp_id() * warp_shared_bytes(a),
            *staged = ring + a.ring_bytes;
    return {first_row,
            min((int)((each + (set < (int)extra)) * unit), job.rows - first_row),
            warp_id() & (job.ways - 1),
            ring,
            staged,
            (float *)(staged + a.vectors * STAGED_BYTES)};
}

DEVICE void multiply(uint64_t *stamp, const matvec_args &a, const matvec_job &job, const block_work &work) {
    const warp_work own = work_of_warp(a, job, work);
    for (int i = lane_id(); i < a.most_tiles * a.vectors * TILE_ROWS; i += WARP) own.sums[i] = 0;
    visit_type(job.type, [&](auto type) {
        constexpr quant_type TYPE = decltype(type)::value;
        if constexpr (is_float_type(TYPE))
            multiply_floats<TYPE>(stamp, a, job, work, own);
        else
            multiply_tiles<TYPE>(stamp, a, job, work, own);
    });
    __syncthreads();

    const int warp_floats = warp_shared_bytes(a) / (int)sizeof(float);
    for (int v = 0; v < work.vectors; v++)
        for (int row = own.way * WARP + lane_id(); row < own.rows; row += job.ways * WARP) {
            const float *first = own.sums - own.way * warp_floats +
                                 (row / TILE_ROWS * a.vectors + v) * TILE_ROWS + row % TILE_ROWS;
            float sum = 0;
#pragma unroll
            for (int way = 0; way < MATVEC_WARPS; way++) sum += way < job.ways ? first[way * warp_floats] : 0;
            job.y[work.y_offset[v] + own.first_row + row] = sum;
        }
}

/* Picks of one expert are served together, `a.vectors` at a time, by the blocks of the first among them.
 * Returns how many this block serves. */
DEVICE int gather_picks(const matvec_args &a, const matvec_job &job, int own, int *x_offset, int *y_offset) {
    const int32_t expert = a.picks[own];
    int earlier = 0, served = 0;
    for (int first = 0; first < job.matrices; first += WARP) {
        const int pair = first + lane_id();
        const bool same = pair < job.matrices && a.picks[pair] == expert;
        const unsigned later = __ballot_sync(ALL_LANES, same && pair >= own);
        earlier += __popc(__ballot_sync(ALL_LANES, same && pair < own));
        const int v = served + __popc(later & ((1u << lane_id()) - 1));
        if (same && pair >= own && v < a.vectors && warp_id() == 0) {
            x_offset[v] = (job.part == EXPERT_DOWN ? pair : pair / a.used) * job.x_stride;
            y_offset[v] = pair * job.y_stride;
        }
        served += __popc(later);
    }
    return earlier % a.vectors == 0 ? min(served, a.vectors) : 0;
}

static __global__ void __launch_bounds__(MATVEC_WARPS *WARP, MATVEC_BLOCKS)
    matvec_kernel(KERNEL_PARAMETERS(matvec_args)) {
    __shared__ int x_offset[MATVEC_VECTORS], y_offset[MATVEC_VECTORS];
    int j = 0;
    while (j + 1 < a.jobs && (int)blockIdx.x >= a.job[j + 1].first_block) j++;
    const matvec_job &job = a.job[j];
    const int block = ((int)blockIdx.x - job.first_block) / a.passes, m = block / job.blocks;
    block_work work = {nullptr, block % job.blocks, 0, x_offset, y_offset};

    if (a.picks) {
        if (!a.picks_ready) wait_for_previous_kernel();
        const int32_t expert = a.picks[m];
        const bool deferred = expert_set_has(&a.deferred, expert);
        if (!deferred) work.data = (const uint8_t *)a.table[expert].part[job.part];
        work.vectors = gather_picks(a, job, m, x_offset, y_offset);
        if (!work.data || work.vectors == 0) {
            begin_kernel(stamp);
            if (!work.data && !deferred && threadIdx.x == 0)
                raise_fault(a.s, m / a.used, FAULT_EXPERT_ABSENT);
            return;
        }
    } else {
        const int first = ((int)blockIdx.x - job.first_block) % a.passes * a.vectors;
        work.data = job.data + (int64_t)m * job.rows * (job.cols / GROUP_COLS * span_bytes(job.type) / 8);
        work.vectors = min(a.vectors, a.rows - first);
        if ((int)threadIdx.x < work.vectors) {
            x_offset[threadIdx.x] = (first + threadIdx.x) * job.x_stride + m * job.head_stride;
            y_offset[threadIdx.x] = (first + threadIdx.x) * job.y_stride + m * job.rows;
        }
    }
    multiply(stamp, a, job, work);
}

void launch_matvec(cuda_backend *cuda, launch_shape shape, const matvec_args &a) {
    launch(cuda, matvec_kernel, shape, a);
}
