/* Which tokens may come next. With the default options the answer is always "any", so that the model's
 * own distribution is untouched. A forced call is held to GLM's tags and to a known name; its keys and
 * values are the model's own. */
#include <stdlib.h>

#include "text/reply_state.h"

enum { MAX_FIXED_IDS = TAG_OTHER + TOKENIZER_MAX_STOPS };

static bool forces_call(const reply_options *options) {
    return options->tool_choice == REPLY_TOOLS_REQUIRED || options->tool_choice == REPLY_TOOLS_NAMED;
}

static sluice_status require_tag(const reply *r, reply_tag tag, sluice_error *err) {
    if (r->tags[tag] != TOKEN_NONE) return SLUICE_OK;
    return FAIL(err, SLUICE_E_UNSUPPORTED,
                "the request needs the token %s, which this model's vocabulary lacks",
                reply_tag_spelling(tag));
}

static int32_t token_at(const token_list *name, size_t depth) {
    return depth < name->count ? name->ids[depth] : TOKEN_NONE;
}

static int compare_names(const void *a, const void *b) {
    size_t depth = 0;
    while (token_at(a, depth) == token_at(b, depth) && token_at(a, depth) != TOKEN_NONE) depth++;
    return token_at(a, depth) - token_at(b, depth);
}

static sluice_status encode_callable(reply *r, const reply_options *options, sluice_error *err) {
    if (options->start == REPLY_START_RAW || r->tools.count == 0)
        return FAIL(err, SLUICE_E_ARGUMENT, "tool_choice asks for a call, but no tools are defined");
    const bool named = options->tool_choice == REPLY_TOOLS_NAMED;
    const span name = span_of(options->tool_name);
    if (named && !(name.size && tool_find(&r->tools, name.data)))
        return FAIL(err, SLUICE_E_ARGUMENT, "tool_choice names \"%s\", which is not among the %zu tools",
                    utf8_excerpt_of(name).text, r->tools.count);
    for (int tag = TAG_CALL; tag <= TAG_OBSERVATION; tag++) TRY(require_tag(r, (reply_tag)tag, err));

    const size_t count = named ? 1 : r->tools.count;
    r->callable = calloc(count, sizeof *r->callable);
    if (!r->callable) return FAIL(err, SLUICE_E_MEMORY, "out of memory for %zu tools", count);
    r->callable_count = count;
    for (size_t i = 0; i < count; i++)
        TRY(tokenizer_encode(r->tok, named ? name : tool_name(tool_at(&r->tools, i)), TOKENIZE_PLAIN,
                             &r->callable[i], err));
    qsort(r->callable, count, sizeof *r->callable, compare_names);
    return SLUICE_OK;
}

sluice_status reply_prepare_constraint(reply *r, const reply_options *options, sluice_error *err) {
    if (options->start == REPLY_START_REASONING) TRY(require_tag(r, TAG_THINK_END, err));
    if (forces_call(options)) TRY(encode_callable(r, options, err));
    r->listed = calloc(MAX_FIXED_IDS + r->callable_count, sizeof *r->listed);
    if (!r->listed) return FAIL(err, SLUICE_E_MEMORY, "out of memory for a reply");
    return SLUICE_OK;
}

/* Sets of tokens: a bit for each tag, and one for all the stop tokens. */
#define BIT(tag) (1u << (tag))
#define STOPS BIT(TAG_OTHER)
#define ALL_TAGS (BIT(TAG_OTHER) - 1)

static int compare_ids(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* A constraint on `set`, and on the first `count` ids already in r->listed. */
static token_constraint constrain(reply *r, token_rule rule, unsigned set, size_t count) {
    for (int tag = 0; tag < TAG_OTHER; tag++)
        if ((set & BIT(tag)) && r->tags[tag] != TOKEN_NONE) r->listed[count++] = r->tags[tag];
    if (set & STOPS) count += (size_t)tokenizer_stops(r->tok, r->listed + count);
    qsort(r->listed, count, sizeof *r->listed, compare_ids);
    size_t distinct = 0;
    for (size_t i = 0; i < count; i++)
        if (i == 0 || r->listed[i] != r->listed[distinct - 1]) r->listed[distinct++] = r->listed[i];
    return (token_constraint){distinct ? rule : TOKENS_ANY, r->listed, distinct};
}

static token_constraint only(reply *r, unsigned set) {
    return constrain(r, TOKENS_ONLY, set, 0);
}

static token_constraint except(reply *r, unsigned set) {
    return constrain(r, TOKENS_EXCEPT, set, 0);
}

/* The first of the names from `low` to `high` whose token at `depth` is above `id`. They agree before that.
 */
static size_t first_above(const reply *r, size_t low, size_t high, size_t depth, int32_t id) {
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (token_at(&r->callable[middle], depth) > id)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* The next token of each name that begins as the model has, or the tags that follow a whole one. */
static token_constraint continue_name(reply *r) {
    const token_list *typed = &r->name_tokens;
    size_t low = 0, high = r->callable_count, count = 0;
    for (size_t depth = 0; depth < typed->count; depth++) {
        low = first_above(r, low, high, depth, typed->ids[depth] - 1);
        high = first_above(r, low, high, depth, typed->ids[depth]);
    }
    unsigned set = 0;
    while (low < high) {
        const int32_t next = token_at(&r->callable[low], typed->count);
        if (next != TOKEN_NONE)
            r->listed[count++] = next;
        else
            set = BIT(TAG_KEY) | BIT(TAG_CALL_END);
        low = first_above(r, low, high, typed->count, next);
    }
    return constrain(r, TOKENS_ONLY, set, count);
}

static token_constraint forced_constraint(reply *r) {
    switch (r->state) {
    case IN_REASONING: return except(r, STOPS);
    case IN_TEXT: return only(r, BIT(TAG_CALL) | (r->finished_calls ? BIT(TAG_OBSERVATION) : 0));
    case IN_NAME: return continue_name(r);
    case IN_KEY: return except(r, STOPS | (r->word.size ? ALL_TAGS & ~BIT(TAG_KEY_END) : ALL_TAGS));
    case AFTER_KEY: return only(r, BIT(TAG_VALUE));
    case AT_VALUE_END: return only(r, BIT(TAG_KEY) | BIT(TAG_CALL_END));
    case IN_VALUE: return except(r, STOPS);
    case AT_CALL_END: break;
    }
    /* After half a character, </tool_call> was text, and the value is still open. */
    return except(r, (r->decoder.held_size ? STOPS : 0) | (r->options.single_call ? BIT(TAG_CALL) : 0));
}

token_constraint reply_constraint(reply *r) {
    const reply_options *options = &r->options;
    if (r->end != REPLY_OPEN || options->start == REPLY_START_RAW) return except(r, 0);
    if (r->state == IN_REASONING && options->max_reasoning_tokens &&
        r->reasoning_tokens >= options->max_reasoning_tokens)
        return only(r, BIT(TAG_THINK_END));
    if (options->single_call && r->finished_calls) return only(r, BIT(TAG_OBSERVATION));
    if (forces_call(options)) return forced_constraint(r);
    const bool may_call =
        options->tool_choice != REPLY_TOOLS_NONE && !(options->single_call && r->state >= AT_VALUE_END);
    return except(r, may_call ? 0 : BIT(TAG_CALL));
}
