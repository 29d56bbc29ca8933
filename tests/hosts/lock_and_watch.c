/* Reports on the lock and the events of a volume. The guest's busybox has no command for either. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <unistd.h>

int main(void) {
    union {
        struct inotify_event event;
        char bytes[4096];
    } buffer;
    int events = inotify_init(), lock = open("/data/lock", O_RDWR);
    if (lock < 0 || inotify_add_watch(events, "/data", IN_CREATE) < 0) return 1;
    alarm(300); /* so that a lost event ends the test */
    setbuf(stdout, NULL);

    puts(flock(lock, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK ? "busy" : "free");
    if (read(events, &buffer, sizeof buffer) < 0) return 1;
    puts(buffer.event.name);
    puts(flock(lock, LOCK_EX) ? "failed" : "locked");
}
