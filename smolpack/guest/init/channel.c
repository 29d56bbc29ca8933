/* Framing on the virtio-serial port. */
#include "init.h"

#define PORT_ATTEMPTS 120 /* each waits a millisecond longer: seven seconds in all */

int channel = -1;

static struct {
    u32 size, kind, id;
    int status;
    char data[MAX_BLOCK];
} event;
char *const event_data = event.data;

/* The port's name holds its device's number, which depends on the machine's other devices. */
long open_port(int number) {
    char one_digit[] = "/dev/vport0p0", two_digits[] = "/dev/vport00p0";
    one_digit[12] = two_digits[13] = '0' + number;
    for (int attempt = 1; attempt <= PORT_ATTEMPTS; nap(attempt++)) {
        for (int device = 0; device < 32; device++) {
            one_digit[10] = two_digits[11] = '0' + device % 10;
            two_digits[10] = '0' + device / 10;
            long port = open_path(device < 10 ? one_digit : two_digits, O_RDWR, 0);
            if (port >= 0) return port;
        }
    }
    return -ENODEV;
}

void open_channel(void) {
    if ((channel = open_port(1)) < 0)
        give_up("no virtio-serial port", "the kernel needs VIRTIO_MMIO and VIRTIO_CONSOLE");
}

static void receive(void *buffer, long size) {
    for (char *next = buffer; size > 0;) {
        long got = sys(read, channel, next, size);
        if (got <= 0) { /* the port reads as empty until the host's end is announced */
            nap(1);
            continue;
        }
        next += got;
        size -= got;
    }
}

struct request receive_request(void) {
    static i64 payload[MAX_REQUEST / sizeof(i64)];
    struct { u32 size, kind, id, number_count; } header;
    receive(&header, sizeof header);
    if (header.size > MAX_REQUEST) give_up("bad request", "too long");
    receive(payload, header.size);
    return (struct request){
        .kind = header.kind,
        .id = header.id,
        .numbers = payload,
        .number_count = header.number_count,
        .body = (char *)(payload + header.number_count),
        .end = (char *)payload + header.size,
    };
}

char *next_string(struct request *request) {
    char *string = request->body;
    request->body += text_length(string) + 1;
    return string;
}

void send_event(u32 kind, u32 id, int status, long data_size) {
    event.size = data_size;
    event.kind = kind;
    event.id = id;
    event.status = status;
    write_all(channel, (char *)&event, sizeof event - MAX_BLOCK + data_size);
}
