/* name.h - what users call a model: OWNER/REPO:QUANT, or a short name for a recommended file. */
#ifndef SLUICE_HUB_NAME_H
#define SLUICE_HUB_NAME_H

#include "hub/path.h"

typedef struct {
    const char *typed;
    char repo[MAX_REPO_BYTES + 1];
    const char *quant; /* or a file's name; NULL for the repository's only model */
} hub_name;

/* `text` must outlive the name. */
sluice_status name_parse(hub_name *out, const char *text, sluice_error *err);

#endif
