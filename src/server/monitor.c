#include "server/monitor.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"

/* However many look, surveys are this far apart. */
#define SURVEY_SECONDS 0.25

struct monitor {
    size_t experts;
    atomic_bool ordered;

    pthread_mutex_t lock;
    bool has_survey;
    tallies shown_work;
    uint8_t *shown_tiers;

    /* The engine's thread's. */
    tallies work;
    uint8_t *tiers;
    double fresh_until;

    uint8_t room[]; /* for both sets of tiers */
};

sluice_status monitor_open(monitor **out, const sluice_model_info *model, sluice_error *err) {
    const size_t experts = (size_t)model->expert_layers * model->experts;
    monitor *m = *out = calloc(1, sizeof *m + 2 * experts);
    if (!m) return FAIL(err, SLUICE_E_MEMORY, "no memory for the server");
    pthread_mutex_init(&m->lock, NULL);
    m->experts = experts;
    m->tiers = m->room;
    m->shown_tiers = m->room + experts;
    return SLUICE_OK;
}

void monitor_close(monitor *m) {
    if (!m) return;
    pthread_mutex_destroy(&m->lock);
    free(m);
}

/* The end of one prompt can ride in a step that decodes for others, where it costs next to nothing. */
void monitor_count_step(monitor *m, int read_tokens, int drawn_tokens, double seconds) {
    if (read_tokens == 0 && drawn_tokens == 0) return;
    m->work.prefill.tokens += read_tokens;
    m->work.decode.tokens += drawn_tokens;
    (drawn_tokens ? &m->work.decode : &m->work.prefill)->seconds += seconds;
}

void monitor_survey(monitor *m, sluice_engine *engine) {
    if (!atomic_load(&m->ordered) || clock_seconds() < m->fresh_until) return;
    atomic_store(&m->ordered, false);
    if (sluice_engine_tiers(engine, m->tiers, m->experts, NULL) != SLUICE_OK) return;
    m->fresh_until = clock_seconds() + SURVEY_SECONDS;

    pthread_mutex_lock(&m->lock);
    m->has_survey = true;
    m->shown_work = m->work;
    memcpy(m->shown_tiers, m->tiers, m->experts);
    pthread_mutex_unlock(&m->lock);
}

bool monitor_look(monitor *m, tallies *work, buffer *tiers) {
    pthread_mutex_lock(&m->lock);
    const bool has_survey = m->has_survey;
    if (has_survey) {
        *work = m->shown_work;
        buffer_append(tiers, (span){(const char *)m->shown_tiers, m->experts});
    }
    pthread_mutex_unlock(&m->lock);
    atomic_store(&m->ordered, true);
    return has_survey;
}
