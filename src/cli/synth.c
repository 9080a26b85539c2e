/* synth.c - writes a model with random weights. */
#include <string.h>

#include "cli/console.h"
#include "cli/session.h"

enum { MAX_NAMES = 15, MOST_LAYERS = 1024 };

static int synth_main(char **arguments) {
    const char *names[MAX_NAMES + 1] = {NULL}, *path = NULL;
    char like_help[256] = "";
    for (size_t i = 0; i < MAX_NAMES && (names[i] = sluice_synth_name(i)) != NULL; i++) {
        if (i > 0) strncat(like_help, ", ", sizeof like_help - strlen(like_help) - 1);
        strncat(like_help, names[i], sizeof like_help - strlen(like_help) - 1);
    }

    int like = 0;
    sluice_synth_options synth = {.size = sizeof synth, .on_progress = progress_update};
    const option options[] = {
        {OPTION_OF(0, "like", "NAME", like_help, parse_choice, &like), .choices = names, .required = true},
        REQUIRED_OPTION(0, "out", "FILE", &path, "the GGUF file to write"),
        INT_OPTION(0, "layers", &synth.layers, 1, MOST_LAYERS, "keep only the first N layers"),
        INT_OPTION(0, "fold", &synth.fold, 1, MOST_LAYERS,
                   "store the experts of N layers, which the rest share"),
        SEED_OPTION(&synth.seed, "the same seed gives the same file; by default, 0"),
        THREADS_OPTION(&synth.threads),
        {0}};
    int status;
    if (!parse_options(&synth_command, options, arguments, &status)) return status;

    sluice_error err;
    synth.like = names[like];
    progress_begin("writing", PROGRESS_BYTES);
    const bool ok =
        check_output_spares_model(path, true, &err) && sluice_synth(path, &synth, &err) == SLUICE_OK;
    return conclude(ok, &err);
}

const command synth_command = {
    .name = "synth",
    .summary = "Write random weights in the tensor table of a real model, or a tiny one",
    .synopsis = "--like NAME --out FILE [OPTIONS]",
    .details = "The file costs as much to run as the model that it imitates, and its words are noise.",
    .main = synth_main};
