/* vision_file.c - gives a model its vision tower: the file that the caller names, or one found beside it. */
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/sized.h"
#include "engine/model_file.h"

static void describe_tower(sluice_model *m) {
    const gguf *file = m->tower->file;
    const tower_config *c = &m->tower->config;
    m->vision = (sluice_vision_info){.path = gguf_shard_path(file, 0),
                                     .type = quant_name(m->tower->tensor[1][BLOCK_QKV]->type),
                                     .blocks = c->blocks,
                                     .min_image_tokens = c->budget.min_tokens,
                                     .max_image_tokens = c->budget.max_tokens};
    for (int i = 0; i < gguf_shard_count(file); i++) m->vision.file_bytes += gguf_shard_bytes(file, i);
    for (size_t i = 0; i < gguf_tensor_count(file); i++) {
        const uint64_t *ne = gguf_tensor_at(file, i)->ne;
        m->vision.parameters += ne[0] * ne[1] * ne[2] * ne[3];
    }
    m->info.vision = &m->vision;
    m->info.vision_warning = NULL;
}

static sluice_status check_suits(sluice_model *m, const tower_source *tower, const char *path,
                                 sluice_error *err) {
    if (tower->config.output_width != m->info.hidden)
        return FAIL(err, SLUICE_E_UNSUPPORTED,
                    "%s makes embeddings of width %d, and this model takes %d: it belongs to another model",
                    path, tower->config.output_width, m->info.hidden);
    TRY(model_file_need_tokenizer(m, err));
    return chat_template_allow_images(&m->chat, tower->config.budget, err);
}

static sluice_status attach(sluice_model *m, const char *path, sluice_error *err) {
    tower_source *tower;
    TRY(tower_open(&tower, path, err));
    const sluice_status status = check_suits(m, tower, path, err);
    if (status != SLUICE_OK) {
        tower_close(tower);
        return status;
    }
    m->tower = tower;
    describe_tower(m);
    return SLUICE_OK;
}

/* ---- Finding one */

static int is_candidate(const struct dirent *entry) {
    const char *name = entry->d_name, *extension = strrchr(name, '.');
    return name[0] != '.' && extension && strcasecmp(extension, ".gguf") == 0 &&
           (strcasestr(name, "mmproj") || strcasestr(name, "vision"));
}

/* Takes the first by name that suits, and otherwise says why the first did not. */
static void search_folder(sluice_model *m, const char *folder, const char *model_name) {
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, is_candidate, alphasort);
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];
        sluice_error why;
        const bool wanted = !m->tower && strcmp(entries[i]->d_name, model_name) != 0 &&
                            snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name) < PATH_MAX;
        if (wanted && attach(m, path, &why) != SLUICE_OK && !m->info.vision_warning) {
            m->vision_error = why;
            m->info.vision_warning = m->vision_error.message;
        }
        free(entries[i]);
    }
    free((void *)entries);
}

/* Publishers put each quantisation's shards in a folder, and the one vision file above them. */
static void search(sluice_model *m, const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const int length = slash ? (int)(slash - path) : 1;
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s", length, slash ? path : ".");
    search_folder(m, length > 0 ? folder : "/", name);
    snprintf(folder, sizeof folder, "%.*s/..", length, slash ? path : ".");
    if (!m->tower && m->info.shards > 1) search_folder(m, folder, name);
}

sluice_status sluice_model_open_with(sluice_model **out, const char *path,
                                     const sluice_model_options *options, sluice_error *err) {
    *out = NULL;
    sluice_model_options asked = {0};
    if (options) TRY(READ_SIZED(sluice_model_options, &asked, options, err));
    if (asked.vision_path && asked.no_vision)
        return FAIL(err, SLUICE_E_ARGUMENT, "a vision file is both given and turned off: choose one");
    TRY(sluice_model_open(out, path, err));
    if (!asked.vision_path && !asked.no_vision) search(*out, path);
    const sluice_status status = asked.vision_path ? attach(*out, asked.vision_path, err) : SLUICE_OK;
    if (status != SLUICE_OK) {
        sluice_model_close(*out);
        *out = NULL;
    }
    return status;
}

/* ---- Images */

sluice_status sluice_image_check(const sluice_model *m, sluice_text file, sluice_image_info *info,
                                 sluice_error *err) {
    sluice_image_info ours;
    TRY(READ_SIZED(sluice_image_info, &ours, info, err));
    image_header header;
    image_canvas canvas;
    TRY(chat_measure_image(&m->chat, file, &header, &canvas, err));
    ours.width = header.width;
    ours.height = header.height;
    ours.tokens = canvas.tokens + IMAGE_FRAME_TOKENS;
    memcpy(info, &ours, ours.size);
    return SLUICE_OK;
}
