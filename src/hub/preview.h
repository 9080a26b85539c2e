/* preview.h - opens a model that is not downloaded, from its headers.
 * The library opens paths. So each shard becomes a sparse file in memory, of the true length, that holds its
 * header and otherwise zeros, and a link in a temporary folder gives it the shard's name while the model is
 * opened. Nothing that looks like a model is ever on a disk, even if the process is killed. */
#ifndef SLUICE_HUB_PREVIEW_H
#define SLUICE_HUB_PREVIEW_H

#include "hub/remote.h"

sluice_status preview_open(sluice_model **out, remote *r, sluice_error *err);

#endif
