/* wait.h - sleeping, and waiting for a condition variable, by the clock of clock_seconds(). Any thread. */
#ifndef SLUICE_SERVER_WAIT_H
#define SLUICE_SERVER_WAIT_H

#include <pthread.h>
#include <stdbool.h>

#include "base/clock.h"

static inline struct timespec timespec_of(double seconds) {
    const time_t whole = (time_t)seconds;
    return (struct timespec){whole, (long)((seconds - (double)whole) * 1e9)};
}

static inline void sleep_seconds(double seconds) {
    const struct timespec duration = timespec_of(seconds);
    nanosleep(&duration, NULL);
}

static inline void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

/* False once `deadline` has passed. */
static inline bool condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, double deadline) {
    const struct timespec until = timespec_of(deadline);
    return pthread_cond_timedwait(condition, lock, &until) == 0;
}

#endif
