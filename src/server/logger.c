#include "server/logger.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/buffer.h"
#include "base/worker_thread.h"
#include "server/wait.h"

enum { BUFFER_BYTES = 128 << 10, LINE_BYTES = 1024, REMEMBERED_LINES = 1000, CLOSE_MS = 500 };

/* A caller waits this long for its line to be written, so that the line precedes the reply that it is about,
 * and survives a crash. After one wait in vain, nobody waits for a while. */
#define WRITE_SECONDS 0.02
#define NO_WAIT_SECONDS 10.0

struct logger {
    int fd;
    worker_thread *writer;

    pthread_mutex_t lock;
    pthread_cond_t filled, flushed;
    bool closing;
    size_t size, dropped;
    uint64_t accepted_bytes, written_bytes; /* since the start */
    double no_wait_until;
    uint64_t remembered[REMEMBERED_LINES]; /* hashes */
    size_t remembered_count;
    char waiting[BUFFER_BYTES];

    char writing[BUFFER_BYTES]; /* the writer's */
};

/* A log that fails has nowhere to say so. */
static void write_all(int fd, span text) {
    while (text.size > 0) {
        const ssize_t written = write(fd, text.data, text.size);
        if (written >= 0)
            text = span_after(text, written);
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR)
            return;
    }
}

static void write_until_closed(void *context) {
    logger *log = context;
    pthread_mutex_lock(&log->lock);
    while (log->size > 0 || !log->closing) {
        if (log->size == 0) {
            pthread_cond_wait(&log->filled, &log->lock);
            continue;
        }
        const size_t size = log->size, dropped = log->dropped;
        memcpy(log->writing, log->waiting, size);
        log->size = log->dropped = 0;
        pthread_mutex_unlock(&log->lock);

        write_all(log->fd, (span){log->writing, size});
        if (dropped > 0) {
            snprintf(log->writing, LINE_BYTES,
                     "sluice: %zu lines were dropped, because the log was not read in time\n", dropped);
            write_all(log->fd, span_of(log->writing));
        }
        pthread_mutex_lock(&log->lock);
        log->written_bytes += size;
        pthread_cond_broadcast(&log->flushed);
    }
    pthread_mutex_unlock(&log->lock);
}

static void logger_free(logger *log) {
    pthread_cond_destroy(&log->filled);
    pthread_cond_destroy(&log->flushed);
    pthread_mutex_destroy(&log->lock);
    free(log);
}

sluice_status logger_open(logger **out, int fd, sluice_error *err) {
    logger *log = calloc(1, sizeof *log);
    if (!log) return FAIL(err, SLUICE_E_MEMORY, "no memory for the log");
    log->fd = fd;
    pthread_mutex_init(&log->lock, NULL);
    pthread_cond_init(&log->filled, NULL);
    condition_init(&log->flushed);
    const sluice_status status = worker_thread_open(&log->writer, write_until_closed, log, err);
    if (status != SLUICE_OK) {
        logger_free(log);
        return status;
    }
    worker_thread_start(log->writer);
    *out = log;
    return SLUICE_OK;
}

void logger_close(logger *log) {
    if (!log) return;
    pthread_mutex_lock(&log->lock);
    log->closing = true;
    pthread_cond_signal(&log->filled);
    pthread_mutex_unlock(&log->lock);
    /* Nothing ends a blocked write, so that thread keeps its memory until the process exits. */
    if (!worker_thread_wait(log->writer, CLOSE_MS)) return;
    worker_thread_close(log->writer);
    logger_free(log);
}

/* With the lock held. */
static void await_written(logger *log, uint64_t bytes) {
    const double deadline = clock_seconds() + WRITE_SECONDS;
    while (log->written_bytes < bytes && clock_seconds() > log->no_wait_until)
        if (!condition_wait_until(&log->flushed, &log->lock, deadline))
            log->no_wait_until = clock_seconds() + NO_WAIT_SECONDS;
}

void logger_write(logger *log, const char *text) {
    const span line = span_of(text);
    pthread_mutex_lock(&log->lock);
    if (line.size > BUFFER_BYTES - log->size) {
        log->dropped++;
    } else {
        memcpy(log->waiting + log->size, line.data, line.size);
        log->size += line.size;
        log->accepted_bytes += line.size;
        pthread_cond_signal(&log->filled);
        await_written(log, log->accepted_bytes);
    }
    pthread_mutex_unlock(&log->lock);
}

void logger_say(logger *log, const char *format, ...) {
    char message[LINE_BYTES], line[LINE_BYTES + 16];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    snprintf(line, sizeof line, "sluice: %s\n", message);
    logger_write(log, line);
}

void logger_say_once(logger *log, const char *line) {
    const uint64_t hash = XXH3_64bits(line, strlen(line));
    bool known = false;
    pthread_mutex_lock(&log->lock);
    for (size_t i = 0; i < REMEMBERED_LINES; i++) known |= log->remembered[i] == hash;
    if (!known) log->remembered[log->remembered_count++ % REMEMBERED_LINES] = hash;
    pthread_mutex_unlock(&log->lock);
    if (!known) logger_say(log, "%s", line);
}
