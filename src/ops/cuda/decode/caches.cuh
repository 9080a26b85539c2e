/* caches.cuh - the instructions that write a step's tokens to the caches of attention: MLA's KV write, and
 * the compressors. Their work is in kv_write.cuh and compress.cuh. With few rows a few blocks do it, counted
 * from the last down, and the others go on at once. */
#ifndef SLUICE_OPS_CUDA_DECODE_CACHES_CUH
#define SLUICE_OPS_CUDA_DECODE_CACHES_CUH

#include "ops/cuda/compress.cuh"
#include "ops/cuda/decode/block.cuh"
#include "ops/cuda/kv_write.cuh"

DEVICE void prefetch_kv_write(const program &, const kv_write_operands &a) {
    prefetch_shares(a.op.kv_norm, LATENT_DIM * sizeof(float));
    if (!a.op.key) return;
    prefetch_shares(a.op.key_norm, INDEX_DIM * sizeof(float));
    prefetch_shares(a.op.key_norm_bias, INDEX_DIM * sizeof(float));
    if (a.op.keys.pool > 1) prefetch_shares(a.op.pool_bias, INDEX_POOL * INDEX_DIM * sizeof(float));
}

DEVICE void run_kv_write(const worker &w, const kv_write_operands &a) {
    const step s = step_with(w, a.rotations);
    w.begin();
#pragma unroll 1
    for (int item = last_blocks_first(); item < a.items && w.warp < KV_WRITE_WARPS; item += gridDim.x)
        write_kv(s, a.op, item, w.warp, [&] { w.wait_for(a.after); });
    w.end();
}

DEVICE void prefetch_compress(const program &, const compress_operands &a) {
    prefetch_shares(a.op.kv_norm, LATENT_DIM * sizeof(float));
}

/* The rings have room for a decode step's tokens beside all that it reads, so they are written at once. */
DEVICE void run_compress(const worker &w, const compress_operands &a) {
    const step s = step_with(w, a.rotations);
    const int tasks = compress_tasks(a.op);
    w.begin();
#pragma unroll 1
    for (int item = last_blocks_first(); item < a.items; item += gridDim.x) {
        const int task = agreed(small_quotient(item, s.rows)), row = item - task * s.rows;
        w.wait_for(a.after);
        if (task < tasks)
            compress_task<all_workers>(s, a.op, row, task, (float *)work_area());
        else
            remember_token(s, a.op, a.op.of[task - tasks], row);
    }
    w.end();
}

#endif
