/* The little that init needs from a C library, on the kernel's own headers. */
#pragma once

#include <asm/ioctls.h>
#include <asm/poll.h>
#include <asm/signal.h>
#include <asm/termios.h>
#include <asm/unistd.h>
#include <linux/errno.h>
#include <linux/fcntl.h>
#include <linux/inotify.h>
#include <linux/mman.h>
#include <linux/mount.h>
#include <linux/openat2.h>
#include <linux/prctl.h>
#include <linux/reboot.h>
#include <linux/resource.h>
#include <linux/sched.h>
#include <linux/signalfd.h>
#include <linux/stat.h>
#include <linux/time.h>
#include <linux/wait.h>

typedef __u32 u32;
typedef __s64 i64;

#define UTIME_OMIT ((1 << 30) - 2)
#define THREAD_FLAGS (CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD)

/* A system call. It returns -errno on failure, and absent arguments are zero. */
#define sys(name, ...) sys_padded(__NR_##name, ##__VA_ARGS__, 0, 0, 0, 0, 0)
#define sys_padded(number, a, b, c, d, e, ...) \
    system_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e))

#if defined(__x86_64__)
static inline long system_call(long number, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

/* Returns the thread's id. `run` must not return. */
static inline long start_thread(void (*run)(void), char *stack_top) {
    long result = __NR_clone;
    __asm__ volatile("syscall\ntest %%rax, %%rax\njnz 1f\ncall *%%rbx\n1:"
                     : "+a"(result)
                     : "D"((long)THREAD_FLAGS), "S"(stack_top), "b"(run)
                     : "rcx", "r11", "memory");
    return result;
}
#define ENTRY_POINT ".globl _start\n_start: mov %rsp, %rdi\nand $-16, %rsp\ncall run_init"
#elif defined(__aarch64__)
static inline long system_call(long number, long a, long b, long c, long d, long e) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b,
                     x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e,
                     x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
}

static inline long start_thread(void (*run)(void), char *stack_top) {
    register long x8 __asm__("x8") = __NR_clone, x0 __asm__("x0") = THREAD_FLAGS,
                     x1 __asm__("x1") = (long)stack_top, x9 __asm__("x9") = (long)run;
    __asm__ volatile("svc 0\ncbnz x0, 1f\nblr x9\n1:" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x9) : "memory");
    return x0;
}
#define ENTRY_POINT ".globl _start\n_start: mov x0, sp\nbl run_init"
#endif

static inline long open_path(const char *path, long flags, long mode) {
    return sys(openat, AT_FDCWD, path, flags | O_CLOEXEC | O_NOCTTY, mode);
}

static inline void close_fd(int *fd) {
    if (*fd >= 0) sys(close, *fd);
    *fd = -1;
}

static inline long text_length(const char *text) {
    long length = 0;
    while (text[length]) length++;
    return length;
}

static inline long write_all(int fd, const char *data, long size) {
    while (size > 0) {
        long written = sys(write, fd, data, size);
        if (written == -EINTR) continue;
        if (written < 0) return written;
        data += written;
        size -= written;
    }
    return 0;
}

static inline void nap(long milliseconds) {
    struct timespec duration = {0, milliseconds * 1000000};
    sys(nanosleep, &duration);
}

/* The compiler emits calls to these two. */
void *memcpy(void *to, const void *from, unsigned long size);
void *memset(void *to, int byte, unsigned long size);
