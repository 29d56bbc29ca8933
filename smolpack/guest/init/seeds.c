/* Gives /run and /tmp the image's files, and keeps new folders. guest/seeds.py is the other half. */
#include "init.h"

#define MAX_DEPTH 32
#define MNT_DETACH 2
#define TOO_MUCH (-E2BIG)

struct walk {
    enum { MEASURE, COPY, KEEP_FOLDERS } task;
    long files_left, bytes_left, drops_pid_files;
    struct statx top;
    const char *skipped, *skipped_end; /* names in the top folder, each ending in NUL */
};

struct entry {
    i64 inode, next;
    unsigned short size;
    char type, name[];
};

static int is_same(const char *one, const char *other) {
    while (*one && *one == *other) one++, other++;
    return *one == *other;
}

static long look_at(long folder, const char *name, struct statx *status) {
    return sys(statx, folder, name, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH, STATX_BASIC_STATS, status);
}

static long open_in(long folder, const char *name, long flags) {
    return sys(openat, folder, name, flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
}

static int is_wanted(const struct walk *walk, const char *name, const struct statx *status, int depth) {
    long mode = status->stx_mode, length = text_length(name);
    for (const char *each = walk->skipped; !depth && each < walk->skipped_end; each += text_length(each) + 1)
        if (is_same(each, name)) return 0;
    if (S_ISDIR(mode)) /* but not one that something is mounted on */
        return status->stx_dev_major == walk->top.stx_dev_major && status->stx_dev_minor == walk->top.stx_dev_minor;
    if (walk->task == KEEP_FOLDERS) return 0;
    if (walk->drops_pid_files && length >= 4 && is_same(name + length - 4, ".pid")) return 0;
    return S_ISREG(mode) || S_ISLNK(mode) || S_ISFIFO(mode);
}

static long copy_content(long from, long to, const char *name) {
    int source = open_in(from, name, O_RDONLY), copy = open_in(to, name, O_WRONLY | O_CREAT | O_EXCL);
    long result = source < 0 ? source : copy;
    if (result >= 0)
        while ((result = sys(read, source, event_data, MAX_BLOCK)) > 0)
            if ((result = write_all(copy, event_data, result)) < 0) break;
    close_fd(&source);
    close_fd(&copy);
    return result;
}

static long create(long from, long to, const char *name, long mode) {
    if (S_ISREG(mode)) return copy_content(from, to, name);
    if (S_ISFIFO(mode)) return sys(mknodat, to, name, mode);
    if (S_ISDIR(mode)) return sys(mkdirat, to, name, mode);
    long size = sys(readlinkat, from, name, event_data, MAX_BLOCK - 1);
    if (size < 0) return size;
    event_data[size] = 0;
    return sys(symlinkat, event_data, to, name);
}

/* This changes nothing that is already right, since overlayfs would copy it up. */
static long set_status(long to, const char *name, const struct statx *wanted) {
    struct statx has;
    long result = look_at(to, name, &has);
    if (result < 0 || (has.stx_uid == wanted->stx_uid && has.stx_gid == wanted->stx_gid && has.stx_mode == wanted->stx_mode))
        return result;
    result = sys(fchownat, to, name, wanted->stx_uid, wanted->stx_gid, AT_SYMLINK_NOFOLLOW);
    return result < 0 || S_ISLNK(has.stx_mode) ? result : sys(fchmodat, to, name, wanted->stx_mode & 07777);
}

static long walk_folder(struct walk *walk, long from, long to, int depth);

static long walk_entry(struct walk *walk, long from, long to, const char *name, int depth) {
    struct statx status;
    if (--walk->files_left < 0 || depth == MAX_DEPTH) return TOO_MUCH;
    long result = look_at(from, name, &status);
    if (result < 0 || !is_wanted(walk, name, &status, depth)) return result;
    if (S_ISREG(status.stx_mode) && (walk->bytes_left -= status.stx_size) < 0) return TOO_MUCH;
    int is_copied = walk->task != MEASURE;
    if (is_copied && (result = create(from, to, name, status.stx_mode)) == -EEXIST) result = 0;
    if (result == 0 && S_ISDIR(status.stx_mode)) {
        int inner_from = open_in(from, name, O_DIRECTORY);
        int inner_to = is_copied ? open_in(to, name, O_DIRECTORY) : -1;
        result = inner_from < 0             ? inner_from
                 : is_copied && inner_to < 0 ? inner_to
                                             : walk_folder(walk, inner_from, inner_to, depth + 1);
        close_fd(&inner_from);
        close_fd(&inner_to);
    }
    if (result == 0 && is_copied) result = set_status(to, name, &status);
    struct timespec times[2] = {{0, UTIME_OMIT}, {status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec}};
    return result == 0 && walk->task == COPY ? sys(utimensat, to, name, times, AT_SYMLINK_NOFOLLOW) : result;
}

static long walk_folder(struct walk *walk, long from, long to, int depth) {
    _Alignas(8) char entries[2048];
    long got;
    while ((got = sys(getdents64, from, entries, sizeof entries)) > 0)
        for (long at = 0; at < got; at += ((struct entry *)(entries + at))->size) {
            const char *name = ((struct entry *)(entries + at))->name;
            if (is_same(name, ".") || is_same(name, "..")) continue;
            long result = walk_entry(walk, from, to, name, depth);
            /* A running process may have removed it, or put a folder in place of the image's file. */
            if (walk->task == KEEP_FOLDERS && (result == -ENOENT || result == -ENOTDIR)) continue;
            if (result < 0) return result;
        }
    return got;
}

static long walk_tree(struct walk *walk, long from, const char *destination) {
    int to = destination ? open_path(destination, O_DIRECTORY, 0) : -1;
    long result = destination && to < 0 ? to : look_at(from, "", &walk->top);
    if (result == 0) result = sys(lseek, from, 0, 0);
    if (result == 0) result = walk_folder(walk, from, to, 0);
    close_fd(&to);
    return result;
}

/* The overlay keeps its own hold on the tmpfs, which is mounted on `spare` only meanwhile. */
static long mount_overlay(const char *path, long flags, long mode, const char *spare, const char *options) {
    long result = sys(mount, "tmpfs", spare, "tmpfs", flags);
    if (result < 0) return result;
    int folder = open_path(spare, O_DIRECTORY, 0);
    sys(mkdirat, folder, "upper", mode);
    sys(mkdirat, folder, "work", 0700);
    close_fd(&folder);
    result = sys(mount, "overlay", path, "overlay", flags, options);
    sys(umount2, spare, MNT_DETACH);
    return result;
}

long mount_seeded(struct request *request) {
    const i64 *numbers = request->numbers;
    char *path = next_string(request), *options = next_string(request), *spare = next_string(request);
    struct walk measure = {.files_left = numbers[2], .bytes_left = numbers[3], .drops_pid_files = numbers[4]};
    struct walk copy = measure;
    copy.task = COPY;
    int from = open_path(path, O_DIRECTORY, 0); /* this still reaches the files once they are covered */
    long result = from < 0 ? from : walk_tree(&measure, from, 0);
    if (result == TOO_MUCH) {
        result = mount_overlay(path, numbers[0], numbers[1], spare, next_string(request));
    } else if (result == 0) {
        result = sys(mount, "tmpfs", path, "tmpfs", numbers[0], options);
        if (result == 0 && measure.files_left < copy.files_left) result = walk_tree(&copy, from, path);
    }
    close_fd(&from);
    return result;
}

long copy_folders(struct request *request) {
    int from = open_path(next_string(request), O_DIRECTORY, 0);
    char *destination = next_string(request);
    struct walk walk = {KEEP_FOLDERS, request->numbers[0], .skipped = request->body, .skipped_end = request->end};
    long result = from < 0 ? from : walk_tree(&walk, from, destination);
    close_fd(&from);
    return result;
}
