"""A script that waits for its parent to die, even by SIGKILL, and then kills what the parent had started."""

import contextlib
import os
import sys
import time

import psutil


def reap(parent: int) -> None:
    """Orphans lose their link to the dead parent, so they are listed while it lives."""
    descendants: list[psutil.Process] = []
    while os.getppid() == parent:
        with contextlib.suppress(psutil.Error):
            found = psutil.Process(parent).children(recursive=True)
            if os.getppid() == parent:
                descendants = found
        time.sleep(0.5)
    for process in descendants:
        if process.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                process.kill()  # psutil checks that the id has not passed to another process.


if __name__ == "__main__":
    reap(int(sys.argv[1]))
