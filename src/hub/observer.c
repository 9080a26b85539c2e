#include "hub/observer.h"

#include <stdio.h>

#include "base/arith.h"
#include "base/clock.h"

enum { NAP_NANOSECONDS = 50 * 1000 * 1000 };

sluice_status observer_wait(const hub_observer *observer, double seconds, sluice_error *err) {
    const double until = clock_seconds() + seconds;
    while (!observer->interrupted()) {
        if (clock_seconds() >= until) return SLUICE_OK;
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    }
    return CANCELLED(err);
}

size_text describe_size(uint64_t bytes) {
    size_text size;
    const bool large = bytes >= GIB;
    snprintf(size.text, sizeof size.text, "%.1f %s", (double)bytes / (double)(large ? GIB : MIB),
             large ? "GiB" : "MiB");
    return size;
}
