/* images.h - image files that the user names. Main thread only. */
#ifndef SLUICE_CLI_IMAGES_H
#define SLUICE_CLI_IMAGES_H

#include "cli/session.h"

/* Starts as {0}. It owns the files' bytes. Their offsets are 0, so in a message they come before the text. */
typedef struct {
    sluice_image *item;
    size_t count;
} image_list;

#define IMAGE_OPTION(paths, help)                                                                            \
    { OPTION_OF(0, "image", "FILE", help, parse_text_list, (text_list *){paths}) }

/* Each file is decoded once here, so that a damaged one is named before any weights are loaded. A failure
 * adds nothing. `info` has its size set. */
bool image_list_add(image_list *list, const session *s, const char *path, sluice_image_info *info,
                    sluice_error *err);
bool image_list_add_all(image_list *list, const session *s, const text_list *paths, sluice_error *err);
void image_list_free(image_list *list);

#endif
