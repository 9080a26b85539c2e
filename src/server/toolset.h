/* toolset.h - the tools that a request offers, as the functions that the model knows.
 * A tool in a namespace is shown as "namespace.name", a custom tool as a function of one string, and a tool
 * that its API defines as a function with our own schema. Aliases map the model's calls back.
 * The reader's thread only, but any thread may look up the aliases of a task that has been read. */
#ifndef SLUICE_SERVER_TOOLSET_H
#define SLUICE_SERVER_TOOLSET_H

#include "server/fields.h"

enum { MAX_TOOL_NAME_BYTES = 256 }; /* the library's limit */
enum { MAX_TOOL_ALIASES = 1024 };   /* each takes far more memory than its JSON does */

typedef enum { TOOL_FUNCTION, TOOL_CUSTOM, TOOL_BUILT_IN } tool_kind;

typedef struct {
    char *name;         /* as the model knows it */
    size_t space_bytes; /* of the namespace that it begins with; 0 if none */
    tool_kind kind;
    size_t index; /* among the tools that are offered */
} tool_alias;

typedef LIST_OF(tool_alias) tool_aliases;

/* NULL for a plain function. */
const tool_alias *tool_alias_find(const tool_aliases *aliases, span name);
void tool_aliases_free(tool_aliases *aliases);

typedef struct {
    size_t offset, size; /* of its definition in `json`, less the closing brace */
    size_t shown_in;     /* the number of the last message that showed it, from 1; 0 if none has */
    bool deferred, allowed;
} offered_tool;

/* Where the model learns of the tools that are being read. Those that come later than the start are shown
 * where they come, so that the prompt before them stays in the prefix cache. */
typedef enum { TOOLS_AT_START, TOOLS_IN_RESULT, TOOLS_IN_MESSAGE } tool_place;

typedef struct {
    buffer json; /* an array that is still open */
    LIST_OF(offered_tool) offered;
    json_object *by_name; /* indices into `offered` */

    tool_place place;
    const char *space;   /* the namespace that is being read, or NULL */
    bool never_deferred; /* the search that would find a deferred tool is left out */
    json_object *hosted; /* the first tool that was left out, and may not be the only one */
    size_t hosted_index;
} toolset;

void toolset_free(toolset *tools);

/* The name that the model knows. The caller frees it. */
buffer toolset_flat_name(span space, span name);

typedef struct {
    tool_kind kind;
    const char *name;
    span description;        /* may be {0} */
    span grammar;            /* a custom tool's; the model is shown it, but is not held to it */
    json_object *examples;   /* of arguments; may be NULL */
    json_object *parameters; /* may be NULL */
    const char *schema;      /* in place of `parameters`: JSON in which ' stands for " */
    bool deferred;           /* shown only once a search has found it */
    bool strict;             /* calls are held to the schema */
} tool_offer;

void toolset_offer(body_reader *r, tool_offer tool);

/* Offers a function object as it stands, since the order of its keys shows in the prompt. */
void toolset_offer_function(body_reader *r, json_object *function);

/* Shows, in the last message, a tool that was offered before. */
void toolset_show(body_reader *r, span name);

/* Likewise, those of a namespace that the model has not yet seen. */
void toolset_show_namespace(body_reader *r, span space);

/* Tells the model, in the last message, not to call a tool. */
void toolset_withdraw(body_reader *r, span name);

/* For a tool that would run on the server, or that needs images. Agents list such tools unasked beside their
 * own, so the model is just not told. A request that offers nothing else depends on it, and is refused. */
void toolset_leave_out(body_reader *r, json_object *tool, bool even_if_alone);

/* Once all are offered, adds to the only tools that may be called. The model is still shown them all. */
void toolset_allow(body_reader *r, span name);
void toolset_allow_namespace(body_reader *r, span space);

/* Call it once all tools are offered. `name` is for SLUICE_TOOLS_NAMED. */
void toolset_choose(body_reader *r, sluice_tool_choice choice, span name);

/* The tools as sluice_chat takes them; {NULL, 0} if there are none. It needs nothing of the body. */
span toolset_finish(body_reader *r);

#endif
