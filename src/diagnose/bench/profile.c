#include "diagnose/bench/profile.h"

#include <stdlib.h>
#include <string.h>

#include "models/forward.h"

static bool begins_group(const op_list *ops, const op_node *node) {
    return node == ops->node || strcmp(node[-1].label, node->label) != 0;
}

static void begin_step(step_hook *hook, const step_view *view) {
    profiler *p = (profiler *)hook;
    p->view = view;
    hook->reads_ops = p->on && (view->kind == STEP_PREFILL || view->kind == STEP_DECODE);
}

static void before_op(step_hook *hook, op_node *node) {
    const profiler *p = (profiler *)hook;
    const op_list *ops = p->view->ops;
    if (hook->reads_ops && begins_group(ops, node))
        device_timestamp(p->stage->device, p->device_times_ns + (node - ops->node));
}

static sluice_status end_step(step_hook *hook, sluice_error *err) {
    profiler *p = (profiler *)hook;
    if (!hook->reads_ops) return SLUICE_OK;
    device_context *dev = p->stage->device;
    const op_list *ops = p->view->ops;
    device_timestamp(dev, p->device_times_ns + ops->count);
    TRY(device_synchronize(dev, STREAM_COMPUTE, err));
    TRY(device_copy_now(dev, p->times_ns, p->device_times_ns, (ops->count + 1) * sizeof *p->times_ns, err));
    for (int first = 0, end; first < ops->count; first = end) {
        for (end = first + 1; end < ops->count && !begins_group(ops, &ops->node[end]);) end++;
        cost_of(&p->total, ops->node[first].label)->seconds +=
            1e-9 * (double)(int64_t)(p->times_ns[end] - p->times_ns[first]);
    }
    trunk_cost(p->stage->source, &p->view->load, &p->total);
    return SLUICE_OK;
}

sluice_status profiler_open(profiler *p, stage *s, sluice_error *err) {
    const size_t bytes = (s->ops.capacity + 1) * sizeof *p->times_ns;
    *p = (profiler){
        {.begin = begin_step, .before = before_op, .end = end_step}, .stage = s, .times_ns = malloc(bytes)};
    if (!p->times_ns) return FAIL(err, SLUICE_E_MEMORY, "no memory for a profile");
    stage_add_hook(s, &p->hook);
    return device_allocate(s->device, bytes, (void **)&p->device_times_ns, err);
}

void profiler_close(profiler *p) {
    if (!p->stage) return;
    stage_remove_hook(p->stage, &p->hook);
    device_release(p->stage->device, p->device_times_ns);
    free(p->times_ns);
    *p = (profiler){0};
}

void profiler_turn(profiler *p, bool on) {
    p->on = on;
    if (on) p->total = (cost_table){0};
}
