/* Deals the bands of a program's projections among the blocks.
 *
 * Every task costs a block some time to start. So projections that do not wait for each other lie side by
 * side: they are laid end to end along the blocks, each block takes what it can end by a deadline, and the
 * deadline is the earliest by which all are taken (McNaughton's rule). Most blocks then have one task.
 *
 *     block   0      1      2      3      4      5
 *           | router    | gate             | up             |
 *
 * The deal changes no bit of a result. */
#include "ops/cuda/decode/recorder.cuh"

/* Times are given as the bytes that a block could read in them. These were measured on an H200. */
enum {
    TASK_TIME = 64 << 10,
    MEETING_TIME = 112 << 10, /* from the end of an instruction until the other blocks know of it */
    LEAST_TILE_TIME = 2048,   /* which decoding takes */
    PRODUCT_TIME = 300,       /* of a tile and each further vector */
    SUM_TIME = 1500           /* of a band and a vector */
};

/* Of instructions, or of blocks. */
struct range {
    int first, end;
};

static int64_t band_time(const gemv_operands &g) {
    const bool floats = is_float_type((quant_type)g.type);
    const int vectors = g.dense.vectors, heads = g.dense.all_bands / g.bands;
    return g.row_tiles * MAX_OF((int)g.tile_bytes, (int)LEAST_TILE_TIME) +
           g.row_tiles * (vectors - 1) * (floats ? 2 * PRODUCT_TIME : PRODUCT_TIME) +
           vectors * (floats ? SUM_TIME / 4 : SUM_TIME) + (heads > 1 ? TASK_TIME / g.bands : 0);
}

/* Returns whether the blocks were enough. An instruction that is awaited before the last must end early, or
 * its meeting would not be hidden. */
static bool deal_by(recorder &r, range stage, range blocks, int64_t deadline) {
    int last_awaited = stage.end - 2, block = blocks.first;
    while (last_awaited >= stage.first && !r.p.list[last_awaited].is_awaited) last_awaited--;
    int64_t busy = 0; /* that block */
    for (int i = stage.first; i < stage.end; i++) {
        gemv_operands &g = operands_at<gemv_operands>(r, i);
        const int64_t band = band_time(g),
                      time = deadline - TASK_TIME - (i <= last_awaited ? MEETING_TIME : 0);
        if (time < band) return false;
        if (time - busy < band) block++, busy = 0;
        auto &deal = g.dense;
        deal.first_block = (uint16_t)block;
        deal.each = (int)MIN_OF(time / band, deal.all_bands);
        deal.fewer = deal.each - (int)MIN_OF((time - busy) / band, deal.all_bands);
        const int further = (deal.fewer + deal.all_bands - 1) / deal.each;
        if ((block += further) >= blocks.end) return false;
        busy = TASK_TIME + (further ? (deal.fewer + deal.all_bands - further * deal.each) * band
                                    : busy + deal.all_bands * band);
    }
    return true;
}

/* Returns the time that they take. */
static int64_t deal_side_by_side(recorder &r, range stage, range blocks) {
    constexpr int NEAR_ENOUGH = 1024;
    int64_t too_soon = 0, enough = MEETING_TIME; /* for one block to do it all */
    for (int i = stage.first; i < stage.end; i++) {
        const gemv_operands &g = operands_at<gemv_operands>(r, i);
        enough += TASK_TIME + g.dense.all_bands * band_time(g);
    }
    while (enough - too_soon > NEAR_ENOUGH) {
        const int64_t deadline = (too_soon + enough) / 2;
        (deal_by(r, stage, blocks, deadline) ? enough : too_soon) = deadline;
    }
    deal_by(r, stage, blocks, enough);
    return enough;
}

static int64_t deal_in_turn(recorder &r, range first, range second, range blocks) {
    return deal_side_by_side(r, first, blocks) + MEETING_TIME + deal_side_by_side(r, second, blocks);
}

/* If only the first few projections of the second stage need the first, as few blocks as can keep up take
 * those and the first stage. The others, from `independent` on, have the other blocks, which never wait. */
static void deal_two_stages(recorder &r, range first, range second, int independent, int blocks) {
    const int64_t in_turn = deal_in_turn(r, first, second, {0, blocks});
    for (int few = 1; few < blocks; few++) {
        const int64_t others = deal_side_by_side(r, {independent, second.end}, {few, blocks});
        if (others >= in_turn) break;
        if (deal_in_turn(r, first, {second.first, independent}, {0, few}) <= others) return;
    }
    deal_in_turn(r, first, second, {0, blocks});
}

/* How many blocks each pass has, or 0 if the instruction is not one to be dealt. */
static int blocks_to_deal(recorder &r, int index) {
    if (index == r.p.count || r.p.list[index].kind != DO_GEMV) return 0;
    const gemv_operands &g = operands_at<gemv_operands>(r, index);
    return g.data && g.dense.each == 0 ? g.dense.blocks : 0;
}

/* The last blocks may still be at an instruction that only they had. If they are few, they are left out. */
static int busy_blocks(const recorder &r, int first, int blocks) {
    int busy = 0;
    for (int i = first - 1; i > r.p.list[first].after && r.p.list[i].kind != DO_GEMV; i--)
        busy = MAX_OF(busy, r.p.list[i].few);
    return 16 * busy <= blocks ? busy : 0;
}

/* The projections from `first` on that can lie side by side. A profile's stages are kept apart, or they could
 * not be timed. */
static range stage_from(recorder &r, int first, int blocks) {
    int end = first + 1;
    while (blocks_to_deal(r, end) == blocks && !waits_anew(r, end) && !r.p.list[end].stamp) end++;
    return {first, end};
}

/* The first of a stage that does not wait, or its end. */
static int first_independent(const recorder &r, range stage) {
    int i = stage.first;
    while (i < stage.end && r.p.list[i].waits_alone && r.p.list[i].after != NO_INSTRUCTION) i++;
    return i < stage.end && r.p.list[i].after == NO_INSTRUCTION ? i : stage.end;
}

void deal_bands(recorder &r) {
    for (int i = 0; i < r.p.count; i++) {
        const int all = blocks_to_deal(r, i);
        if (all == 0) continue;
        const range first = stage_from(r, i, all);
        const bool goes_on = blocks_to_deal(r, first.end) == all && !r.p.list[first.end].stamp;
        const range second = goes_on ? stage_from(r, first.end, all) : range{};
        const int independent = first_independent(r, second), blocks = all - busy_blocks(r, i, all);
        if (independent > second.first && independent < second.end)
            deal_two_stages(r, first, second, independent, blocks);
        else
            deal_side_by_side(r, first, {0, blocks});
    }
}
