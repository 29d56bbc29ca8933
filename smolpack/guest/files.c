/* Serves the machine's files to the host, since an image may have no tools. */
#include "init.h"

_Noreturn void serve_files(void) {
    for (;;) sys(exit, 1);
}
