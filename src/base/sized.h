/* sized.h - reads the structs of sluice.h that begin with their own size. A caller built against an
 * older header passes a shorter one, and the fields that it lacks are zero. */
#ifndef SLUICE_ENGINE_SIZED_H
#define SLUICE_ENGINE_SIZED_H

#include <string.h>

#include "base/error.h"

static inline sluice_status read_sized(void *ours, size_t our_size, const void *theirs, const char *name,
                                       sluice_error *err) {
    memset(ours, 0, our_size);
    if (!theirs) return FAIL(err, SLUICE_E_ARGUMENT, "a %s is needed, not NULL", name);
    size_t size;
    memcpy(&size, theirs, sizeof size);
    if (size < sizeof size || size > our_size)
        return FAIL(err, SLUICE_E_ARGUMENT,
                    "a %s has a size of %zu, and this library's is %zu: set it to sizeof the struct, and "
                    "use a library as new as the header",
                    name, size, our_size);
    memcpy(ours, theirs, size);
    return SLUICE_OK;
}

#define READ_SIZED(type, ours, theirs, err) read_sized((ours), sizeof(type), (theirs), #type, (err))

#endif
