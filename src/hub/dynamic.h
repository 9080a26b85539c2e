/* dynamic.h - loads a shared library when it is first needed, so that the program starts without it. */
#ifndef SLUICE_HUB_DYNAMIC_H
#define SLUICE_HUB_DYNAMIC_H

#include "base/error.h"

typedef struct {
    const char *name;
    void *pointer; /* to the function pointer that is to be set */
} dynamic_function;

/* For a macro that lists functions: a struct's members, and the table that fills the struct at `api`. */
#define DYNAMIC_MEMBER(prefix, name) __typeof__ (&prefix##name)(name);
#define DYNAMIC_ENTRY(prefix, name) {#prefix #name, &api->name},

/* Takes the first of `files` that loads, for the life of the process. Both lists end with NULL.
 * `package` is what the user is told to install otherwise. */
sluice_status dynamic_load(const char *const *files, const char *package, const dynamic_function *functions,
                           sluice_error *err);

#endif
