/* folder.h - the folder that nodes are stored in: "prefixes", inside the cache directory.
 *
 * Only its owner can enter it. A file appears under its name whole or not at all, and never changes, so
 * readers need no lock. Anyone may remove files, or the folder itself, at any moment.
 *
 * The files are listed once. From then on inotify says what has changed, whoever changed it. They are listed
 * again only if it has lost track, or cannot see the change, as when another machine shares the folder.
 * Any thread. */
#ifndef SLUICE_ENGINE_PREFIX_FOLDER_H
#define SLUICE_ENGINE_PREFIX_FOLDER_H

#include "engine/prefix/index.h"

typedef struct prefix_folder prefix_folder;

/* Makes `directory` and its parents if they are absent. Closing is safe after a failure. */
sluice_status prefix_folder_open(prefix_folder **out, const char *directory, sluice_error *err);
void prefix_folder_close(prefix_folder *f);

/* Catches up with what others have done. If the folder has gone or been replaced, it is opened anew. */
sluice_status prefix_folder_refresh(prefix_folder *f, sluice_error *err);

/* ---- What it held at the last refresh */

uint64_t prefix_folder_bytes(prefix_folder *f);
bool prefix_folder_has(prefix_folder *f, const node_name *name);

/* As file_index_siblings(). */
int prefix_folder_siblings(prefix_folder *f, const node_name *name, node_name *out, int most);

/* The file that has `rank` others before it in the order of leaving. False if there are not so many. */
bool prefix_folder_oldest(prefix_folder *f, size_t rank, indexed_file *out);

/* ---- Its files */

/* Opens a node for reading, or the folder itself if `name` is NULL. Gives SLUICE_E_FORMAT for what will never
 * be readable, and SLUICE_E_IO for a node that has gone or a failure that may pass. The caller closes `*fd`
 * unless it is negative. */
sluice_status prefix_folder_read(prefix_folder *f, const node_name *name, int *fd, sluice_error *err);

/* Whatever has the name, but for a folder that holds something: that is not ours to lose. */
sluice_status prefix_folder_remove(prefix_folder *f, const char *name, sluice_error *err);

/* Files leave in the order of their times, and of equals the deepest first. Give all the nodes of a prefix
 * one time, and none will outlive its parent. Returns whether the node is there. */
bool prefix_folder_touch(prefix_folder *f, const node_name *name, struct timespec time);

#endif
