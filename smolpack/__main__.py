"""The entry point of the command. It imports as little as it can."""

import gc
import os
import sys


def main() -> None:
    gc.set_threshold(100_000)  # imports and file trees make many objects, and little garbage
    if sys.argv[1:2] in (["exec"], ["start"], ["stop"]):
        from smolpack.cli import shortcut

        if (code := shortcut.run(sys.argv[1:])) is not None:
            os._exit(code)
    from smolpack.cli import main as commands

    commands.main()


if __name__ == "__main__":
    main()
