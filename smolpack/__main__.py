"""The entry point of the command. It imports as little as it can."""

import gc
import os
import sys


def main() -> None:
    gc.set_threshold(100_000)  # imports and file trees make many objects, and little garbage
    sys.setswitchinterval(0.0002)  # or a busy main thread would starve those that help it
    verb = sys.argv[1:2]
    if verb in (["exec"], ["start"], ["stop"]):
        from smolpack.cli import shortcut

        if (code := shortcut.run(sys.argv[1:])) is not None:
            os._exit(code)
    if verb == ["boot"]:
        from smolpack.launcher import head_start

        with head_start.for_command(sys.argv[2:]):
            code = _run_whole_command_line()
    else:
        code = _run_whole_command_line()
    # Everything is flushed and closed. A normal interpreter exit would slow a warm boot by a tenth.
    os._exit(code)


def _run_whole_command_line() -> int:
    from smolpack.cli.main import run_as_program

    return run_as_program()


if __name__ == "__main__":
    main()
