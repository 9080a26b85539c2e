#include "runtime/experts/split.h"

#include <math.h>

#include "base/arith.h"

enum {
    FIRST_PCIE_SAMPLES = 3,   /* of PCIe alone, before the CPU is tried */
    PCIE_ALONE_PERIOD = 1024, /* layers from one such sample to the next */
    CONTENTION_PERIOD = 4,    /* waiting for PCIe delays the next layer a little, so few layers do */
    TRIAL_PERIOD = 32,        /* layers that the CPU sits out before its costs count as stale */
    MANY_MISSES = 16,         /* enough to hide the latency of the first copy */
    MEMORY_SAMPLES = 16,      /* estimates are means of about so many */
    OUTLIER_CLAMP = 8         /* a time counts as at most so many times the expected one */
};

/* Reading an expert from an SSD takes at least as long as sending so many over PCIe. */
#define FEWEST_COPIES_IN_A_READ 3

#define EXPLORATION_SHARE (1.0 / 512)
#define MOST_LOSS_SECONDS 0.025 /* in one layer: a stopped process is not a slow CPU */
#define MOST_SAVED_SECONDS 0.1  /* so that a CPU that has become busy is soon noticed */

#define LEAST_TELLING_SHARE (1.0 / 16) /* of PCIe's time */
#define GATE_AND_UP_SHARE (2.0 / 3)    /* of an expert's weights, which is what the CPU's time follows */

/* The first samples set the scale of these. The last two are too short to measure from the host. */
static const split_costs TYPICAL = {.cpu_seconds = {15e-6, 1 / 25e9, 0.5 / 25e9},
                                    .pcie_seconds_per_byte = 1 / 25e9,
                                    .start_seconds = 5e-6,
                                    .finish_seconds = 30e-6};

splitter splitter_measuring(void) {
    return (splitter){
        .costs = TYPICAL, .layers_since_cpu = TRIAL_PERIOD, .budget_seconds = MOST_LOSS_SECONDS};
}

splitter splitter_even(void) {
    return (splitter){.costs = {.cpu_seconds[CPU_BYTES] = 1, .pcie_seconds_per_byte = 1}, .is_fixed = true};
}

/* ---- Predicting */

typedef struct {
    double cpu[CPU_TERMS], pcie_bytes;
} split_work;

static split_work all_uploaded(const split_layer *layer) {
    return (split_work){.pcie_bytes = layer->count * layer->expert_bytes};
}

static split_work with_whole(split_work work, const split_layer *layer, int miss) {
    work.pcie_bytes = miss * layer->expert_bytes;
    work.cpu[CPU_CALLS] = 1;
    work.cpu[CPU_BYTES] += layer->expert_bytes;
    work.cpu[CPU_ROW_BYTES] += (layer->miss[miss].rows - 1) * layer->expert_bytes;
    return work;
}

static split_work with_cut(split_work work, const split_layer *layer, int cut) {
    const double share = (double)cut / CUT_STEPS;
    work.pcie_bytes -= share * layer->gate_and_up_bytes;
    work.cpu[CPU_CALLS] += cut > 0;
    work.cpu[CPU_BYTES] += share * GATE_AND_UP_SHARE * layer->expert_bytes;
    return work;
}

static split_work work_of(const split_layer *layer, split choice) {
    split_work work = all_uploaded(layer);
    for (int miss = layer->count - 1; miss >= choice.uploaded + (choice.cut > 0); miss--)
        work = with_whole(work, layer, miss);
    return with_cut(work, layer, choice.cut);
}

static double cpu_seconds(const split_costs *costs, const split_work *work) {
    double seconds = 0;
    for (int t = 0; t < CPU_TERMS; t++) seconds += costs->cpu_seconds[t] * work->cpu[t];
    return seconds;
}

static double pcie_seconds(const split_costs *costs, const split_work *work, double beside_cpu_seconds) {
    if (work->pcie_bytes == 0) return 0;
    return work->pcie_bytes * costs->pcie_seconds_per_byte + costs->contention * beside_cpu_seconds;
}

static double layer_seconds(const split_costs *costs, double cpu, double pcie) {
    return fmax(cpu > 0 ? costs->start_seconds + cpu : 0, pcie > 0 ? pcie + costs->finish_seconds : 0);
}

static double work_seconds(const split_costs *costs, split_work work) {
    const double cpu = cpu_seconds(costs, &work);
    return layer_seconds(costs, cpu, pcie_seconds(costs, &work, cpu));
}

double split_seconds(const split_costs *costs, const split_layer *layer, split choice) {
    return work_seconds(costs, work_of(layer, choice));
}

/* ---- Choosing */

/* What the CPU computes is not cached, so a choice also pays for the later misses that it causes. */
static split cheapest(const splitter *s, const split_layer *layer) {
    const split_costs *costs = &s->costs;
    const double miss_seconds = s->is_fixed ? 0 : layer->expert_bytes * costs->pcie_seconds_per_byte;
    split best = {.uploaded = layer->count};
    split_work work = all_uploaded(layer);
    double least = work_seconds(costs, work), later = 0;
    for (int uploaded = layer->count - 1; uploaded >= 0; uploaded--) {
        later += layer->miss[uploaded].reuse * miss_seconds;
        for (int cut = 1; cut <= CUT_STEPS && layer->miss[uploaded].rows == 1; cut++) {
            const double seconds = work_seconds(costs, with_cut(work, layer, cut)) + later;
            if (seconds < least) least = seconds, best = (split){.uploaded = uploaded, .cut = cut};
        }
        work = with_whole(work, layer, uploaded);
        const double seconds = work_seconds(costs, work) + later;
        if (seconds < least) least = seconds, best = (split){.uploaded = uploaded};
    }
    return best;
}

bool splitter_waits_for_disk(const splitter *s, int in_ram, int on_disk, double disk_seconds_per_byte) {
    if (on_disk == 0) return false;
    const double copies_in_a_read = s->is_fixed ? 0 : disk_seconds_per_byte / s->costs.pcie_seconds_per_byte;
    return in_ram <= on_disk * fmax(copies_in_a_read, FEWEST_COPIES_IN_A_READ);
}

split splitter_choose(const splitter *s, const split_layer *layer) {
    if (s->is_fixed) return cheapest(s, layer);
    const bool can_time = !layer->reads_disk;
    if (s->pcie_samples < FIRST_PCIE_SAMPLES || (can_time && s->layers_since_pcie_alone >= PCIE_ALONE_PERIOD))
        return (split){.uploaded = layer->count, .times_pcie = can_time};
    if (s->budget_seconds <= 0) return (split){.uploaded = layer->count};

    split choice = s->cpu_samples > 0 ? cheapest(s, layer) : (split){.uploaded = layer->count};
    if (choice.uploaded == layer->count && s->layers_since_cpu >= TRIAL_PERIOD)
        choice = (split){.uploaded = layer->count - 1, .is_trial = true};
    /* A link that has slowed looks like contention, and may be why the CPU sits out. */
    if (choice.uploaded == layer->count)
        choice.times_pcie =
            can_time && layer->count >= MANY_MISSES && s->layers_since_pcie_alone >= TRIAL_PERIOD;
    else if (choice.uploaded > 0 || choice.cut > 0)
        choice.times_pcie = can_time && (choice.is_trial || s->layers % CONTENTION_PERIOD == 0);
    return choice;
}

/* ---- Learning */

static double next_weight(int *samples) {
    *samples = MIN_OF(*samples + 1, MEMORY_SAMPLES);
    return 1.0 / *samples;
}

/* A stall on the host makes PCIe look slow, and nothing makes it look fast. So a far slower sample is only
 * partly believed, and another stays due. */
static void learn_pcie(splitter *s, double seconds_per_byte) {
    double *known = &s->costs.pcie_seconds_per_byte;
    *known = s->pcie_samples == 0 ? seconds_per_byte : fmin(seconds_per_byte, 1.25 * *known);
    s->pcie_samples = MIN_OF(s->pcie_samples + 1, FIRST_PCIE_SAMPLES);
    if (*known == seconds_per_byte) s->layers_since_pcie_alone = 0;
}

/* Each term takes the blame for an error in proportion to its part in the prediction. */
static void learn_cpu(splitter *s, const split_work *work, double seconds) {
    double *cost = s->costs.cpu_seconds, largest = 0;
    const double weight = next_weight(&s->cpu_samples);
    if (s->cpu_samples == 1) {
        const double scale = seconds / cpu_seconds(&TYPICAL, work);
        for (int t = 0; t < CPU_TERMS; t++) cost[t] = scale * TYPICAL.cpu_seconds[t];
        return;
    }
    const double error = fmin(seconds / cpu_seconds(&s->costs, work), OUTLIER_CLAMP) - 1;
    for (int t = 0; t < CPU_TERMS; t++) largest = fmax(largest, cost[t] * work->cpu[t]);
    for (int t = 0; t < CPU_TERMS; t++) cost[t] *= 1 + weight * error * cost[t] * work->cpu[t] / largest;
}

/* If PCIe ended first, its time is only a bound. A share as small as a long prompt's trial is lost in PCIe's
 * jitter. It counts as no contention, so that the next is large enough to tell. */
static void learn_contention(splitter *s, const split_work *work, const split_times *times) {
    const double alone = pcie_seconds(&s->costs, work, 0);
    const double contention = fmin(fmax((times->host_seconds - alone) / times->cpu_seconds, 0), 1);
    if (times->cpu_seconds < LEAST_TELLING_SHARE * alone)
        s->costs.contention -= s->costs.contention / (s->contention_samples + 1);
    else if (times->pcie_was_last || contention < s->costs.contention)
        s->costs.contention += next_weight(&s->contention_samples) * (contention - s->costs.contention);
}

/* The host's own time counts, since it may have been held up: a copy from unpinned RAM blocks it. */
static double seconds_taken(const split_costs *costs, const split_work *work, const split_times *times) {
    const double pcie =
        times->pcie_was_last ? times->host_seconds : pcie_seconds(costs, work, times->cpu_seconds);
    return fmax(times->host_seconds, layer_seconds(costs, times->cpu_seconds, pcie));
}

void splitter_learn(splitter *s, const split_layer *layer, split choice, const split_times *times) {
    if (s->is_fixed) return;
    const split_work work = work_of(layer, choice);
    const double alone = work_seconds(&s->costs, all_uploaded(layer));
    double earned = EXPLORATION_SHARE * alone;
    s->layers++;
    s->layers_since_pcie_alone += s->layers_since_pcie_alone < PCIE_ALONE_PERIOD;
    if (times->cpu_seconds > 0) {
        earned += fmax(alone - seconds_taken(&s->costs, &work, times), -MOST_LOSS_SECONDS);
        if (choice.is_trial) s->cpu_samples = s->contention_samples = 0;
        learn_cpu(s, &work, times->cpu_seconds);
        if (choice.times_pcie) learn_contention(s, &work, times);
        s->layers_since_cpu = 0;
    } else {
        if (choice.times_pcie && times->host_seconds > 0)
            learn_pcie(s, times->host_seconds / work.pcie_bytes);
        s->layers_since_cpu += s->layers_since_cpu < TRIAL_PERIOD;
    }
    s->budget_seconds = fmin(s->budget_seconds + earned, MOST_SAVED_SECONDS);
}

double splitter_cpu_rate(const splitter *s) {
    return s->cpu_samples > 0 && s->budget_seconds > 0 ? 1 / s->costs.cpu_seconds[CPU_BYTES] : 0;
}
