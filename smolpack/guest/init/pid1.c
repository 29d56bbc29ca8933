/* Runs an init system as PID 1 of new namespaces, which later commands join. */
#include "init.h"

#define CGROUPS "sys/fs/cgroup"
#define DT_DIR 4

int pid1; /* 0 if there is none */

/* Like fork. */
long fork_pid1(void) {
    int ready[2];
    long pid = sys(pipe2, ready, O_CLOEXEC);
    if (pid < 0) return pid;
    if ((pid = sys(clone, SIGCHLD | CLONE_NEWPID | CLONE_NEWNS)) == 0) {
        /* It sees the machine's later mounts, but what it unmounts at shutdown stays mounted. */
        sys(mount, 0, "/", 0, MS_REC | MS_SLAVE);
        sys(mount, 0, "/", 0, MS_REC | MS_SHARED);
        sys(mount, "proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC);
        /* From this cgroup, systemd manages the whole tree, as it does on a real host. */
        sys(mkdirat, AT_FDCWD, CGROUPS "/init.scope", 0755);
        write_file(CGROUPS "/init.scope/cgroup.procs", 0, 0, "0", 1);
    }
    sys(close, ready[1]);
    if (pid > 0) sys(read, ready[0], ready + 1, 1); /* no command may join before /proc is right */
    sys(close, ready[0]);
    pid1 = pid > 0 ? pid : 0;
    return pid;
}

/* Like fork. If `is_in_machine`, the child joins PID 1's namespaces, unless PID 1 is exiting. */
long fork_command(int is_in_machine) {
    long pid = -1, theirs = pid1 && is_in_machine ? sys(pidfd_open, pid1) : -1;
    if (theirs >= 0) {
        long ours = sys(pidfd_open, 1);
        if (ours >= 0 && sys(setns, theirs, CLONE_NEWPID) == 0) {
            pid = sys(clone, SIGCHLD);
            pid ? sys(setns, ours, CLONE_NEWPID) : sys(setns, theirs, CLONE_NEWNS);
        }
        sys(close, ours);
        sys(close, theirs);
    }
    return pid < 0 ? sys(clone, SIGCHLD) : pid;
}

/* Init systems and container engines make cgroups of their own, beside the one for commands. */
long freeze_cgroups(const char *value) {
    static _Alignas(8) char entries[1 << 12];
    long root = open_path(CGROUPS, O_RDONLY | O_DIRECTORY, 0), size;
    if (root < 0) return root;
    while ((size = sys(getdents64, root, entries, sizeof entries)) > 0)
        for (long at = 0; at < size;) {
            struct { i64 inode, next; unsigned short size; char type, name[]; } *entry = (void *)(entries + at);
            at += entry->size;
            if (entry->type != DT_DIR) continue;
            long group = sys(openat, root, entry->name, O_RDONLY), file = sys(openat, group, "cgroup.freeze", O_WRONLY);
            sys(write, file, value, 1);
            sys(close, file);
            sys(close, group);
        }
    sys(close, root);
    return size;
}
