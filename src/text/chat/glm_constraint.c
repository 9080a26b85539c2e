/* Which tokens may come next. With the default options the answer is always "any", so that the model's
 * own distribution is untouched. A forced call is held to GLM's tags and to a known name; its keys and
 * values are the model's own. */
#include <stdlib.h>

#include "text/chat/glm.h"

enum { MAX_FIXED_IDS = TAG_OTHER + CHAT_MAX_STOPS };

static sluice_status require_tag(const glm_parser *p, glm_tag tag, sluice_error *err) {
    if (p->tags[tag] != TOKEN_NONE) return SLUICE_OK;
    return FAIL(err, SLUICE_E_UNSUPPORTED,
                "the request needs the token %s, which this model's vocabulary lacks", glm_tag_spelling(tag));
}

static int32_t token_at(const token_list *name, size_t depth) {
    return depth < name->count ? name->ids[depth] : TOKEN_NONE;
}

static int compare_names(const void *a, const void *b) {
    size_t depth = 0;
    while (token_at(a, depth) == token_at(b, depth) && token_at(a, depth) != TOKEN_NONE) depth++;
    return token_at(a, depth) - token_at(b, depth);
}

static sluice_status encode_callable(glm_parser *p, span name, sluice_error *err) {
    const tool_set *tools = &p->reply->tools;
    const bool named = p->reply->options.tool_choice == SLUICE_TOOLS_NAMED;
    for (int tag = TAG_CALL; tag <= TAG_VALUE_END; tag++) TRY(require_tag(p, (glm_tag)tag, err));
    TRY(require_tag(p, TAG_OBSERVATION, err));

    const size_t count = named ? 1 : tools->count;
    p->callable = calloc(count, sizeof *p->callable);
    if (!p->callable) return FAIL(err, SLUICE_E_MEMORY, "out of memory for %zu tools", count);
    p->callable_count = count;
    for (size_t i = 0; i < count; i++)
        TRY(tokenizer_encode(p->reply->chat->tok, named ? name : tool_name(tool_at(tools, i)), TOKENIZE_PLAIN,
                             &p->callable[i], err));
    qsort(p->callable, count, sizeof *p->callable, compare_names);
    return SLUICE_OK;
}

sluice_status glm_prepare_constraint(glm_parser *p, span tool_name, sluice_error *err) {
    if (p->reply->start == REPLY_START_REASONING) TRY(require_tag(p, TAG_THINK_END, err));
    if (reply_forces_call(p->reply)) TRY(encode_callable(p, tool_name, err));
    p->listed = calloc(MAX_FIXED_IDS + p->callable_count, sizeof *p->listed);
    if (!p->listed) return FAIL(err, SLUICE_E_MEMORY, "out of memory for a reply");
    return SLUICE_OK;
}

/* Sets of tokens: a bit for each tag, and one for all the stop tokens. */
#define BIT(tag) (1u << (tag))
#define STOPS BIT(TAG_OTHER)
#define ALL_TAGS (BIT(TAG_OTHER) - 1)

static int compare_ids(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* A constraint on `set`, and on the first `count` ids already in p->listed. */
static token_constraint constrain(glm_parser *p, token_rule rule, unsigned set, size_t count) {
    for (int tag = 0; tag < TAG_OTHER; tag++)
        if ((set & BIT(tag)) && p->tags[tag] != TOKEN_NONE) p->listed[count++] = p->tags[tag];
    for (int i = 0; (set & STOPS) && i < p->reply->chat->stop_count; i++)
        p->listed[count++] = p->reply->chat->stops[i];
    qsort(p->listed, count, sizeof *p->listed, compare_ids);
    size_t distinct = 0;
    for (size_t i = 0; i < count; i++)
        if (i == 0 || p->listed[i] != p->listed[distinct - 1]) p->listed[distinct++] = p->listed[i];
    return (token_constraint){distinct ? rule : TOKENS_ANY, p->listed, distinct};
}

static token_constraint only(glm_parser *p, unsigned set) {
    return constrain(p, TOKENS_ONLY, set, 0);
}

static token_constraint except(glm_parser *p, unsigned set) {
    return constrain(p, TOKENS_EXCEPT, set, 0);
}

/* The first of the names from `low` to `high` whose token at `depth` is above `id`. They agree before that.
 */
static size_t first_above(const glm_parser *p, size_t low, size_t high, size_t depth, int32_t id) {
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (token_at(&p->callable[middle], depth) > id)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* The next token of each name that begins as the model has, or the tags that follow a whole one. */
static token_constraint continue_name(glm_parser *p) {
    const token_list *typed = &p->name_tokens;
    size_t low = 0, high = p->callable_count, count = 0;
    for (size_t depth = 0; depth < typed->count; depth++) {
        low = first_above(p, low, high, depth, typed->ids[depth] - 1);
        high = first_above(p, low, high, depth, typed->ids[depth]);
    }
    unsigned set = 0;
    while (low < high) {
        const int32_t next = token_at(&p->callable[low], typed->count);
        if (next != TOKEN_NONE)
            p->listed[count++] = next;
        else
            set = BIT(TAG_KEY) | BIT(TAG_CALL_END);
        low = first_above(p, low, high, typed->count, next);
    }
    return constrain(p, TOKENS_ONLY, set, count);
}

static token_constraint forced_constraint(glm_parser *p, glm_place place) {
    const reply *r = p->reply;
    const size_t last = lookahead_count(&p->queue) - 1;
    switch (place) {
    case IN_REASONING: return except(p, STOPS);
    case IN_TEXT: return only(p, BIT(TAG_CALL) | (r->finished_calls ? BIT(TAG_OBSERVATION) : 0));
    case AFTER_CALL: return only(p, BIT(TAG_CALL) | BIT(TAG_OBSERVATION));
    case IN_NAME: return continue_name(p);
    case IN_KEY: return except(p, STOPS | (last > 0 ? ALL_TAGS & ~BIT(TAG_KEY_END) : ALL_TAGS));
    case AFTER_KEY: return only(p, BIT(TAG_VALUE));
    case AT_VALUE_END: return only(p, BIT(TAG_KEY) | BIT(TAG_CALL_END));
    case IN_VALUE: return except(p, STOPS);
    case AT_CALL_END: break;
    }
    return except(p, (glm_may_stop(p) ? 0 : STOPS) | (r->options.single_call ? BIT(TAG_CALL) : 0));
}

token_constraint glm_constrain(reply *r) {
    glm_parser *p = r->parser;
    const sluice_request *options = &r->options;
    const glm_place place = glm_place_of(p);
    if (place == IN_REASONING && options->max_reasoning_tokens &&
        r->result.reasoning_tokens >= options->max_reasoning_tokens)
        return only(p, BIT(TAG_THINK_END));
    if (options->single_call && (r->finished_calls || place == AFTER_CALL))
        return only(p, BIT(TAG_OBSERVATION));
    if (reply_forces_call(r)) return forced_constraint(p, place);
    const bool may_call =
        options->tool_choice != SLUICE_TOOLS_NONE && !(options->single_call && place >= AT_VALUE_END);
    return except(p, may_call ? 0 : BIT(TAG_CALL));
}
