/* synth.c - the public face of model/synth/synth.h. */
#include "diagnose/synth/synth.h"

#include <limits.h>

#include "engine/sized.h"

const char *sluice_synth_name(size_t index) {
    return index <= INT_MAX ? synth_name((int)index) : NULL;
}

sluice_status sluice_synth(const char *path, const sluice_synth_options *options, sluice_error *err) {
    sluice_synth_options o;
    TRY(READ_SIZED(sluice_synth_options, &o, options, err));
    if (!path || !o.like) return FAIL(err, SLUICE_E_ARGUMENT, "a path and a model to imitate are needed");
    const synth_options ours = {.like = o.like,
                                .layers = o.layers,
                                .fold = o.fold,
                                .threads = o.threads,
                                .seed = o.seed,
                                .progress = o.on_progress,
                                .user = o.user};
    return synth_write(&ours, path, err);
}
