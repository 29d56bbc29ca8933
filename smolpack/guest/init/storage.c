/* Mounts a folder for a container engine's data. guest/containers.py is the other half. */
#include <asm/statfs.h>
#include <linux/magic.h>

#include "init.h"

#define TWO_ENTRIES 48 /* the size of "." and ".." in a listing */

static int is_on_overlay(long folder) {
    struct statfs status;
    return sys(fstatfs, folder, &status) == 0 && status.f_type == OVERLAYFS_SUPER_MAGIC;
}

/* The names are a user's to change, so no link is followed, and the mount goes on a descriptor. */
long mount_storage(struct request *request) {
    char *source = next_string(request), listing[1024];
    long folder = open_path(next_string(request), O_RDONLY | O_DIRECTORY, 0);
    while (request->body < request->end && is_on_overlay(folder)) {
        char *name = next_string(request);
        int is_new = sys(mkdirat, folder, name, 0755) == 0;
        long next = sys(openat, folder, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
        if (is_new) sys(fchown, next, request->numbers[0], request->numbers[1]);
        sys(close, folder);
        folder = next;
    }
    long result = -EEXIST;
    if (is_on_overlay(folder) && sys(getdents64, folder, listing, sizeof listing) <= TWO_ENTRIES) {
        long tree = sys(open_tree, AT_FDCWD, source, OPEN_TREE_CLONE);
        result = sys(move_mount, tree, "", folder, "", MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH);
        sys(close, tree);
    }
    sys(close, folder);
    return result;
}
