/*
 * The guest's first process. It loads the modules that the launcher lists, and then does as the host asks.
 *
 * It stays in the initramfs's folder for good. So after ENTER_ROOT an absolute path is the machine's,
 * and a relative path still reaches the disks beneath the overlay.
 */
#include "init.h"

#define AF_INET 2
#define SOCK_DGRAM 2

__asm__(ENTRY_POINT);

enum { HOST, EXITS, FOLDERS, FIRST_PROCESS };
static struct pollfd watches[FIRST_PROCESS + WATCHES_PER_PROCESS * MAX_PROCESSES];

void *memcpy(void *to, const void *from, unsigned long size) {
    unsigned long at = 0;
    for (; at + 64 <= size; at += 64) __builtin_memcpy_inline((char *)to + at, (const char *)from + at, 64);
    for (; at < size; at++) ((char *)to)[at] = ((const char *)from)[at];
    return to;
}

void *memset(void *to, int byte, unsigned long size) {
    for (unsigned long at = 0; at < size; at++) ((char *)to)[at] = byte;
    return to;
}

void complain(const char *what, const char *detail) {
    const char *pieces[] = {"smolpack init: ", what, ": ", detail, "\n"};
    for (int piece = 0; piece < 5; piece++) write_all(2, pieces[piece], text_length(pieces[piece]));
}

_Noreturn void give_up(const char *what, const char *detail) {
    complain(what, detail);
    sys(ioctl, 2, TCSBRK, 1); /* wait until the console has it */
    for (;;) sys(reboot, LINUX_REBOOT_MAGIC1, LINUX_REBOOT_MAGIC2, LINUX_REBOOT_CMD_RESTART);
}

long read_file(const char *path, char *buffer, long size, long offset) {
    long fd = open_path(path, O_RDONLY | O_NONBLOCK, 0), total = 0, got = 0;
    if (fd < 0) return fd;
    while (total < size && (got = sys(pread64, fd, buffer + total, size - total, offset + total)) > 0)
        total += got;
    sys(close, fd);
    return got < 0 ? got : total;
}

long write_file(const char *path, long flags, long mode, const char *data, long size) {
    long fd = open_path(path, O_WRONLY | O_NONBLOCK | flags, mode);
    if (fd < 0) return fd;
    long result = write_all(fd, data, size);
    sys(close, fd);
    return result;
}

static long enter_root(const char *path) {
    long initramfs = open_path(".", O_RDONLY | O_DIRECTORY, 0), result = sys(chdir, path);
    if (result == 0) result = sys(mount, ".", "/", 0, MS_MOVE);
    if (result == 0) result = sys(chroot, ".");
    sys(fchdir, initramfs);
    sys(close, initramfs);
    return result;
}

static long adopt(const char *path, long uid, long gid) {
    struct statx status;
    long result = sys(statx, AT_FDCWD, path, 0, STATX_UID, &status);
    return result < 0 || status.stx_uid ? result : sys(fchownat, AT_FDCWD, path, uid, gid);
}

static long control(const char *path, long command, void *argument) {
    long fd = *path ? open_path(path, O_RDONLY | O_NONBLOCK, 0) : sys(socket, AF_INET, SOCK_DGRAM);
    if (fd < 0) return fd;
    long result = sys(ioctl, fd, command, argument);
    sys(close, fd);
    return result < 0 ? result : 0;
}

/* Symlinks are followed as if `root` were the root. */
static long cache_file(const char *root, const char *path, long most) {
    struct open_how how = {.flags = O_RDONLY | O_NONBLOCK | O_NOCTTY, .resolve = RESOLVE_IN_ROOT};
    long folder = open_path(root, O_PATH, 0), fd = sys(openat2, folder, path, &how, sizeof how);
    for (long got; fd >= 0 && most > 0 && (got = sys(read, fd, event_data, MAX_BLOCK)) > 0;) most -= got;
    sys(close, fd);
    sys(close, folder);
    return fd < 0 ? fd : 0;
}

static long handle(struct request *request) {
    const i64 *numbers = request->numbers;
    switch (request->kind) {
    case PING:
    case HOLD:
    case IS_CURRENT:
        return 0;
    case SET_CLOCK:
        return sys(clock_settime, CLOCK_REALTIME, numbers);
    case MOUNT: {
        char *source = next_string(request), *target = next_string(request), *type = next_string(request);
        return sys(mount, source, target, type, numbers[0], next_string(request));
    }
    case MAKE_FOLDER:
        return sys(mkdirat, AT_FDCWD, next_string(request), numbers[0]);
    case MAKE_LINK: {
        char *target = next_string(request);
        return sys(symlinkat, target, AT_FDCWD, next_string(request));
    }
    case ADOPT:
        return adopt(next_string(request), numbers[0], numbers[1]);
    case READ: {
        long size = read_file(next_string(request), event_data, MAX_BLOCK, numbers[0]);
        if (size < 0) return size;
        send_event(REPLY, request->id, 0, size);
        return REPLY_DEFERRED;
    }
    case CACHE_FILE: {
        char *root = next_string(request);
        return cache_file(root, next_string(request), numbers[0]);
    }
    case WRITE: {
        char *path = next_string(request);
        long flags = numbers[0] ? O_CREAT | O_TRUNC : 0;
        return write_file(path, flags, numbers[0], request->body, request->end - request->body);
    }
    case IOCTL: {
        char *path = next_string(request);
        return control(path, numbers[0], request->body);
    }
    case ENTER_ROOT:
        return enter_root(next_string(request));
    case END_ALL:
        sys(kill, -1, SIGKILL);
        reap_children(0);
        return 0;
    case SIGNAL_ALL:
        sys(kill, -1, numbers[0]);
        return sys(waitid, P_ALL, 0, 0, WEXITED | WNOHANG | WNOWAIT | __WALL);
    case SYNC:
        return sys(sync);
    case REMOVE:
        return sys(unlinkat, AT_FDCWD, next_string(request));
    case MAKE_DEVICE: {
        char *path = next_string(request);
        sys(mknodat, AT_FDCWD, path, S_IFCHR, numbers[1]);
        return sys(fchmodat, AT_FDCWD, path, numbers[0]);
    }
    case WATCH: {
        long result = sys(inotify_add_watch, watches[FOLDERS].fd, next_string(request), IN_CREATE | IN_MOVED_TO);
        return result < 0 ? result : 0;
    }
    case FREEZE_CGROUPS:
        return freeze_cgroups(next_string(request));
    case MOUNT_SEEDED:
        return mount_seeded(request);
    case COPY_FOLDERS:
        return copy_folders(request);
    case MOUNT_STORAGE:
        return mount_storage(request);
    case SERVE_VOLUMES:
        return serve_volumes(request);
    }
    return handle_process_request(request);
}

static void prepare(void) {
    struct rlimit64 open_files = {1 << 16, 1 << 20}, unlimited = {RLIM64_INFINITY, RLIM64_INFINITY};
    sys(umask, 0);
    sys(prctl, PR_SET_THP_DISABLE, 1); /* each command's start would clear and copy huge pages */
    /* However busy the workload is, the host must hear from us, or it takes the guest to have hung. */
    sys(setpriority, PRIO_PROCESS, 0, -20);
    sys(prlimit64, 0, RLIMIT_NOFILE, &open_files);
    sys(prlimit64, 0, RLIMIT_NPROC, &unlimited);
    if (sys(mount, "devtmpfs", "/dev", "devtmpfs", MS_NOSUID, "mode=0755") < 0 ||
        sys(mount, "sysfs", "/sys", "sysfs", MS_NOSUID | MS_NODEV | MS_NOEXEC) < 0)
        give_up("cannot mount /dev and /sys", "the kernel needs DEVTMPFS and SYSFS");
    load_boot_modules();
    open_channel();
}

/* guest/lifecycle.py says why. The second time round, there is no input to read. */
static _Noreturn void rehearse(void) {
    char ignored, *arguments[] = {"init", 0};
    if (sys(read, 0, &ignored, 1) >= 0 && sys(close, 0) == 0) sys(execve, "/proc/self/exe", arguments);
    /* The calls of a dynamic loader. */
    char status[256];
    long fd = open_path("/proc/self/exe", O_RDONLY, 0);
    sys(faccessat, AT_FDCWD, "/proc/self/none");
    sys(newfstatat, fd, "", status, AT_EMPTY_PATH);
    long heap = sys(brk, 0);
    sys(brk, heap + 4096);
    long map = sys(mmap, 0, 3 << 12, PROT_READ, MAP_PRIVATE, fd);
    if (map > 0 && sys(mmap, map + 4096, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, fd) > 0) {
        ((volatile char *)map)[4096] = *(volatile char *)map;
        sys(mprotect, map + 4096, 4096, PROT_READ);
        sys(munmap, map, 3 << 12);
    }
    for (;;) sys(exit, 0);
}

__attribute__((used)) _Noreturn void run_init(char **stack) {
    long child_signal = 1L << (SIGCHLD - 1), argument_count = (long)stack[0];

    if (sys(getpid) != 1) argument_count > 1 ? modprobe(stack + 1) : rehearse();
    prepare();
    sys(rt_sigprocmask, SIG_BLOCK, &child_signal, 0, sizeof child_signal);
    int exits = sys(signalfd4, -1, &child_signal, sizeof child_signal, SFD_CLOEXEC | SFD_NONBLOCK);
    watches[HOST] = (struct pollfd){channel, POLLIN, 0};
    watches[EXITS] = (struct pollfd){exits, POLLIN, 0};
    watches[FOLDERS] = (struct pollfd){sys(inotify_init1, IN_CLOEXEC | IN_NONBLOCK), POLLIN, 0};

    for (;;) {
        int count = watch_processes(watches + FIRST_PROCESS);
        if (sys(ppoll, watches, FIRST_PROCESS + WATCHES_PER_PROCESS * count) < 0) continue;
        serve_processes(watches + FIRST_PROCESS, count);
        if (watches[FOLDERS].revents) { /* before the exit of the command that made the files */
            long size = sys(read, watches[FOLDERS].fd, event_data, MAX_BLOCK);
            if (size > 0) send_event(APPEARED, 0, 0, size);
        }
        if (watches[EXITS].revents) {
            struct signalfd_siginfo ignored;
            sys(read, exits, &ignored, sizeof ignored);
            reap_children(WNOHANG);
        }
        for (int is_awaited = watches[HOST].revents; is_awaited;) {
            struct request request = receive_request();
            is_awaited = request.kind == HOLD;
            long status = handle(&request);
            if (status != REPLY_DEFERRED && request.id) send_event(REPLY, request.id, status, 0);
        }
    }
}
