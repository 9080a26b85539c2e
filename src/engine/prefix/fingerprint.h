/* fingerprint.h - a key that two engines share only if a state that one saved is what the other would have
 * computed. Engine thread only.
 *
 * Hashing all the weights would take minutes. Three quick witnesses stand in for that:
 * - the size and modification time of each file, which any rewriting changes;
 * - a sample of every tensor, for file systems that keep no times;
 * - the logits after a few tokens, which carry the rounding of this build on this device. */
#ifndef SLUICE_ENGINE_PREFIX_FINGERPRINT_H
#define SLUICE_ENGINE_PREFIX_FINGERPRINT_H

#include "engine/model_file.h"
#include "engine/prefix/file.h"
#include "engine/sequence.h"

/* Runs a step on `s`, which is empty before and after. */
sluice_status fingerprint(node_key *out, sequence *s, sluice_error *err);

#endif
