/* Runs the host's commands, and carries their streams. */
#include "init.h"

#define MAX_STRINGS (1 << 18)
#define PIPE_SIZE (64 << 10) /* by default */
#define PAGE 4096
#define DETACHED (~0U) /* the id of a process that nobody is listening to */
#define HELD (~1U)     /* the id of a tagged process whose output and exit wait for a new listener */

enum stream { IN, OUT, ERR };
enum start_step { STEP_USER = 1, STEP_WORKDIR, STEP_EXEC };
enum program { COMMAND, TAGGED, FILE_SERVER, AGENT_RELAY, CONNECT, LISTEN, PID1 };
enum spawn_number { PROGRAM, TAG, TERMINAL, ROWS, COLUMNS, UID, GID, PATH_COUNT, ARG_COUNT, ENV_COUNT, GROUPS };

struct process {
    u32 id;   /* the host's name for it; 0 marks a free slot */
    int pid;  /* 0 once it has exited */
    int streams[3], is_wide[3];
    int failure; /* a pipe on which the child says why it could not start */
    int terminal;
    u32 tag;
    int has_held_exit, exit_status;
    long unconsumed; /* output that the host has yet to hand on */
    u32 input_request;
    char *input;
    long input_start, input_end;
    long lane_input, lane_input_end;       /* the input that is still on the stream disk */
    long has_lane, lane_start, lane_used;  /* where bulk output goes, in a ring */
};

static struct process processes[MAX_PROCESSES];
static char inputs[MAX_PROCESSES][MAX_BLOCK];
static _Alignas(PAGE) char lane_inputs[LANE_COUNT][MAX_BULK];
static long stream_disk; /* guest/stream_disk.py says why */

static long whole_pages(long size) { return (size + PAGE - 1) & -PAGE; }

static struct process *find_process(u32 id) {
    for (int slot = 0; slot < MAX_PROCESSES; slot++)
        if (processes[slot].id == id) return &processes[slot];
    return 0;
}

static void resize_terminal(struct process *process, long rows, long columns) {
    struct winsize size = {.ws_row = rows, .ws_col = columns};
    sys(ioctl, process->streams[OUT], TIOCSWINSZ, &size);
}

static long open_terminal(struct process *process, int child_ends[3]) {
    int unlocked = 0;
    long master = process->streams[OUT] = open_path("/dev/ptmx", O_RDWR, 0);
    if (master < 0) return master;
    sys(ioctl, master, TIOCSPTLCK, &unlocked);
    struct termios modes;
    sys(ioctl, master, TCGETS, &modes);
    modes.c_iflag |= IUTF8; /* so that a backspace erases a whole character */
    sys(ioctl, master, TCSETS, &modes);
    long copy = process->streams[IN] = sys(fcntl, master, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return copy;
    for (int stream = IN; stream <= ERR; stream++) {
        child_ends[stream] = sys(ioctl, master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
        if (child_ends[stream] < 0) return child_ends[stream];
    }
    return 0;
}

static long open_pipes(struct process *process, int child_ends[3]) {
    for (int stream = IN; stream <= ERR; stream++) {
        int ends[2];
        long result = sys(pipe2, ends, O_CLOEXEC);
        if (result < 0) return result;
        child_ends[stream] = ends[stream != IN];
        process->streams[stream] = ends[stream == IN];
    }
    return 0;
}

static _Noreturn void fail_start(int pipe, int step, long error) {
    int report[2] = {step, -error};
    sys(write, pipe, report, sizeof report);
    for (;;) sys(exit, 127);
}

/* Returns the next `count` strings of a request, as an array that ends in NULL. */
static char **take_strings(struct request *request, long count) {
    static char *strings[MAX_STRINGS], **next = strings;
    char **first = next;
    while (count--) *next++ = next_string(request);
    next++;
    return first;
}

static _Noreturn void become(struct request *request, const int ends[3], int failure) {
    static u32 groups[1 << 16];
    const i64 *numbers = request->numbers;
    long no_signals = 0, result;

    sys(setsid);
    sys(setpriority, PRIO_PROCESS, 0, 0);
    sys(rt_sigprocmask, SIG_SETMASK, &no_signals, 0, sizeof no_signals);
    sys(umask, 022);
    for (int stream = IN; stream <= ERR; stream++) {
        sys(dup3, ends[stream], stream);
        /* Else the user could not open /dev/stdout. */
        if (numbers[UID]) sys(fchown, stream, numbers[UID], -1);
    }
    if (numbers[TERMINAL]) sys(ioctl, IN, TIOCSCTTY);

    if ((result = sys(chdir, next_string(request))) < 0) fail_start(failure, STEP_WORKDIR, result);

    long group_count = request->number_count - GROUPS;
    for (long group = 0; group < group_count; group++) groups[group] = numbers[GROUPS + group];
    if ((result = sys(setgroups, group_count, groups)) < 0 ||
        (result = sys(setgid, numbers[GID])) < 0 || (result = sys(setuid, numbers[UID])) < 0)
        fail_start(failure, STEP_USER, result);

    char **paths = take_strings(request, numbers[PATH_COUNT]);
    char **arguments = take_strings(request, numbers[ARG_COUNT]);
    char **environment = take_strings(request, numbers[ENV_COUNT]);
    if (numbers[PROGRAM] > TAGGED && numbers[PROGRAM] != PID1) {
        sys(close_range, ERR + 1, ~0U); /* as an exec would */
        if (numbers[PROGRAM] == FILE_SERVER) serve_files();
        if (numbers[PROGRAM] == CONNECT) connect_socket(arguments[0]);
        if (numbers[PROGRAM] == LISTEN) listen_socket(arguments[0]);
        relay_agent(arguments[0]);
    }
    sys(prctl, PR_SET_THP_DISABLE, 0);
    long error = -ENOENT;
    for (; *paths; paths++) {
        result = sys(execve, *paths, arguments, environment);
        if (result != -ENOENT && result != -ENOTDIR) error = result;
    }
    fail_start(failure, STEP_EXEC, error);
}

/* Failing an empty one, that of a command which has ended, and whose leftovers hold its pipes. */
static struct process *free_slot(void) {
    struct process *process = find_process(0);
    for (int slot = 0; !process && slot < MAX_PROCESSES; slot++)
        if (!processes[slot].pid) {
            process = &processes[slot];
            close_fd(&process->streams[OUT]);
            close_fd(&process->streams[ERR]);
            process->id = 0;
        }
    return process;
}

static long spawn(struct request *request) {
    const i64 *numbers = request->numbers;
    if (numbers[PATH_COUNT] + numbers[ARG_COUNT] + numbers[ENV_COUNT] + 3 > MAX_STRINGS)
        return -E2BIG;
    struct process *process = free_slot();
    if (!process) return -EAGAIN;
    *process = (struct process){.streams = {-1, -1, -1}, .terminal = numbers[TERMINAL]};

    int child_ends[3] = {-1, -1, -1}, failure[2] = {-1, -1};
    long result = (process->terminal ? open_terminal : open_pipes)(process, child_ends);
    if (result == 0 && process->terminal) resize_terminal(process, numbers[ROWS], numbers[COLUMNS]);
    if (result == 0) result = sys(pipe2, failure, O_CLOEXEC | O_NONBLOCK);
    if (result == 0) {
        int is_in_machine = request->body[0] == '/'; /* a relative folder is one of init's own */
        result = numbers[PROGRAM] == PID1 && !pid1 ? fork_pid1() : fork_command(is_in_machine);
        if (result == 0) become(request, child_ends, failure[1]);
    }

    close_fd(&failure[1]);
    for (int stream = IN; stream <= ERR; stream++) {
        close_fd(&child_ends[stream]);
        if (result < 0) close_fd(&process->streams[stream]);
        else sys(fcntl, process->streams[stream], F_SETFL, O_NONBLOCK);
    }
    if (result < 0) {
        close_fd(&failure[0]);
        return result;
    }
    process->id = request->id;
    process->pid = result;
    process->failure = failure[0];
    process->tag = numbers[TAG];
    memcpy(event_data, &process->pid, sizeof process->pid);
    send_event(REPLY, request->id, 0, sizeof process->pid);
    return REPLY_DEFERRED;
}

static void finish_input(struct process *process, long status) {
    if (process->input_request) send_event(REPLY, process->input_request, status, 0);
    process->input_request = 0;
}

static void close_stream(struct process *process, int stream) {
    if (stream == IN) finish_input(process, -EPIPE);
    close_fd(&process->streams[stream]);
    if (!process->pid && process->streams[OUT] < 0 && process->streams[ERR] < 0) process->id = 0;
}

/* Only for a stream that carries a lot, since a wide pipe can pin that much memory. */
static void widen(struct process *process, int stream) {
    if (!process->is_wide[stream]) sys(fcntl, process->streams[stream], F_SETPIPE_SZ, MAX_BULK);
    process->is_wide[stream] = 1;
}

static long queue_input(struct process *process, struct request *request) {
    long size = request->end - request->body;
    if (process->streams[IN] < 0) return -EPIPE;
    if (process->input_request || size > MAX_BLOCK) return -EINVAL;
    if (size > PIPE_SIZE) widen(process, IN);
    long written = sys(write, process->streams[IN], request->body, size);
    if (written == size) return 0;
    if (written < 0) written = 0; /* feed_input will meet the same error */
    process->input = inputs[process - processes];
    memcpy(process->input, request->body + written, size -= written);
    process->input_request = request->id;
    process->input_start = 0;
    process->input_end = size;
    return REPLY_DEFERRED;
}

static long queue_lane_input(struct process *process, struct request *request) {
    if (process->streams[IN] < 0) return -EPIPE;
    if (process->input_request) return -EINVAL;
    widen(process, IN);
    process->input_request = request->id;
    process->input = lane_inputs[request->numbers[1] / LANE];
    process->input_start = process->input_end = 0;
    process->lane_input = request->numbers[1];
    process->lane_input_end = request->numbers[1] + request->numbers[2];
    return REPLY_DEFERRED;
}

static void feed_input(struct process *process) {
    char *input = process->input;
    if (process->input_start == process->input_end) {
        long size = process->lane_input_end - process->lane_input;
        if (size > MAX_BULK) size = MAX_BULK;
        if (sys(pread64, stream_disk, input, whole_pages(size), process->lane_input) < size) {
            sys(kill, -process->pid, SIGKILL); /* it must not take part of its input for the whole */
            return close_stream(process, IN);
        }
        process->lane_input += size;
        process->input_start = 0;
        process->input_end = size;
    }
    long written = sys(write, process->streams[IN], input + process->input_start, process->input_end - process->input_start);
    if (written == -EAGAIN) return;
    if (written < 0) return close_stream(process, IN);
    if ((process->input_start += written) == process->input_end && process->lane_input == process->lane_input_end)
        finish_input(process, 0);
}

/* The host has read all that is in the ring but `unconsumed` bytes, and those fill less than it. */
static void send_through_lane(struct process *process, u32 kind, const char *data, long size) {
    long padded = whole_pages(size);
    if (process->lane_used + padded > LANE) process->lane_used = 0;
    if (size >= PIPE_SIZE && sys(pwrite64, stream_disk, data, padded, process->lane_start + process->lane_used) == padded) {
        *(u32 *)event_data = process->lane_used;
        process->lane_used += padded;
        return send_event(kind, process->id, size, sizeof(u32));
    }
    for (long piece; size > 0; data += piece, size -= piece) {
        memcpy(event_data, data, piece = size < MAX_BLOCK ? size : MAX_BLOCK);
        send_event(kind, process->id, 0, piece);
    }
}

/* After the exit, output is read and dropped, so that a daemon left behind is not killed by SIGPIPE. */
static long forward_output(struct process *process, int stream) {
    static _Alignas(PAGE) char bulk[MAX_BULK];
    int uses_lane = process->has_lane && process->unconsumed < OUTPUT_WINDOW;
    long got = sys(read, process->streams[stream], uses_lane ? bulk : event_data, uses_lane ? sizeof bulk : MAX_BLOCK);
    if (got <= 0 && got != -EAGAIN) close_stream(process, stream);
    if (got <= 0) return 0;
    if (got >= PIPE_SIZE) widen(process, stream);
    if (process->pid && process->id != DETACHED) {
        u32 kind = stream == OUT ? STDOUT : STDERR;
        uses_lane ? send_through_lane(process, kind, bulk, got) : send_event(kind, process->id, 0, got);
        process->unconsumed += got;
    }
    return got;
}

static void report_exit(struct process *process, int status) {
    process->exit_status = status;
    if ((process->has_held_exit = process->id == HELD)) return;
    /* Bounded by the most that a pipe holds, since a child left behind may write for ever. */
    for (int stream = OUT; stream <= ERR; stream++)
        for (long left = OUTPUT_WINDOW, got = 1; left > 0 && got && process->streams[stream] >= 0; left -= got)
            got = forward_output(process, stream);
    long report_size = sys(read, process->failure, event_data, 2 * sizeof(int));
    close_fd(&process->failure);
    if (process->id != DETACHED) send_event(EXITED, process->id, status, report_size > 0 ? report_size : 0);
    process->pid = 0;
    process->unconsumed = 0;
    close_stream(process, IN);
}

void reap_children(int wait_flags) {
    int status;
    for (long pid; (pid = sys(wait4, -1, &status, wait_flags | __WALL)) > 0;) {
        if (pid == pid1) {
            pid1 = 0;
            if (status == SIGINT) status = 0; /* how the kernel reports that it has powered off */
        }
        for (int slot = 0; slot < MAX_PROCESSES; slot++)
            if (processes[slot].pid == pid && !processes[slot].has_held_exit) report_exit(&processes[slot], status);
    }
}

static long detach_all(void) {
    for (struct process *process = processes; process < processes + MAX_PROCESSES; process++)
        if (process->id) {
            process->id = process->tag && process->pid ? HELD : DETACHED;
            process->input_request = process->unconsumed = process->has_lane = 0;
            close_stream(process, IN);
        }
    return 0;
}

static void unhold(struct process *process, u32 id) {
    process->id = id;
    if (process->has_held_exit) report_exit(process, process->exit_status);
}

static long attach(u32 id, u32 tag) {
    for (struct process *process = processes; process < processes + MAX_PROCESSES; process++)
        if (process->id >= HELD && process->pid && process->tag == tag) {
            send_event(REPLY, id, 0, 0);
            unhold(process, id);
            return REPLY_DEFERRED;
        }
    return -ESRCH;
}

static long release(u32 spared_tag) {
    for (struct process *process = processes; process < processes + MAX_PROCESSES; process++)
        if (process->id == HELD && process->tag != spared_tag) unhold(process, DETACHED);
    return 0;
}

long handle_process_request(struct request *request) {
    if (request->kind == SPAWN) return spawn(request);
    if (request->kind == DETACH_ALL) return detach_all();
    if (request->kind == ATTACH) return attach(request->id, request->numbers[0]);
    if (request->kind == RELEASE) return release(request->numbers[0]);
    if (request->kind == OPEN_STREAM_DISK) {
        stream_disk = open_path(next_string(request), O_RDWR | O_DIRECT, 0);
        return stream_disk < 0 ? stream_disk : 0;
    }
    const i64 *numbers = request->numbers;
    struct process *process = find_process(numbers[0]);
    if (!process || !process->pid) return -ESRCH;
    switch (request->kind) {
    case INPUT:
        return queue_input(process, request);
    case INPUT_FROM_DISK:
        return queue_lane_input(process, request);
    case OUTPUT_TO_DISK:
        process->has_lane = 1;
        process->lane_start = numbers[1];
        return 0;
    case CLOSE_STREAM:
        close_stream(process, numbers[1]);
        return 0;
    case SIGNAL: /* The child has no group of its own until it has called setsid. */
        if (process->pid == pid1) return sys(kill, pid1, numbers[1]); /* it stops its children in order */
        return sys(kill, -process->pid, numbers[1]) == 0 ? 0 : sys(kill, process->pid, numbers[1]);
    case RESIZE:
        resize_terminal(process, numbers[1], numbers[2]);
        return 0;
    case CONSUMED:
        process->unconsumed -= numbers[1];
        return 0;
    case HAS_STARTED: { /* An exec closes the pipe, and a failure writes to it. */
        struct pollfd failure = {process->failure, POLLIN, 0};
        long no_wait[2] = {0, 0};
        sys(ppoll, &failure, 1, no_wait);
        return failure.revents == POLLHUP ? 0 : -EAGAIN;
    }
    }
    return -ENOSYS;
}

/* Fills WATCHES_PER_PROCESS entries a slot, up to the last slot in use. Returns how many slots that is. */
int watch_processes(struct pollfd *watches) {
    int count = MAX_PROCESSES;
    while (count && !processes[count - 1].id) count--;
    for (struct process *process = processes; process < processes + count; process++) {
        int may_send = process->id && process->id != HELD && process->unconsumed < OUTPUT_WINDOW;
        *watches++ = (struct pollfd){process->input_request ? process->streams[IN] : -1, POLLOUT, 0};
        *watches++ = (struct pollfd){may_send ? process->streams[OUT] : -1, POLLIN, 0};
        *watches++ = (struct pollfd){may_send ? process->streams[ERR] : -1, POLLIN, 0};
    }
    return count;
}

void serve_processes(const struct pollfd *watches, int count) {
    for (struct process *process = processes; count--; process++, watches += WATCHES_PER_PROCESS) {
        if (watches[IN].revents & POLLHUP) close_stream(process, IN);
        else if (watches[IN].revents) feed_input(process);
        if (watches[OUT].revents) forward_output(process, OUT);
        if (watches[ERR].revents) forward_output(process, ERR);
    }
}
