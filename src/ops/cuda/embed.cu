/* The embedding: a warp for each span of each token's row. Reference: cpu_embed(). */
#include "ops/cuda/tiles.cuh"

struct embed_args {
    step s;
    embed_op op;
    const codebooks *books;
};

DEVICE void copy_given(const embed_op &op, int64_t row, int span) {
    const int cols = op.table.cols, end = min((span + 1) * SPAN_COLS, cols);
    for (int col = span * SPAN_COLS + 4 * lane_id(); col < end; col += 4 * WARP)
        for (int stream = 0; stream < op.streams; stream++)
            store4(op.residual + (row * op.streams + stream) * cols + col,
                   load4(op.given + row * cols + col));
}

static __global__ void __launch_bounds__(WARP) embed_kernel(KERNEL_PARAMETERS(embed_args)) {
    const matrix &table = a.op.table;
    const int row = blockIdx.x, span = blockIdx.y, token = a.s.row[row].token;
    if (token == TOKEN_GIVEN) {
        begin_kernel(stamp);
        copy_given(a.op, row, span);
        return;
    }
    const int t = lane_id() % 4;
    uint4 weights[8];
    visit_type(table.type, [&](auto type) {
        constexpr quant_type TYPE = decltype(type)::value;
        const tiled_rows<TYPE> w(table.data, token, token + 1, table.cols);
        w.fetch(dynamic_shared(), 0, span);
        async_commit();
        async_wait<0>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 8; i++)
            weights[i] = w.halves_of(dynamic_shared(), 0, span, false, i / 4,
                                     (const uint8_t *)a.books + codebook_of(TYPE).offset)
                             .eight(i % 4);
    });
    begin_kernel(stamp);
    for (int stream = 0; stream < a.op.streams && lane_id() < 4; stream++)
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int col = span * SPAN_COLS + 64 * t + 8 * i;
            if (col >= table.cols) continue;
            float *out = a.op.residual + ((int64_t)row * a.op.streams + stream) * table.cols + col;
            store4(out, from_f16x4(weights[i].x, weights[i].y));
            store4(out + 4, from_f16x4(weights[i].z, weights[i].w));
        }
}

void cuda_embed(backend *be, const step *s, const embed_op *op) {
    const launch_shape shape = {dim3(s->rows, CEIL_DIV(op->table.cols, SPAN_COLS)), WARP,
                                tile_bytes(op->table.type)};
    launch(cuda_of(be), embed_kernel, shape, embed_args{*s, *op, cuda_of(be)->books});
}
