/*
 * Relays /dev/fuse to the host's volume server. volumes/protocol.py describes each message.
 *
 * The relay is threads of init, so nothing in the guest can kill it, and it outlives every
 * process that has files to write.
 */
#include "init.h"

#include <linux/fuse.h>
#include <linux/futex.h>
#include <linux/mman.h>
#include <linux/openat2.h>

#define PAGE (64 << 10) /* a multiple of any page size, for direct I/O */
#define HUGE_PAGE (2 << 20)
#define SLOT_SIZE (1 << 20)
#define SLOTS 16
#define LARGE (32 << 10) /* smaller data is quicker through the port than through the window */
#define LANES 2 /* volumes/outbox.py says why */
#define MAX_TASKS (48 << 10)

enum to_host { REQUEST, REPLAYED, DONE };
enum to_guest { MESSAGE, TASKS };
enum task {
    NOTIFY, CREATE, MODIFY, CLOSE_WRITE, TOUCH, DELETE, RENAME, FLUSH, PAUSE, CONTINUE, WRITE_PAGES, DROP_CACHES,
};

struct frame {
    u32 size;
    unsigned short kind, number; /* a slot, counted from 1, a lane, or a task's file mode */
};

static int fuse, port, window, top, tasks[LANES][2];
static u32 worker, port_lock, busy_slots;
static volatile u32 page_writes;
static struct {
    char request[PAGE + SLOT_SIZE + PAGE], reply[PAGE + SLOT_SIZE];
    char incoming[SLOT_SIZE * 3 / 2], batches[LANES][MAX_TASKS], stacks[2 + LANES][PAGE / 4];
} *memory;
_Static_assert(sizeof *memory <= 2 * HUGE_PAGE, "allocate() is too small");

static void lock_port(void) {
    if (__atomic_exchange_n(&port_lock, 1, __ATOMIC_ACQUIRE))
        while (__atomic_exchange_n(&port_lock, 2, __ATOMIC_ACQUIRE)) sys(futex, &port_lock, FUTEX_WAIT_PRIVATE, 2);
}

static void unlock_port(void) {
    if (__atomic_exchange_n(&port_lock, 0, __ATOMIC_RELEASE) == 2) sys(futex, &port_lock, FUTEX_WAKE_PRIVATE, 1);
}

/* Returns 0 if every slot is in use. The reply to the request frees the slot. */
static int take_slot(void) {
    int slot = __builtin_ffs(~__atomic_load_n(&busy_slots, __ATOMIC_ACQUIRE));
    if (slot > SLOTS) return 0;
    __atomic_fetch_or(&busy_slots, 1 << (slot - 1), __ATOMIC_RELAXED);
    return slot;
}

static void free_slot(int slot) { __atomic_fetch_and(&busy_slots, ~(1 << (slot - 1)), __ATOMIC_RELEASE); }

static int move_slot(long call, int slot, char *data, long size) {
    size = (size + 4095) & ~4095L;
    return system_call(call, window, (long)data, size, (slot - 1L) * SLOT_SIZE, 0) == size;
}

static _Noreturn void forward_requests(void) {
    /* The data of a write begins on a page. */
    const long before_data = sizeof(struct fuse_in_header) + sizeof(struct fuse_write_in);
    struct fuse_in_header *request = (void *)(memory->request + PAGE - before_data);
    struct frame *frame = (struct frame *)request - 1;
    sys(prctl, PR_SET_IO_FLUSHER, 1);
    for (;;) {
        long size = sys(read, fuse, request, SLOT_SIZE + PAGE);
        if (size == -ENODEV) sys(exit, 0);
        if (size <= 0) continue;
        u32 opcode = request->opcode;
        if (opcode == FUSE_FLUSH || opcode == FUSE_RELEASE || opcode == FUSE_IOCTL) {
            /* The answer never varies, so the caller need not wait for the host. */
            struct fuse_out_header reply = {sizeof reply, opcode == FUSE_IOCTL ? -ENOTTY : 0, request->unique};
            sys(write, fuse, &reply, sizeof reply);
            if (reply.error) continue;
        }
        int has_data = opcode == FUSE_READ || opcode == FUSE_WRITE; /* both have the size in one place */
        long data_size = has_data ? ((struct fuse_read_in *)(request + 1))->size : 0;
        if (opcode == FUSE_WRITE && ((struct fuse_write_in *)(request + 1))->write_flags & FUSE_WRITE_CACHE)
            page_writes++;
        lock_port(); /* first, because the window is not saved with a paused guest */
        int slot = data_size >= LARGE ? take_slot() : 0;
        if (slot && opcode == FUSE_WRITE) {
            if (move_slot(__NR_pwrite64, slot, memory->request + PAGE, data_size)) size = before_data;
            else free_slot(slot), slot = 0;
        }
        *frame = (struct frame){size, request->pid == worker ? REPLAYED : REQUEST, slot};
        write_all(port, (char *)frame, sizeof *frame + size);
        unlock_port();
    }
}

static void deliver(struct frame frame, char *message) {
    struct fuse_out_header header;
    memcpy(&header, message, sizeof header);
    if (header.len > frame.size) {
        if (!move_slot(__NR_pread64, frame.number, memory->reply + PAGE, header.len - sizeof header))
            header.len = sizeof header, header.error = -EIO;
        message = memcpy(memory->reply + PAGE - sizeof header, &header, sizeof header);
    }
    if (frame.number) free_slot(frame.number);
    sys(write, fuse, message, header.len);
}

/* This thread must never wait for a lock in the filesystem, whose holder may be waiting for a reply. */
static _Noreturn void receive_replies(void) {
    sys(prctl, PR_SET_IO_FLUSHER, 1);
    for (long start = 0, end = 0;;) {
        long got = sys(read, port, memory->incoming + end, sizeof memory->incoming - end);
        if (got <= 0) nap(100); /* the host's end is closed */
        else end += got;
        for (struct frame frame; end - start >= (long)sizeof frame; start += sizeof frame + frame.size) {
            memcpy(&frame, memory->incoming + start, sizeof frame);
            if (end - start < (long)sizeof frame + frame.size) break;
            if (frame.kind == TASKS) write_all(tasks[frame.number][1], memory->incoming + start, sizeof frame + frame.size);
            else deliver(frame, memory->incoming + start + sizeof frame);
        }
        if (start == end || start > SLOT_SIZE / 4) {
            memcpy(memory->incoming, memory->incoming + start, end - start); /* ours copies forwards */
            end -= start;
            start = 0;
        }
    }
}

/* A symlink could lead out of the volume, to where a replayed change would really happen. */
static long open_folder(const char *path) {
    struct open_how how = {O_PATH | O_DIRECTORY | O_CLOEXEC, 0, RESOLVE_NO_SYMLINKS | RESOLVE_NO_XDEV};
    return sys(openat2, top, path, &how, sizeof how);
}

/* Repeats a change that the host made, which raises its event. The server only pretends to obey. */
static void replay(int task, int mode, struct request strings) {
    struct timespec modified[2] = {{0, UTIME_OMIT}, {0, 0}};
    int folder = open_folder(next_string(&strings)), other = -1;
    const char *name = next_string(&strings);
    if (folder < 0) return;
    switch (task) {
    case CREATE:
        if (S_ISDIR(mode)) sys(mkdirat, folder, name, 0);
        else if (S_ISLNK(mode)) sys(symlinkat, ".", folder, name);
        else sys(mknodat, folder, name, mode);
        break;
    case CLOSE_WRITE:
        other = sys(openat, folder, name, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        __attribute__((fallthrough));
    case MODIFY:
    case TOUCH:
        sys(utimensat, folder, name, task == TOUCH ? 0 : modified, AT_SYMLINK_NOFOLLOW);
        break;
    case DELETE:
        sys(unlinkat, folder, name, S_ISDIR(mode) ? AT_REMOVEDIR : 0);
        break;
    case RENAME:
        other = open_folder(next_string(&strings));
        sys(renameat2, other, next_string(&strings), folder, name);
    }
    close_fd(&other);
    close_fd(&folder);
}

/* Requests are answered in order. A page's write is not queued until its previous write has ended. */
static void flush_requests(void) {
    long ignored[16];
    u32 before = page_writes;
    sys(fstatfs, top, ignored);
    if (page_writes != before) sys(fstatfs, top, ignored);
}

static void write_pages(void) {
    int folder = sys(openat, top, ".", O_RDONLY | O_CLOEXEC);
    sys(syncfs, folder);
    close_fd(&folder);
}

static void read_pipe(int pipe, void *buffer, long size) {
    for (long got; size > 0; size -= got, buffer = (char *)buffer + got)
        if ((got = sys(read, pipe, buffer, size)) < 0) got = 0;
}

/* Does what may block. The host sends no more tasks until it hears that these are done. */
static _Noreturn void do_tasks(int lane) {
    char *first = memory->batches[lane];
    for (int is_paused = 0;;) {
        struct frame batch, task, done = {0, DONE, lane};
        read_pipe(tasks[lane][0], &batch, sizeof batch);
        read_pipe(tasks[lane][0], first, batch.size);
        for (char *next = first; next < first + batch.size; next += task.size) {
            memcpy(&task, next, sizeof task);
            next += sizeof task;
            if (task.kind == NOTIFY) sys(write, fuse, next, task.size);
            else if (task.kind == FLUSH) flush_requests();
            else if (task.kind == WRITE_PAGES) write_pages();
            else if (task.kind == DROP_CACHES) write_file("/proc/sys/vm/drop_caches", 0, 0, "2", 1);
            else if (task.kind == PAUSE) lock_port(), is_paused = 1;
            else if (task.kind == CONTINUE) unlock_port(), is_paused = 0;
            else replay(task.kind, task.number, (struct request){.body = next});
        }
        if (!is_paused) lock_port();
        write_all(port, (char *)&done, sizeof done);
        if (!is_paused) unlock_port();
    }
}

static _Noreturn void do_any_tasks(void) { do_tasks(0); }
static _Noreturn void do_page_tasks(void) { do_tasks(1); }

/* In huge pages, a slot is one piece for the disk to move, not 256. */
static long allocate(void) {
    long start = sys(mmap, 0, 3 * HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (start < 0) return start;
    memory = (void *)((start + HUGE_PAGE - 1) & -HUGE_PAGE);
    sys(madvise, memory, 2 * HUGE_PAGE, MADV_DONTFORK); /* each command's start would copy its tables */
    sys(madvise, memory, 2 * HUGE_PAGE, MADV_HUGEPAGE);
    sys(prctl, PR_SET_THP_DISABLE, 0);
    sys(madvise, memory, 2 * HUGE_PAGE, MADV_POPULATE_WRITE);
    return sys(prctl, PR_SET_THP_DISABLE, 1);
}

long serve_volumes(struct request *request) {
    const char *disk = next_string(request), *target = next_string(request), *options = next_string(request);
    long result;
    if ((port = open_port(2)) < 0) return port;
    if ((window = open_path(disk, O_RDWR | O_DIRECT, 0)) < 0) return window;
    if ((fuse = open_path("/dev/fuse", O_RDWR, 0)) < 0) return fuse;
    if ((result = sys(dup3, fuse, request->numbers[0], O_CLOEXEC)) < 0) return result; /* as `options` says */
    result = sys(mount, "smolpack", target, "fuse.smolpack", MS_NODEV, options);
    sys(close, request->numbers[0]);
    if (result < 0) return result;
    for (int lane = 0; lane < LANES; lane++)
        if ((result = sys(pipe2, tasks[lane], O_CLOEXEC)) < 0) return result;
    if ((top = open_path(target, O_PATH, 0)) < 0) return top;
    if ((result = allocate()) < 0) return result;
    void (*const threads[])(void) = {do_any_tasks, do_page_tasks, receive_replies, forward_requests};
    for (int number = 0; number < 2 + LANES; number++) {
        if ((result = start_thread(threads[number], memory->stacks[number] + sizeof *memory->stacks)) < 0) return result;
        if (!number) worker = result;
    }
    return 0;
}
