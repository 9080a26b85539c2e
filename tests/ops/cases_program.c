/* Random lists of decode's operations. A GPU runs a list as one program, in which only the waits that the
 * recorder works out keep the blocks in step. So the operations here share a few arrays, and overwrite each
 * other's inputs and results. The bits must be those of the same operations run one at a time. */
#include <math.h>

#include "base/arith.h"
#include "base/random.h"
#include "ops/models.h"
#include "ops/scratch.h"
#include "ops/trial.h"

enum { VECTORS = 4, EXPERTS = 6, USED = 2, EXPERT_WIDTH = 256, MOST_OPERATIONS = 120 };

static const quant_type MATRIX_TYPES[] = {QUANT_Q8_0, QUANT_IQ2_XS, QUANT_IQ3_XXS, QUANT_Q4_K, QUANT_F16};

/* Each operation as it is without its vectors. */
typedef struct {
    trial *t;
    int hidden;
    float *vector[VECTORS];
    matrix square[COUNT_OF(MATRIX_TYPES)], router;
    residual_op residual;
    kda_op kda;
    route_op route;
    experts_op experts;
    bool has_routed;
    int count;
    operation list[MOST_OPERATIONS];
} program;

static void prepare_residual(program *p, int streams) {
    trial *t = p->t;
    const int64_t width = (int64_t)streams * p->hidden;
    residual_op *op = &p->residual;
    *op = (residual_op){.hidden = p->hidden,
                        .streams = streams,
                        .sinkhorn_iterations = 2,
                        .hc_eps = 1e-6f,
                        .norm_eps = 1e-5f};
    op->residual = random_rows(t, "residual", OUTPUT, width, 1);
    op->norm = random_floats(t, "norm", p->hidden, 1, 0.2f);
    if (streams == 1) return;
    op->gates = (hc_gates *)random_rows(t, "gates", OUTPUT, sizeof(hc_gates) / sizeof(float), 0.3f);
    op->hc.fn = random_floats(t, "fn", HC_GATES * width, 0, 1 / sqrtf((float)width));
    op->hc.base = random_floats(t, "base", HC_GATES, 0, 1);
    op->hc.scale = random_floats(t, "scale", 3, 1, 0.2f);
}

static void prepare_kda(program *p) {
    trial *t = p->t;
    const int heads = p->hidden / KDA_DIM;
    kda_op *op = &p->kda;
    *op = (kda_op){.heads = heads, .decay_floor = -5, .norm_eps = 1e-5f, .norm = p->residual.norm};
    op->conv[0] = op->conv[1] = op->conv[2] =
        random_floats(t, "conv", (int64_t)p->hidden * KDA_TAPS, 0, 0.5f);
    op->decay_bias = op->decay_rate = p->residual.norm;
    op->beta = random_rows(t, "beta", INPUT, heads, 1);
    op->state_stride_bytes = heads * (int64_t)sizeof(kda_head_state);
    op->state = new_array(t, "state", OUTPUT, t->sequences * op->state_stride_bytes);
    fill_floats(t, (float *)op->state, t->sequences * op->state_stride_bytes / (int64_t)sizeof(float), 0,
                0.1f);
}

static void prepare_experts(program *p) {
    trial *t = p->t;
    p->router = random_matrix(t, QUANT_F32, EXPERTS, p->hidden);
    p->route = (route_op){.experts = EXPERTS, .used = USED, .normalize = true, .scale = 1};
    p->route.logits = random_rows(t, "logits", OUTPUT, EXPERTS, 1);
    p->route.bias = random_floats(t, "bias", EXPERTS, 0, 0.01f);
    p->route.expert_ids = new_rows(t, "expert_ids", OUTPUT, USED * sizeof(int32_t));
    p->route.weights = random_rows(t, "expert_weights", OUTPUT, USED, 0.3f);

    expert_address *table = new_array(t, "table", ADDRESSES, EXPERTS * sizeof *table);
    p->experts = (experts_op){.hidden = p->hidden,
                              .width = EXPERT_WIDTH,
                              .experts = EXPERTS,
                              .used = USED,
                              .type = {QUANT_IQ2_XS, QUANT_IQ2_XS, QUANT_IQ3_XXS},
                              .clamp = FLASH_CLAMP,
                              .table = table,
                              .expert_ids = p->route.expert_ids,
                              .out = random_rows(t, "expert_out", OUTPUT, (int64_t)USED * p->hidden, 1)};
    for (int part = 0; part < EXPERT_PARTS; part++) {
        const bool down = part == EXPERT_DOWN;
        const matrix shape = {NULL, p->experts.type[part], down ? p->hidden : EXPERT_WIDTH,
                              down ? EXPERT_WIDTH : p->hidden};
        const uint8_t *data = random_matrices(t, shape, EXPERTS, matrix_bytes(&shape));
        for (int e = 0; e < EXPERTS; e++) table[e].part[part] = data + e * matrix_bytes(&shape);
    }
}

static bool one_in(program *p, uint32_t count) {
    return random_below(&p->t->random, count) == 0;
}

static projection projection_of(program *p, const float *x, float *y) {
    const matrix w = p->square[random_below(&p->t->random, COUNT_OF(p->square))];
    return (projection){.w = w, .x = x, .x_stride = p->hidden, .y = y};
}

/* Half the time it reads what the operation before wrote, as in a model. Returns what it writes. */
static int add_operation(program *p, int latest) {
    int32_t order[VECTORS] = {0, 1, 2, 3};
    const bool follows = one_in(p, 2);
    do shuffle(p->t, order, VECTORS);
    while (follows && order[0] != latest);
    float *x = p->vector[order[0]], *other = p->vector[order[1]], *y = p->vector[order[2]];
    operation *op = &p->list[p->count++];

    switch (random_below(&p->t->random, 8)) {
    case 0:
        *op = (operation){OP_PROJECT,
                          .project = {1, {{p->router, x, p->hidden, .y = (float *)p->route.logits}}}};
        return latest;
    case 1:
        *op = (operation){OP_ROUTE, .route = p->route};
        p->has_routed = true;
        return latest;
    case 2:
        *op = p->has_routed ? (operation){OP_EXPERTS, .experts = p->experts}
                            : (operation){OP_ROUTE, .route = p->route};
        if (p->has_routed) op->experts.x = x;
        p->has_routed = true;
        return latest;
    case 3:
        *op = (operation){OP_KDA, .kda = p->kda};
        op->kda.qkv[0] = op->kda.qkv[2] = op->kda.decay = x;
        op->kda.qkv[1] = op->kda.gate = other;
        op->kda.out = y;
        break;
    case 4:
    case 5:
        *op = (operation){OP_RESIDUAL, .residual = p->residual};
        op->residual.branch = one_in(p, 4) ? NULL : x, op->residual.x = y;
        if (one_in(p, 2)) break;
        op->residual.experts_used = USED;
        op->residual.expert_out = p->experts.out, op->residual.expert_weights = p->route.weights;
        break;
    default:
        *op = (operation){OP_PROJECT, .project = {1, {projection_of(p, x, y)}}};
        if (one_in(p, 3))
            op->project.job[0].up = other, op->project.job[0].clamp = FLASH_CLAMP;
        else if (one_in(p, 2))
            op->project.job[op->project.count++] = projection_of(p, x, other);
        else if (one_in(p, 2)) /* it need not wait where the first must */
            op->project.job[op->project.count++] = projection_of(p, other, p->vector[order[3]]);
    }
    return order[2];
}

static void program_case(trial_suite *suite, trial_size size, int rows, int hidden, int streams, int count) {
    const layout shape = decode_rows(rows, 13);
    trial t;
    if (!trial_begin(&t, suite, size, &shape, "program/%s-%doperations/%d", streams > 1 ? "mhc" : "plain",
                     count, hidden))
        return;
    t.whole_only = true; /* KDA may pass over one state twice */
    program p = {.t = &t, .hidden = hidden};
    for (int i = 0; i < VECTORS; i++) p.vector[i] = random_rows(&t, "vector", OUTPUT, hidden, 1);
    for (size_t i = 0; i < COUNT_OF(MATRIX_TYPES); i++)
        p.square[i] = random_matrix(&t, MATRIX_TYPES[i], hidden, hidden);
    prepare_residual(&p, streams);
    prepare_kda(&p);
    prepare_experts(&p);
    for (int latest = 0; p.count < count;) latest = add_operation(&p, latest);

    const uint64_t scratch_bytes =
        MAX_OF(MAX_OF(residual_scratch_bytes(rows, hidden), project_scratch_bytes(rows, 1, hidden)),
               experts_scratch_bytes(rows, hidden, EXPERT_WIDTH, EXPERTS, USED));
    if (trial_run_list(&t, p.list, count, scratch_bytes)) {
        expect_faults(&t, 0, 0);
        for (int i = 0; i < VECTORS; i++) expect_rows(&t, p.vector[i], rows, hidden, INFINITY); /* finite */
        expect_same_bits(&t, p.list, count, "when the operations run one at a time");
    }
    trial_end(&t);
}

void program_cases(trial_suite *suite) {
    for (int count = 16; count < 24; count++) {
        const int streams = count % 4 == 3 ? 1 : HC_STREAMS;
        program_case(suite, SMALL, count % 2 ? 1 : count - 14, 256, streams, count);
        program_case(suite, REAL, count % 2 ? 1 : count % 8 * 2 + 4, 2048, streams, 2 * count);
    }
    program_case(suite, SMALL, 1, 256, HC_STREAMS, MOST_OPERATIONS);
    program_case(suite, REAL, 1, FLASH_HIDDEN, HC_STREAMS, MOST_OPERATIONS);
}
