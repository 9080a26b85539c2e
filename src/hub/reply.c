#include "hub/reply.h"

#include <ctype.h>
#include <strings.h>

enum { MAX_DIGITS = 18 }; /* that always fit */

/* What follows the first `mark`; empty if there is none. */
static span after(span text, const char *mark) {
    const size_t at = span_find(text, mark);
    return span_after(text, at < text.size ? at + strlen(mark) : at);
}

static span before(span text, const char *mark) {
    return (span){text.data, span_find(text, mark)};
}

static bool is_word(span text, const char *word) {
    return text.size == strlen(word) && strncasecmp(text.data, word, text.size) == 0;
}

/* The number that opens `text`, or -1. */
static int64_t number(span text) {
    int64_t value = 0;
    size_t digits = 0;
    for (; digits < text.size && isdigit((unsigned char)text.data[digits]); digits++) {
        if (digits == MAX_DIGITS) return -1;
        value = 10 * value + (text.data[digits] - '0');
    }
    return digits ? value : -1;
}

static void set_text(buffer *out, span text) {
    buffer_truncate(out, 0);
    buffer_append(out, text);
}

static void set_printable(buffer *out, span text) {
    set_text(out, text);
    for (size_t i = 0; i < out->size; i++)
        if (!isprint((unsigned char)out->data[i])) out->data[i] = '?';
}

/* <URL>; rel="prev", <URL>; rel="next" */
static void read_links(http_reply *reply, span links) {
    while ((links = after(links, "<")).size > 0) {
        const span relation = after(before(after(links, ">"), "<"), "rel=");
        if (span_find(before(relation, ";"), "next") < before(relation, ";").size)
            set_text(&reply->next_page, before(links, ">"));
    }
}

void reply_read_header(http_reply *reply, span line) {
    const span name = before(line, ":"), value = span_trim(after(line, ":"));
    if (is_word(before(line, "/"), "HTTP")) {
        reply_clear(reply);
        reply->status = (int)(number(after(line, " ")) % 1000);
    } else if (is_word(name, "Content-Length")) {
        reply->length = number(value);
    } else if (is_word(name, "Content-Range")) { /* bytes FIRST-LAST/TOTAL */
        reply->range_start = number(after(value, " "));
        reply->range_total = number(after(value, "/"));
    } else if (is_word(name, "Retry-After") && reply->wait_seconds < 0) {
        reply->wait_seconds = number(value);
    } else if (is_word(name, "RateLimit") && number(after(value, "r=")) == 0) { /* "api";r=LEFT;t=SECONDS */
        reply->wait_seconds = number(after(value, "t="));
    } else if (is_word(name, "Location")) {
        set_text(&reply->location, value);
    } else if (is_word(name, "Link")) {
        read_links(reply, value);
    } else if (is_word(name, "X-Error-Code")) {
        set_printable(&reply->error_code, value);
    } else if (is_word(name, "X-Error-Message")) {
        set_printable(&reply->error_message, value);
    }
}

void reply_clear(http_reply *reply) {
    buffer_free(&reply->location);
    buffer_free(&reply->next_page);
    buffer_free(&reply->error_code);
    buffer_free(&reply->error_message);
    *reply = (http_reply){.length = -1, .range_start = -1, .range_total = -1, .wait_seconds = -1};
}
