/* utf8.h - checking, reading and writing UTF-8. Valid means what Unicode means: shortest form, no
 * surrogates, nothing past U+10FFFF. Any thread; a utf8_stream belongs to one. */
#ifndef SLUICE_BASE_UTF8_H
#define SLUICE_BASE_UTF8_H

#include <stdint.h>

#include "base/buffer.h"

enum { UTF8_REPLACEMENT = 0xfffd };

/* The length of the longest valid prefix: text.size if all of it is valid. */
size_t utf8_valid_size(span text);

/* SLUICE_E_ARGUMENT with the offset of the first bad byte, if there is one. */
sluice_status utf8_check(span text, sluice_error *err);

/* The character at `*offset`, which moves past it. An invalid sequence reads as UTF8_REPLACEMENT. */
uint32_t utf8_next(span text, size_t *offset);

void utf8_append(buffer *out, uint32_t character);

static inline bool utf8_is_control(uint32_t character) {
    return character < 0x20 || (character >= 0x7f && character < 0xa0);
}

/* The start of an untrusted text, fit to quote in a message: whole characters, with ? for a control character
 * and U+FFFD for what is invalid, and "..." if there was more. */
typedef struct {
    char text[80];
} utf8_excerpt;

utf8_excerpt utf8_excerpt_of(span text);

/* Turns bytes that arrive in arbitrary chunks into valid text. Starts as {0}; setting it to {0} again
 * drops the unfinished character that it may hold. The result does not depend on where chunks split. */
typedef struct {
    char held[4];
    size_t held_size;
} utf8_stream;

/* Appends each character that `bytes` completes, and U+FFFD for each invalid sequence. */
void utf8_stream_push(utf8_stream *stream, span bytes, buffer *out);

/* Ends the text: an unfinished character becomes U+FFFD. */
void utf8_stream_flush(utf8_stream *stream, buffer *out);

#endif
