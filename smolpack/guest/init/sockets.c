/*
 * Connects and listens for the host, in a child of init that has become the wanted user.
 * guest/sockets.py is the other half, and describes each message.
 */
#include "init.h"

#define AF_UNIX 1
#define AF_INET6 10
#define SOCK_STREAM 1
#define SOL_SOCKET 1
#define SO_REUSEADDR 2
#define SO_COOKIE 57
#define IPPROTO_TCP 6
#define TCP_NODELAY 1
#define IPPROTO_IPV6 41
#define IPV6_V6ONLY 26
#define SHUT_WR 1
#define BACKLOG 4096
#define SOCKET 3 /* the first free descriptor */

static struct {
    i64 cookie; /* the kernel's name for a listening socket, which is never used again */
    int pid;    /* the process that holds that socket */
    int status, type, size;
    struct { unsigned short family; char path[110]; } address;
} order;

static const int on = 1;

static void read_order(const char *hex) {
    unsigned char *bytes = (unsigned char *)&order;
    for (unsigned long at = 0; hex[at] && at < 2 * sizeof order; at++)
        bytes[at / 2] = bytes[at / 2] << 4 | (hex[at] <= '9' ? hex[at] - '0' : hex[at] - 'a' + 10);
}

static void answer(long result) {
    order.status = result < 0 ? result : 0;
    write_all(1, (char *)&order, sizeof order);
    if (result < 0) sys(exit, 1);
}

static i64 cookie_of(int fd) {
    i64 cookie = 0;
    int size = sizeof cookie;
    sys(getsockopt, fd, SOL_SOCKET, SO_COOKIE, &cookie, &size);
    return cookie;
}

static long dial(void) {
    long fd = sys(socket, order.address.family, order.type);
    long result = fd < 0 ? fd : sys(connect, fd, &order.address, order.size);
    return result < 0 ? result : fd;
}

/* Init cannot pass a descriptor between its children, so this one borrows the listener's. */
static long take_call(void) {
    int holder = sys(pidfd_open, order.pid), listener = sys(pidfd_getfd, holder, SOCKET);
    if (listener < 0 || cookie_of(listener) != order.cookie) return -ESRCH;
    struct pollfd watches[3] = {{0, POLLIN, 0}, {holder, POLLIN, 0}, {listener, POLLIN, 0}};
    while (sys(ppoll, watches, 3) < 0) {}
    if (watches[0].revents || watches[1].revents) return -ESRCH; /* the host or the holder has gone */
    order.size = sizeof order.address;
    long result = sys(accept, listener, &order.address, &order.size);
    sys(close, listener);
    return result;
}

/* Returns whether it was the writing that failed. */
static int copy(int from, int to, char *buffer, i64 *total) {
    for (long got; (got = sys(read, from, buffer, MAX_BLOCK)) > 0; *total += got)
        if (write_all(to, buffer, got) < 0) return 1;
    return 0;
}

static void end_direction(void) {
    static _Atomic int ended;
    if (ended++) sys(exit_group, 0);
}

static void copy_input(void) {
    static char buffer[MAX_BLOCK];
    struct pollfd output = {1, 0, 0};
    copy(0, SOCKET, buffer, &(i64){0});
    sys(shutdown, SOCKET, SHUT_WR);
    sys(close, 0);
    end_direction();
    while (sys(ppoll, &output, 1) < 0) {} /* until the host has closed that too */
    for (;;) sys(exit_group, 0);
}

/* Each direction has a thread, and the process ends when both have. */
_Noreturn void connect_socket(const char *hex) {
    static _Alignas(16) char stack[16 << 10], buffer[MAX_BLOCK];
    long broken_pipe = 1L << (SIGPIPE - 1);
    sys(rt_sigprocmask, SIG_BLOCK, &broken_pipe, 0, sizeof broken_pipe);
    read_order(hex);
    long result = order.pid ? take_call() : dial();
    if (result > SOCKET) sys(dup3, result, SOCKET), sys(close, result);
    answer(result);
    sys(setsockopt, SOCKET, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    for (int stream = 0; stream < 2; stream++) sys(fcntl, stream, F_SETPIPE_SZ, MAX_BLOCK);
    if (start_thread(copy_input, stack + sizeof stack) < 0) sys(exit, 1);
    i64 total = 0;
    if (copy(SOCKET, 1, buffer, &total)) sys(exit_group, 1); /* the peer gets a reset */
    write_all(2, (char *)&total, sizeof total);
    end_direction();
    for (;;) sys(exit, 0);
}

static int is_abandoned_socket(void) {
    struct statx status;
    return order.address.family == AF_UNIX &&
           sys(statx, AT_FDCWD, order.address.path, AT_SYMLINK_NOFOLLOW, STATX_TYPE, &status) == 0 &&
           S_ISSOCK(status.stx_mode) && dial() == -ECONNREFUSED;
}

_Noreturn void listen_socket(const char *hex) {
    read_order(hex);
    sys(umask, 0177);
    long result = sys(socket, order.address.family, SOCK_STREAM);
    sys(setsockopt, SOCKET, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (order.address.family == AF_INET6) sys(setsockopt, SOCKET, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on);
    if (is_abandoned_socket()) sys(unlinkat, AT_FDCWD, order.address.path);
    if (result >= 0) result = sys(bind, SOCKET, &order.address, order.size);
    if (result >= 0) result = sys(listen, SOCKET, BACKLOG);
    order.cookie = cookie_of(SOCKET);
    sys(getsockname, SOCKET, &order.address, &order.size);
    order.pid = sys(getpid);
    answer(result);

    char ignored;
    sys(read, 0, &ignored, 1);
    sys(shutdown, SOCKET, 0 /* SHUT_RD */); /* another process may hold a copy */
    if (is_abandoned_socket()) sys(unlinkat, AT_FDCWD, order.address.path);
    for (;;) sys(exit, 0);
}
