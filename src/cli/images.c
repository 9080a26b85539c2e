#include "cli/images.h"

#include "cli/console.h"
#include "cli/input.h"

static bool check_file(const session *s, const input *in, sluice_image_info *info, sluice_error *err) {
    const span file = buffer_span(&in->text);
    if (sluice_image_check(s->model, file, info, err) == SLUICE_OK &&
        sluice_image_verify(file, err) == SLUICE_OK)
        return true;
    error_prefix(err, "%s", in->origin);
    return false;
}

static bool keep_file(image_list *list, span file, sluice_error *err) {
    sluice_image *grown = realloc(list->item, (list->count + 1) * sizeof *grown);
    if (!grown) return fail(err, "no memory for another image");
    list->item = grown;
    list->item[list->count++] = (sluice_image){.file = file};
    return true;
}

bool image_list_add(image_list *list, const session *s, const char *path, sluice_image_info *info,
                    sluice_error *err) {
    if (!s->info->vision)
        return fail(err, "cannot show %s to a model that has no vision file: give one with --mmproj", path);
    input in;
    const bool ok = input_read_bytes(&in, path, err) && check_file(s, &in, info, err) &&
                    keep_file(list, buffer_span(&in.text), err);
    if (!ok) buffer_free(&in.text);
    return ok;
}

bool image_list_add_all(image_list *list, const session *s, const text_list *paths, sluice_error *err) {
    sluice_image_info info = {.size = sizeof info};
    for (size_t i = 0; i < paths->count; i++)
        if (!image_list_add(list, s, paths->item[i].data, &info, err)) return false;
    return true;
}

void image_list_free(image_list *list) {
    for (size_t i = 0; i < list->count; i++) free((char *)list->item[i].file.data);
    free(list->item);
    *list = (image_list){0};
}
