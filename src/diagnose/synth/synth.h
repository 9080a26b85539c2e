/* synth.h - writes a model with random weights in the exact tensor table of a published file, or a tiny one.
 * It costs as much to run as the real model, and its words are noise. The same options and seed give the
 * same bytes, whatever the number of threads. Any thread may call it. */
#ifndef SLUICE_MODEL_SYNTH_SYNTH_H
#define SLUICE_MODEL_SYNTH_SYNTH_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* A boolean key, true in every file written here. */
#define SYNTH_KEY "sluice.synthetic"

typedef struct {
    const char *like; /* one of synth_name() */
    int layers;       /* keep this many of the trunk's first layers, and the draft block; 0 for all */
    int fold;         /* later layers share the expert bytes of the first `fold` MoE layers; 0 for none */
    int threads;      /* 0 for one on each CPU */
    uint64_t seed;

    /* Optional. Counts bytes; called on the calling thread, last with done == total. False cancels. */
    bool (*progress)(void *user, uint64_t done, uint64_t total);
    void *user;
} synth_options;

/* The models that can be imitated, from index 0; NULL past the last. */
const char *synth_name(int index);

/* Creates or replaces the file. After a failure, `path` is as it was and nothing is left beside it. */
sluice_status synth_write(const synth_options *options, const char *path, sluice_error *err);

#endif
