"""The supervisor's entry point. Its arguments are a name, a folder and any descriptors."""

import gc
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # imports make many objects, and no garbage
    from smolpack.machine.supervisor.main import main

    gc.freeze()
    gc.enable()
    main(sys.argv[1], Path(sys.argv[2]), list(map(int, sys.argv[3:])))
    os._exit(0)  # clients wait for this
