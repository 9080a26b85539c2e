#include "base/arith.h"
#include "base/emit.h"
#include "base/utf8.h"
#include "server/base64.h"
#include "server/reader.h"

static const char BASE64[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=";

/* No word is this long, and no encoded picture or ciphertext is much shorter. */
enum { MIN_ENCODED_BYTES = 200 };

static bool begins(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* ---- Notes */

static void remark_note(body_reader *r, const char *type) {
    remark(r, "gave the model a note in place of content of type %s", safe_name_of(span_of(type)).text);
}

static bool is_encoded(json_object *value) {
    const span text = json_text(value);
    if (!text.data) return false;
    if (begins(text.data, "data:") && strstr(text.data, ";base64,")) return true;
    return text.size >= MIN_ENCODED_BYTES && strspn(text.data, BASE64) == text.size;
}

/* Ids and seals mean nothing to the model, and a client may strip them between turns. */
static bool is_opaque(json_object *object, const char *key) {
    static const char *const keys[] = {"id",        "call_id",     "tool_use_id",
                                       "signature", "fingerprint", "cache_control"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (strcmp(key, keys[i]) == 0) return true;
    return begins(key, "encrypted_") || (type_is(object, "base64") && strcmp(key, "data") == 0);
}

static void write_legible(buffer *out, json_object *value) {
    const char *separator = "";
    if (json_object_is_type(value, json_type_object)) {
        buffer_append_byte(out, '{');
        json_object_iter member;
        json_object_object_foreachC(value, member) {
            if (!member.val || is_opaque(value, member.key)) continue;
            buffer_append_string(out, separator);
            emit(out, "%s: ", member.key);
            write_legible(out, member.val);
            separator = ", ";
        }
        buffer_append_byte(out, '}');
    } else if (json_object_is_type(value, json_type_array)) {
        buffer_append_byte(out, '[');
        for (size_t i = 0; i < json_length(value); i++) {
            buffer_append_string(out, i ? ", " : "");
            write_legible(out, json_object_array_get_idx(value, i));
        }
        buffer_append_byte(out, ']');
    } else if (is_encoded(value)) {
        emit(out, "'(data that you cannot read)'");
    } else {
        json_write(out, value);
    }
}

void content_add_note(body_reader *r, json_object *item) {
    buffer *note = conversation_open_paragraph(r);
    if (!note) return;
    write_legible(note, item);
    remark_note(r, type_of(item));
    fields_skip_rest(r);
}

void content_add_outcome(body_reader *r, json_object *result) {
    if (json_object_get_boolean(field_value(r, result, "is_error")) ||
        field_is(r, result, "status", "failed"))
        conversation_add_paragraph(r, "[The tool call failed.]");
    else if (field_is(r, result, "status", "running"))
        conversation_add_paragraph(r, "[The tool call is still running.]");
}

/* ---- Documents */

static bool is_text_type(const char *media_type) {
    return begins(media_type, "text/") || begins(media_type, "application/json") ||
           begins(media_type, "application/xml");
}

void content_add_heading(body_reader *r, const char *kind, span title, span detail) {
    buffer *heading = conversation_open_paragraph(r);
    if (!heading) return;
    buffer_append_byte(heading, '[');
    buffer_append_string(heading, kind);
    buffer_append_string(heading, title.size ? ": " : "");
    buffer_append(heading, title);
    buffer_append_string(heading, detail.size ? "; " : "");
    buffer_append(heading, detail);
    buffer_append_byte(heading, ']');
}

/* `data` is a data URL, or bare base64 whose `media_type` may be NULL. False unless it holds plain text. */
static bool add_encoded_text(body_reader *r, span name, span data, const char *media_type) {
    data_url url;
    if (data_url_parse(data, &url)) {
        if (!url.base64) return false;
        media_type = url.media_type.data;
        data = url.payload;
    }
    if (!data.data || data.size == 0 || (media_type && !is_text_type(media_type))) return false;
    buffer decoded = {0};
    const bool whole = base64_decode(&decoded, data);
    const span text = buffer_span(&decoded);
    const bool plain = whole && utf8_valid_size(text) == text.size && strlen(text.data) == text.size &&
                       !begins(text.data, "%PDF-");
    if (decoded.failed) refuse_memory(r->why);
    if (plain) {
        content_add_heading(r, "File", name, (span){0});
        conversation_add_paragraph(r, text.data);
    }
    buffer_free(&decoded);
    return plain;
}

/* Each of these is false if the part is not text. */

static bool add_file(body_reader *r, json_object *file) {
    return add_encoded_text(r, field_replayed(r, file, "filename"), field_replayed(r, file, "file_data"),
                            NULL);
}

static bool add_document(body_reader *r, json_object *document) {
    json_object *source = field_value(r, document, "source");
    const span title = field_replayed(r, document, "title"),
               media_type = field_replayed(r, source, "media_type");
    if (type_is(source, "base64"))
        return add_encoded_text(r, title, field_replayed(r, source, "data"), media_type.data);
    if (!type_is(source, "text") && !type_is(source, "content")) return false;
    content_add_heading(r, "Document", title, field_replayed(r, document, "context"));
    content_add(r, source, type_is(source, "text") ? "data" : "content", content_add_part);
    return true;
}

static bool add_textual(body_reader *r, json_object *part) {
    static const char *const plain[] = {"text", "input_text", "output_text", "summary_text",
                                        "reasoning_text"};
    bool is_plain = json_member(part, "text") && json_object_object_length(part) == 1;
    for (size_t i = 0; i < COUNT_OF(plain); i++) is_plain |= type_is(part, plain[i]);
    if (is_plain || type_is(part, "refusal")) {
        content_add(r, part, is_plain ? "text" : "refusal", content_add_part);
        return true;
    }
    if (type_is(part, "search_result")) {
        content_add_heading(r, "Search result", field_replayed(r, part, "title"),
                            field_replayed(r, part, "source"));
        content_add(r, part, "content", content_add_part);
        return true;
    }
    if (type_is(part, "document")) return add_document(r, part);
    if (type_is(part, "input_file")) return add_file(r, part);
    return type_is(part, "file") && add_file(r, field_value(r, part, "file"));
}

/* ---- Parts */

static bool has_word(const char *type, const char *word) {
    for (const char *at = strstr(type, word); at; at = strstr(at + 1, word))
        if (at == type || at[-1] == '_') return true;
    return false;
}

/* By a word in the type, since each API has several spellings. NULL if it is none of these. */
static const char *media_note(const char *type) {
    static const char image[] = "[An image was here. You cannot see images.]",
                      file[] =
                          "[A file was here. You can read only plain text, and it was not sent as that.]";
    static const struct {
        const char *word, *note;
    } kinds[] = {{"image", image},
                 {"screenshot", image},
                 {"audio", "[Audio was here. You cannot hear audio.]"},
                 {"video", "[A video was here. You cannot see videos.]"},
                 {"document", file},
                 {"file", file},
                 {"encrypted", "[Encrypted text was here. You cannot read it.]"}};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (has_word(type, kinds[i].word)) return kinds[i].note;
    return NULL;
}

/* Some clients attach an image as they would any other file. */
static bool is_image(json_object *part) {
    const char *type = type_of(part);
    json_object *file = type_is(part, "file") ? json_member(part, "file") : part;
    const span data = json_text(json_member(file, "file_data"));
    return has_word(type, "image") || has_word(type, "screenshot") ||
           (data.data && begins(data.data, "data:image/"));
}

void content_add_media(body_reader *r, const char *type) {
    conversation_mark_unreadable(r, type);
    conversation_add_paragraph(r, media_note(type));
    remark_note(r, type);
}

void content_add_part(body_reader *r, json_object *part) {
    const char *type = type_of(part);
    if (!part || add_textual(r, part)) return;
    if (json_object_is_type(part, json_type_string)) {
        conversation_add_text(r, json_text(part));
    } else if (images_are_seen(r) && is_image(part)) {
        images_add(r, part);
    } else if (media_note(type)) {
        content_add_media(r, type);
    } else if (*type) {
        conversation_mark_unreadable(r, type);
        content_add_note(r, part);
    } else { /* no part at all, but data that a tool returned */
        buffer *paragraph = conversation_open_paragraph(r);
        if (paragraph) json_write(paragraph, part);
    }
    fields_skip_rest(r);
}

void content_add(body_reader *r, json_object *object, const char *key, field_visitor *visit) {
    json_object *content = field_value(r, object, key);
    const turn *last = conversation_last(r);
    if (json_object_is_type(content, json_type_array))
        field_each_value(r, object, key, visit);
    else if (json_object_is_type(content, json_type_string))
        conversation_add_text(r, json_text(content));
    else if (content && last && (last->role == SLUICE_ROLE_TOOL || last->role == SLUICE_ROLE_ASSISTANT))
        content_add_part(r, content);
    else if (content)
        refuse_field(r, key, "must be a string or an array");
}
