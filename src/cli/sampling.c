#include "cli/sampling.h"

#include <math.h>
#include <sys/random.h>
#include <time.h>

sluice_sampling sampling_unset(void) {
    uint32_t seed; /* short, since a user may want to type it again */
    if (getrandom(&seed, sizeof seed, GRND_NONBLOCK) != sizeof seed) seed = (uint32_t)time(NULL);
    return (sluice_sampling){.temperature = NAN,
                             .top_k = -1,
                             .top_p = NAN,
                             .min_p = NAN,
                             .repeat_penalty = NAN,
                             .presence_penalty = NAN,
                             .frequency_penalty = NAN,
                             .seed = seed};
}

static void override(float *value, float given) {
    if (!isnan(given)) *value = given;
}

sluice_sampling sampling_resolve(const sluice_sampling *given, const sluice_model *model) {
    sluice_sampling s = {.size = sizeof s};
    sluice_model_sampling(model, &s);
    if (given->top_k >= 0) s.top_k = given->top_k;
    override(&s.temperature, given->temperature);
    override(&s.top_p, given->top_p);
    override(&s.min_p, given->min_p);
    override(&s.repeat_penalty, given->repeat_penalty);
    override(&s.presence_penalty, given->presence_penalty);
    override(&s.frequency_penalty, given->frequency_penalty);
    s.seed = given->seed;
    return s;
}
