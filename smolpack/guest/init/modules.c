/* Loads the kit's modules: a few at boot, and the others when the kernel or a user asks for one. */
#include "init.h"

static long load(const char *path) {
    long fd = open_path(path, O_RDONLY, 0), result = sys(finit_module, fd, "", 0);
    sys(close, fd);
    return result;
}

/* /modules.load holds paths, each ending in NUL, with every module after those that it needs. */
void load_boot_modules(void) {
    static char paths[1 << 16];
    long size = read_file("/modules.load", paths, sizeof paths - 1, 0);
    for (char *path = paths; path < paths + size; path += text_length(path) + 1)
        if (load(path) < 0) complain("cannot load", path);
}

/* Returns the rest of the line, if its first word is the name. A dash is the same as an underscore. */
static char *after_name(char *line, const char *name) {
    for (; *name; name++, line++)
        if (*line != (*name == '-' ? '_' : *name)) return 0;
    return *line == ' ' ? line : 0;
}

static int load_unless_loaded(const char *name, long length) {
    char loaded[128] = "/sys/module/", file[128] = "";
    if (length > 64) return 0;
    memcpy(loaded + text_length(loaded), name, length);
    memcpy(loaded + text_length(loaded), "/initstate", sizeof "/initstate");
    memcpy(file, name, length);
    memcpy(file + length, ".ko", sizeof ".ko");
    /* The kernel would check a module's signature before it noticed that it has the module. */
    char state;
    if (read_file(loaded, &state, 1, 0) == 1 && state == 'l') return 1;
    long result = load(file);
    return result == 0 || result == -EEXIST;
}

/* The last argument is a module or an alias. The index, in spec/machine.md, is beside this program. */
_Noreturn void modprobe(char **arguments) {
    static char index[1 << 20];
    char **last = arguments, *program = arguments[0], *folder_end = program + text_length(program);
    while (last[1]) last++;
    while (folder_end > program && *folder_end != '/') folder_end--;
    *folder_end = 0;
    sys(chdir, program);

    int is_listed = 0, is_loaded = 0;
    char *end = index + read_file("index", index, sizeof index - 1, 0);
    for (char *line = index; line < end; line++) {
        char *word = after_name(line, *last);
        while (line < end && *line != '\n') line++;
        int has_all = word != 0;
        for (char *next; word && word < line; word = next) {
            for (next = ++word; next < line && *next != ' ';) next++;
            has_all &= load_unless_loaded(word, next - word);
        }
        is_listed |= word != 0;
        is_loaded |= has_all;
    }
    if (!is_listed) { /* the image may have modules for a kernel of its own */
        arguments[0] = "/sbin/modprobe";
        sys(execve, arguments[0], arguments, last + 2);
    }
    for (;;) sys(exit, !is_loaded);
}
