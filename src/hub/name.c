#include "hub/name.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/arith.h"
#include "base/buffer.h"

/* Scripts rely on these, so a short name never comes to mean another file. */
static const struct {
    const char *name, *repo, *quant;
} SHORT_NAMES[] = {
    {"glm-5.3-flash", "unsloth/GLM-5.3-Flash-GGUF", "UD-Q2_K_XL"},
    {"glm-5.3", "antirez/glm-5.3-gguf", "GLM-5.3-UD-IQ2_XXS_RoutedIQ2XXS_blk78Q2K.gguf"},
    {"glm-5.2", "antirez/GLM-5.2-GGUF", "GLM-5.2-UD-IQ2_XXS_RoutedIQ2XXS_blk78Q2K.gguf"},
};

/* Names get pasted from a browser, and from other programs' instructions. */
static const char *skip_site(const char *text) {
    static const char *const sites[] = {"https://huggingface.co/", "huggingface.co/", "https://hf.co/",
                                        "hf.co/"};
    for (size_t i = 0; i < COUNT_OF(sites); i++)
        if (strncmp(text, sites[i], strlen(sites[i])) == 0) return text + strlen(sites[i]);
    return text;
}

/* The hub's rule for an owner and for a repository. "--" is what joins the two in the cache. */
static bool is_repo_part(span part) {
    if (part.size == 0 || part.size > MAX_REPO_BYTES / 2) return false;
    for (size_t i = 0; i < part.size; i++) {
        const char c = part.data[i];
        if (isalnum((unsigned char)c) || c == '_') continue;
        if ((c != '-' && c != '.') || i == 0 || i == part.size - 1 || c == part.data[i - 1]) return false;
    }
    return true;
}

static sluice_status refuse(const char *text, sluice_error *err) {
    buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(SHORT_NAMES); i++) {
        buffer_append_string(&names, i > 0 ? ", " : "");
        buffer_append_string(&names, SHORT_NAMES[i].name);
    }
    error_set(err, SLUICE_E_ARGUMENT, "'%.200s' is not a model's name; give OWNER/REPO:QUANT, or one of %s",
              text, buffer_span(&names).data);
    buffer_free(&names);
    return SLUICE_E_ARGUMENT;
}

sluice_status name_parse(hub_name *out, const char *text, sluice_error *err) {
    const char *start = skip_site(text), *colon = strchr(start, ':');
    span repo = {start, strcspn(start, ":")};
    *out = (hub_name){.typed = text, .quant = colon ? colon + 1 : NULL};
    for (size_t i = 0; i < COUNT_OF(SHORT_NAMES); i++) {
        const char *name = SHORT_NAMES[i].name;
        if (repo.size != strlen(name) || strncasecmp(repo.data, name, repo.size) != 0) continue;
        repo = (span){SHORT_NAMES[i].repo, strlen(SHORT_NAMES[i].repo)};
        if (!colon) out->quant = SHORT_NAMES[i].quant;
        break;
    }
    const size_t slash = span_find(repo, "/");
    if (slash == repo.size || !is_repo_part((span){repo.data, slash}) ||
        !is_repo_part(span_after(repo, slash + 1)) || (colon && !colon[1]))
        return refuse(text, err);
    memcpy(out->repo, repo.data, repo.size);
    return SLUICE_OK;
}
