/* model.h - a loaded model on one backend: weights, caches, and steps over them.
 *
 * It holds numbered sequences and numbered cache pages, and decides nothing about them: the caller
 * says which pages a sequence uses and which position comes next. All memory is allocated at open.
 * One thread at a time. */
#ifndef SLUICE_MODEL_MODEL_H
#define SLUICE_MODEL_MODEL_H

#include "models/plan.h"

typedef struct model model;

/* Callbacks run on the model's thread, and may be NULL. */
typedef struct {
    sluice_progress *progress; /* bytes loaded; only while opening */
    void (*log)(void *user, const char *line);
    void *user;
    bool trace;  /* log each stage of each step */
    bool verify; /* compare weights with the file before they are used */
} model_hooks;

/* `source` and `be` must outlive the model, and `be` serves no other. `hooks` may be NULL. */
sluice_status model_open(model **out, const model_source *source, const model_plan *plan, backend *be,
                         const model_hooks *hooks, sluice_error *err);
void model_close(model *m);

/* For its counters, and for what it does between steps. NULL if the experts are resident. */
expert_store *model_store(const model *m);

/* ---- Steps */

typedef struct {
    int sequence;
    int start;             /* 0 begins the sequence anew; otherwise the number of tokens that it holds */
    const int32_t *tokens; /* valid ids */
    /* [1 + drafts]: how to draw a token after each of the last so many; NULL to draw none. The model sets
     * `adjustments` to the sequence's own. */
    const sample_request *sampling;
    int count;  /* of `tokens` */
    int drafts; /* the last so many can be taken back. Decode only, and in at most MAX_DRAFTING segments. */

    /* Results. After a fault the sequence's state, and its pages from `start` on, are unusable, unless
     * it had drafts and keeps nothing. Other sequences are unharmed. */
    int32_t drawn[1 + MAX_DRAFTS]; /* after a draft, perhaps a SAMPLE_ value */
    sluice_status status;          /* SLUICE_OK, or what model_segment_error() describes */
    int32_t faults;

    /* For model_settle(). */
    int kept;     /* of `tokens`. The step sets it to all; with drafts, the caller may lower it. */
    int32_t next; /* the token that follows those */
} model_segment;

typedef struct {
    bool decode; /* at most DECODE_ROWS rows; otherwise at most limits.step_rows */
    int segments;
    model_segment *segment; /* of distinct sequences, whose pages are mapped */
    /* For benchmarks: [trunk layers][rows][experts_used] picks that replace the router's, or NULL.
     * Entries of dense layers are ignored. */
    const int32_t *forced_picks;
    bool device_only; /* the CPU computes no expert, so the bits repeat */

    /* A step of more than DECODE_ROWS rows pauses after `pause_after` layers, unless that is 0. Passing the
     * same batch again goes on from there. In between, only decode steps of other sequences may run, and they
     * must set `interlude`. */
    int pause_after;
    int done_layers; /* a result, and 0 at first */
    bool paused;     /* a result */
    bool interlude;
} model_batch;

/* Runs the batch and waits for it. An error means that no segment's state can be used. */
sluice_status model_step(model *m, model_batch *batch, sluice_error *err);

/* Describes a segment whose status is not SLUICE_OK, and returns that status. */
sluice_status model_segment_error(const model_segment *segment, sluice_error *err);

/* Raw logits, [count][vocab], for rows of the latest step; its rows are its segments' tokens in order.
 * The store must not have been filled or measured since. */
sluice_status model_logits(model *m, int first_row, int count, float *logits, sluice_error *err);

/* Draws again for a row of the latest decode step, under the adjustments as they are now. */
sluice_status model_redraw(model *m, int row, int32_t *token, sluice_error *err);

/* Sets `count` of a sequence's sampling adjustments, from token `first` on. They start as no change. */
void model_adjust(model *m, int sequence, int32_t first, int count, const token_adjustment *adjustments);

/* ---- Drafts. The draft block's row for a position joins the trunk's result there with the next token, and
 * guesses the token after that. A wrong guess costs only time. */

bool model_can_draft(const model *m);

/* Follows a step at once, though after model_logits() and model_redraw(). Takes back the tokens that were
 * not kept, and puts the others in the draft block's cache. Does nothing if the model cannot draft. */
sluice_status model_settle(model *m, const model_batch *batch, sluice_error *err);

typedef struct {
    int sequence;
    int position, row; /* of its last kept token: in the sequence, and in the decode step just settled */
    int32_t token;     /* in: the latest that is known or guessed. Out: a guess at the next, or negative. */
    sample_request sampling;
} model_guess;

typedef struct {
    int round; /* 0, 1 and so on, with the same guesses; the page of `position + round` must be mapped */
    int count; /* at most MAX_DRAFTING */
    model_guess *guess;
    const int32_t *forced_picks; /* for benchmarks: [count][experts_used], or NULL */
} model_drafts;

/* Runs one round, which is then the latest step. An error leaves the sequences usable. */
sluice_status model_draft(model *m, model_drafts *drafts, sluice_error *err);

/* ---- Sequence memory. A sequence of n tokens is its state after n tokens and its first
 * ceil(n / PAGE_TOKENS) pages. Pages may be shared as long as no step writes positions in them. */

/* Positions from index * PAGE_TOKENS on of `sequence` now lie in `page`. */
void model_map_page(model *m, int sequence, int index, int32_t page);
void model_copy_page(model *m, int32_t to, int32_t from);

/* Saved forms are plain bytes, which suit any model with the same weights and `limits.exact`. */
uint64_t model_page_bytes(const model *m);
uint64_t model_state_bytes(const model *m); /* 0 for a model with no recurrent state */
sluice_status model_save_page(model *m, int32_t page, void *host, sluice_error *err);
sluice_status model_load_page(model *m, int32_t page, const void *host, sluice_error *err);
sluice_status model_save_state(model *m, int sequence, void *host, sluice_error *err);
sluice_status model_load_state(model *m, int sequence, const void *host, sluice_error *err);

/* ---- Profiling */

/* One kind of work, summed over the layers and over the steps that were profiled. */
typedef struct {
    const char *name;
    double seconds; /* on the device's clock, until the next stage began */
    double bytes;   /* of weights, caches and state that it had to read or write */
    double flops;
} model_stage;

enum { MODEL_STAGES = 24 };

/* Turning it on clears the totals. It costs a step well under 1%, and nothing when off. */
void model_profile(model *m, bool on);

/* The stages that ran, in the order of the forward pass. Returns their number. */
int model_stages(const model *m, model_stage stages[MODEL_STAGES]);

#endif
