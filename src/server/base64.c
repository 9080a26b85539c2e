#include "server/base64.h"

#include <strings.h>

enum { INVALID = 64, SKIPPED, PADDING };

static void fill_digits(uint8_t digits[256]) {
    static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    memset(digits, INVALID, 256);
    for (uint8_t i = 0; i < 64; i++) digits[(uint8_t)alphabet[i]] = i;
    digits['-'] = digits['+'];
    digits['_'] = digits['/'];
    digits['\r'] = digits['\n'] = SKIPPED;
    digits['='] = PADDING;
}

bool base64_decode(buffer *out, span text) {
    uint8_t digits[256];
    fill_digits(digits);
    char block[4096];
    size_t filled = 0;
    uint32_t bits = 0, held = 0;
    for (size_t i = 0; i < text.size; i++) {
        const uint8_t digit = digits[(uint8_t)text.data[i]];
        if (digit == INVALID) return false;
        if (digit == PADDING) held = 0; /* more may follow, if a file was encoded in parts */
        if (digit > INVALID) continue;
        bits = bits << 6 | digit;
        held += 6;
        if (held < 8) continue;
        held -= 8;
        block[filled++] = (char)(bits >> held & 0xff);
        if (filled < sizeof block) continue;
        buffer_append(out, (span){block, filled});
        filled = 0;
    }
    buffer_append(out, (span){block, filled});
    return true;
}

bool data_url_parse(span text, data_url *url) {
    static const char scheme[] = "data:", mark[] = ";base64";
    const size_t start = sizeof scheme - 1, mark_size = sizeof mark - 1;
    if (text.size < start || strncasecmp(text.data, scheme, start) != 0) return false;
    const size_t comma = span_find(text, ",");
    if (comma == text.size) return false;
    *url = (data_url){.media_type = {text.data + start, comma - start},
                      .payload = span_after(text, comma + 1),
                      .base64 = comma >= start + mark_size &&
                                strncasecmp(text.data + comma - mark_size, mark, mark_size) == 0};
    return true;
}
