/* The embedding: a warp for each span of each token's row. Reference: cpu_embed(). */
#include "backend/cuda/tiles.cuh"

struct embed_args {
    step s;
    embed_op op;
    const codebooks *books;
};

DEVICE float4 widen(f16x2 low, f16x2 high) {
    return make_float4(f16_to_float((uint16_t)low), f16_to_float(low >> 16), f16_to_float((uint16_t)high),
                       f16_to_float(high >> 16));
}

static __global__ void __launch_bounds__(WARP) embed_kernel(KERNEL_PARAMETERS(embed_args)) {
    const matrix &table = a.op.table;
    const int row = blockIdx.x, span = blockIdx.y, token = a.s.row[row].token;
    const int h = lane_id() / 4 % 2, col = span * SPAN_COLS + (lane_id() % 4 * 2 + h) * GROUP_COLS;
    uint4 weights[4];
    visit_type(table.type, [&](auto type) {
        constexpr quant_type TYPE = decltype(type)::value;
        const tiled_matrix<TYPE> w(table.data, token + 1, table.cols); /* a tile of this row alone */
        w.fetch(dynamic_shared(), token, span);
        async_commit();
        async_wait<0>();
        __syncwarp();
        const group<TYPE> g = w.group_of(dynamic_shared(), token, span, 0, h,
                                         (const uint8_t *)a.books + codebook_of(TYPE).offset);
#pragma unroll
        for (int i = 0; i < 4; i++) weights[i] = g.eight(i);
    });
    begin_kernel(stamp);
    if (col >= table.cols) return;
    for (int stream = lane_id() / 8; stream < a.op.streams; stream += WARP / 8) {
        float *out = a.op.residual + ((int64_t)row * a.op.streams + stream) * table.cols + col;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            store4(out + 8 * i, widen(weights[i].x, weights[i].y));
            store4(out + 8 * i + 4, widen(weights[i].z, weights[i].w));
        }
    }
}

void cuda_embed(backend *be, const step *s, const embed_op *op) {
    const launch_shape shape = {dim3(s->rows, CEIL_DIV(op->table.cols, SPAN_COLS)), WARP,
                                tile_bytes(op->table.type)};
    launch(cuda_of(be), embed_kernel, shape, embed_args{*s, *op, cuda_of(be)->books});
}
