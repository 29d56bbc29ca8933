/* The channel to the host. guest/protocol.py is the other half, and describes each message. */
#pragma once

#include "sys.h"

enum request_kind {
    PING = 1, SET_CLOCK, MOUNT, MAKE_FOLDER, MAKE_LINK, ADOPT, READ, WRITE, IOCTL, ENTER_ROOT,
    SPAWN, INPUT, CLOSE_STREAM, SIGNAL, RESIZE, CONSUMED, END_ALL, SIGNAL_ALL, SYNC, REMOVE,
    HOLD, DETACH_ALL, ATTACH, SERVE_VOLUMES, RELEASE, IS_CURRENT,
    MAKE_DEVICE, WATCH, FREEZE_CGROUPS, HAS_STARTED, MOUNT_SEEDED, COPY_FOLDERS, MOUNT_STORAGE,
    CACHE_FILE, OPEN_STREAM_DISK, INPUT_FROM_DISK, OUTPUT_TO_DISK,
};
enum event_kind { REPLY = 1, STDOUT, STDERR, EXITED, APPEARED };

#define MAX_REQUEST (4 << 20)
#define MAX_BLOCK (128 << 10)
#define MAX_PROCESSES 256
#define OUTPUT_WINDOW (1 << 20)
#define LANE (3 << 20)
#define LANE_COUNT 8
#define MAX_BULK (512 << 10)
#define WATCHES_PER_PROCESS 3

/* A handler returns this when it will send the reply itself. */
#define REPLY_DEFERRED 1

struct request {
    u32 kind, id;
    const i64 *numbers;
    long number_count;
    char *body, *end; /* strings, each ending in NUL, and then data */
};

/* channel.c */
extern int channel;
extern char *const event_data; /* room for MAX_BLOCK bytes */
long open_port(int number);
void open_channel(void);
struct request receive_request(void);
char *next_string(struct request *request);
void send_event(u32 kind, u32 id, int status, long data_size);

/* process.c */
long handle_process_request(struct request *request);
int watch_processes(struct pollfd *watches);
void serve_processes(const struct pollfd *watches, int count);
void reap_children(int wait_flags);

/* files.c, agent.c, sockets.c: what a child runs in place of a command */
_Noreturn void serve_files(void);
_Noreturn void relay_agent(const char *path);
_Noreturn void connect_socket(const char *hex);
_Noreturn void listen_socket(const char *hex);

/* modules.c */
void load_boot_modules(void);
_Noreturn void modprobe(char **arguments);

/* pid1.c */
extern int pid1;
long fork_pid1(void);
long fork_command(int is_in_machine);
long freeze_cgroups(const char *value);

/* seeds.c */
long mount_seeded(struct request *request);
long copy_folders(struct request *request);

/* storage.c */
long mount_storage(struct request *request);

/* volumes.c */
long serve_volumes(struct request *request);

/* init.c */
long read_file(const char *path, char *buffer, long size, long offset);
void complain(const char *what, const char *detail);
long write_file(const char *path, long flags, long mode, const char *data, long size);
_Noreturn void give_up(const char *what, const char *detail);
