/*
 * Serves files on standard input and output, in a child of init that has become the wanted user.
 * guest/file_client.py is the other half, and describes each message.
 */
#include "init.h"

#include <asm/statfs.h>

enum file_request {
    STATUS = 1, LIST, FETCH, OPEN, APPEND, SKIP, LINK, FINISH, FOLDER, UNLINK, SETTLE,
    HOLD_FILE, READ_FILE, WRITE_FILE, SYNC_FILE, CLOSE_FILE, CHANGE, RENAME, HARD_LINK, SYMLINK, SPACE,
};
enum file_flag { ORDER = 1, FLUSH = 2 };

#define MORE 1
#define HOLE 2
#define PATH_ROOM 4096
#define NOT_REGULAR (-ENXIO)

struct record {
    i64 size, seconds;
    u32 nanoseconds, mode, uid, gid, name_size, target_size;
};

struct folder_entry {
    i64 inode, next;
    unsigned short size;
    char type, name[];
};

static struct {
    u32 size;
    unsigned short kind, flags;
    i64 numbers[3];
} asked;

/* Replies are gathered, since each write wakes init and then the host. */
static char replies[2 * MAX_BLOCK];
static long replies_size;

static int file = -1;
static char draft[PATH_ROOM]; /* what FINISH will rename, and any other end removes */

static void drop_draft(void) {
    if (*draft) sys(unlinkat, AT_FDCWD, draft);
    *draft = 0;
}

static _Noreturn void leave(void) {
    drop_draft();
    for (;;) sys(exit, 0);
}

static void receive(void *buffer, long size) {
    for (long got, total = 0; total < size; total += got)
        if ((got = sys(read, 0, (char *)buffer + total, size - total)) <= 0) leave();
}

static void flush(void) {
    if (write_all(1, replies, replies_size) < 0) leave();
    replies_size = 0;
}

/* Where the next reply's data goes. There is always room for MAX_BLOCK bytes. */
static char *reply_data(void) { return replies + replies_size + 2 * sizeof(int); }

static void reply(int status, int size) {
    int header[2] = {size, status};
    memcpy(replies + replies_size, header, sizeof header);
    replies_size += sizeof header + size;
    if (replies_size + sizeof header > MAX_BLOCK) flush();
}

static long look(long folder, const char *path, long flags, struct statx *status) {
    return sys(statx, folder, path, flags, STATX_BASIC_STATS, status);
}

/* Puts a record, a name and a link's target at `to`, and returns their size. */
static long describe(long folder, const char *path, long flags, long name_size, char *to) {
    struct statx status;
    long result = look(folder, path, flags, &status);
    if (result < 0) return result;
    char *name = to + sizeof(struct record);
    if (S_ISLNK(status.stx_mode)) result = sys(readlinkat, folder, path, name + name_size, PATH_ROOM - 1);
    if (result < 0) result = 0; /* /proc has links that cannot be read */
    struct record record = {status.stx_size, status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec,
                            status.stx_mode, status.stx_uid, status.stx_gid, name_size, result};
    memcpy(to, &record, sizeof record);
    memcpy(name, path, name_size);
    return sizeof record + name_size + result;
}

static long list(long folder) {
    static _Alignas(8) char entries[32 << 10];
    long got, size = 0;
    while ((got = sys(getdents64, folder, entries, sizeof entries)) > 0)
        for (long at = 0; at < got; at += ((struct folder_entry *)(entries + at))->size) {
            const char *name = ((struct folder_entry *)(entries + at))->name;
            if (name[0] == '.' && !name[1 + (name[1] == '.')]) continue;
            long added = describe(folder, name, AT_SYMLINK_NOFOLLOW, text_length(name), reply_data() + size);
            if (added == -ENOENT) continue;
            if (added < 0) return added;
            if ((size += added) > MAX_BLOCK - 3 * PATH_ROOM) reply(MORE, size), size = 0;
        }
    return got < 0 ? got : size;
}

/* Replies with a file's cached pages, without copying them. Not every file can do that. */
static long reply_with_pages(long fd, i64 offset) {
    static int ends[2]; /* the size must come first, so the pages wait in a pipe of our own */
    if (!ends[0] && sys(pipe2, ends, 0) == 0) sys(fcntl, ends[0], F_SETPIPE_SZ, MAX_BULK);
    long got = ends[0] ? sys(splice, fd, &offset, ends[1], 0, MAX_BULK) : 0;
    if (got <= 0) return 0;
    int header[2] = {got, MORE};
    memcpy(replies + replies_size, header, sizeof header);
    replies_size += sizeof header;
    flush();
    for (long left = got, moved; left > 0; left -= moved)
        if ((moved = sys(splice, ends[0], 0, 1, 0, left)) <= 0) leave();
    return got;
}

static long fetch(long fd, long offset, long left) {
    for (long got = 0; left > 0; offset += got, left -= got) {
        /* Only after a full block, so that small files do not pay for the pipe. */
        if (got >= MAX_BLOCK && left > MAX_BULK && (got = reply_with_pages(fd, offset))) continue;
        got = sys(pread64, fd, reply_data(), left < MAX_BLOCK ? left : MAX_BLOCK, offset);
        if (got <= 0 || got == left) return got;
        reply(MORE, got);
    }
    return 0;
}

/* Like fetch, but sends only the size of each hole. Where seeking fails, the rest is data. */
static long fetch_sparse(long fd, long offset, long end) {
    for (;;) {
        long data = sys(lseek, fd, offset, 3 /* SEEK_DATA */);
        if (data == -ENXIO) data = sys(lseek, fd, 0, 2 /* SEEK_END */);
        if (data > end) data = end;
        if (data > offset) {
            i64 size = data - offset;
            memcpy(reply_data(), &size, sizeof size);
            reply(HOLE, sizeof size);
            offset = data;
        }
        long hole = sys(lseek, fd, offset, 4 /* SEEK_HOLE */);
        if (hole <= offset || hole >= end) return fetch(fd, offset, end - offset);
        long got = fetch(fd, offset, hole - offset);
        if (got <= 0) return got;
        reply(MORE, got);
        offset = hole;
    }
}

/* It looks first, because merely opening a device can act on it. */
static long open_regular(const char *path, long flags, long mode) {
    struct statx status;
    if (look(AT_FDCWD, path, 0, &status) == 0 && !S_ISREG(status.stx_mode))
        return S_ISDIR(status.stx_mode) ? -EISDIR : NOT_REGULAR;
    return open_path(path, flags | O_NONBLOCK, mode);
}

static long keep_draft(const char *path, long result) {
    if (result >= 0) memcpy(draft, path, text_length(path) + 1); /* the kernel took it, so it fits */
    return result;
}

static long finish(const char *path, long mode, long seconds, long nanoseconds) {
    struct timespec times[2] = {{0, UTIME_OMIT}, {seconds, nanoseconds}};
    const char *made = *draft ? draft : path;
    long result = mode < 0 ? 0 : file >= 0 ? sys(fchmod, file, mode) : sys(fchmodat, AT_FDCWD, made, mode);
    if (result == 0 && file >= 0) result = sys(close, file);
    file = -1;
    if (result == 0) result = sys(utimensat, AT_FDCWD, made, times, AT_SYMLINK_NOFOLLOW);
    if (result == 0 && *draft) result = sys(renameat2, AT_FDCWD, draft, AT_FDCWD, path);
    if (result == 0) *draft = 0;
    return result;
}

static long write_at(long fd, long offset, const char *data, long size) {
    for (long written; size > 0; offset += written, data += written, size -= written)
        if ((written = sys(pwrite64, fd, data, size, offset)) < 0) return written;
    return 0;
}

static long change(long fd, const char *path, long follow, const char *data) {
    struct { i64 size, uid, gid, mode; struct timespec times[2]; } to;
    struct statx status;
    long result = 0, flags = follow ? 0 : AT_SYMLINK_NOFOLLOW;
    memcpy(&to, data, sizeof to);
    /* By path, the size and the mode can be set only through a symlink. */
    if (!follow && (to.size >= 0 || to.mode >= 0) && look(AT_FDCWD, path, flags, &status) == 0 && S_ISLNK(status.stx_mode))
        return -EOPNOTSUPP;
    if (to.size >= 0) result = fd < 0 ? sys(truncate, path, to.size) : sys(ftruncate, fd, to.size);
    if (result == 0 && (to.uid >= 0 || to.gid >= 0))
        result = fd < 0 ? sys(fchownat, AT_FDCWD, path, to.uid, to.gid, flags) : sys(fchown, fd, to.uid, to.gid);
    if (result == 0 && to.mode >= 0) result = fd < 0 ? sys(fchmodat, AT_FDCWD, path, to.mode) : sys(fchmod, fd, to.mode);
    if (result == 0) result = fd < 0 ? sys(utimensat, AT_FDCWD, path, to.times, flags) : sys(utimensat, fd, 0, to.times);
    return result;
}

/* Returns -errno, or the size of the last reply's data. */
static long carry_out(const char *path, const char *other, const char *data, long size) {
    const i64 *numbers = asked.numbers;
    long fd, result;
    switch (asked.kind) {
    case STATUS:
        return describe(AT_FDCWD, path, numbers[0] ? 0 : AT_SYMLINK_NOFOLLOW, 0, reply_data());
    case LIST:
    case FETCH:
        fd = asked.kind == LIST ? open_path(path, O_RDONLY | O_DIRECTORY, 0) : open_regular(path, O_RDONLY, 0);
        if (fd < 0) return fd;
        result = asked.kind == LIST ? list(fd)
                 : numbers[2]       ? fetch_sparse(fd, numbers[0], numbers[0] + numbers[1])
                                    : fetch(fd, numbers[0], numbers[1]);
        sys(close, fd);
        return result;
    case OPEN:
        file = *other ? keep_draft(other, open_path(other, O_WRONLY | O_CREAT | O_EXCL, numbers[0]))
                      : open_regular(path, O_WRONLY | O_CREAT | O_TRUNC, numbers[0]);
        return file < 0 ? file : 0;
    case APPEND:
        return write_all(file, data, size);
    case SKIP:
        result = sys(lseek, file, numbers[0], 1 /* SEEK_CUR */);
        return result < 0 ? result : sys(ftruncate, file, result);
    case LINK:
        return keep_draft(other, sys(symlinkat, data, AT_FDCWD, other));
    case FINISH:
        return finish(path, numbers[0], numbers[1], numbers[2]);
    case FOLDER:
        return sys(mkdirat, AT_FDCWD, path, numbers[0]);
    case UNLINK:
        return sys(unlinkat, AT_FDCWD, path, numbers[0] ? AT_REMOVEDIR : 0);
    case SETTLE:
        return 0;
    case HOLD_FILE:
        if ((fd = open_path(path, numbers[0] | O_NONBLOCK, numbers[1])) < 0) return fd;
        memcpy(reply_data(), &fd, sizeof(int));
        return sizeof(int);
    case READ_FILE:
        return fetch(numbers[0], numbers[1], numbers[2]);
    case WRITE_FILE:
        return write_at(numbers[0], numbers[1], data, size);
    case SYNC_FILE:
        return sys(fsync, numbers[0]);
    case CLOSE_FILE:
        return sys(close, numbers[0]);
    case CHANGE:
        return change(numbers[0], path, numbers[1], data);
    case RENAME:
        return sys(renameat2, AT_FDCWD, data, AT_FDCWD, path);
    case HARD_LINK:
        return sys(linkat, AT_FDCWD, data, AT_FDCWD, path);
    case SYMLINK:
        return sys(symlinkat, data, AT_FDCWD, path);
    case SPACE:
        result = sys(statfs, path, reply_data());
        return result < 0 ? result : (long)sizeof(struct statfs);
    }
    return -ENOSYS;
}

_Noreturn void serve_files(void) {
    static char body[2 * MAX_BLOCK];
    for (int stream = 0; stream < 2; stream++) sys(fcntl, stream, F_SETPIPE_SZ, 2 * MAX_BLOCK);
    for (;;) {
        receive(&asked, sizeof asked);
        if (asked.size >= sizeof body) leave();
        receive(body, asked.size);
        body[asked.size] = 0;
        char *other = body + text_length(body) + 1, *data = other + text_length(other) + 1;
        long result = carry_out(body, other, data, body + asked.size - data);
        if (!(asked.flags & ORDER)) {
            reply(result < 0 ? result : 0, result < 0 ? 0 : result);
            if (asked.flags & FLUSH) flush();
        } else if (result < 0) {
            /* Later orders count on this one: a file that was cut short must not be renamed. */
            drop_draft();
            memcpy(reply_data(), body, text_length(body));
            reply(result, text_length(body));
            flush();
            leave();
        }
    }
}
