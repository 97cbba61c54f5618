"""A script that waits for its parent to die, even by SIGKILL, and then kills what the parent had started."""

import contextlib
import os
import sys
import time

import psutil


def reap(parent: int) -> None:
    """Orphans lose their link to the dead parent, so they are listed while it lives."""
    descendants: list[psutil.Process] = []
    seen: set[int] = set()
    while os.getppid() == parent:
        with contextlib.suppress(psutil.Error):
            everyone = set(psutil.pids())
            family = {parent, *(process.pid for process in descendants)}
            # Walking the whole table is the costly part, so it is done only when the family has grown.
            if not seen or any(_parent_of(pid) in family for pid in everyone - seen):
                found = psutil.Process(parent).children(recursive=True)
                if os.getppid() == parent:
                    descendants = found
            seen = everyone
        time.sleep(0.5)
    for process in descendants:
        if process.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                process.kill()  # psutil checks that the id has not passed to another process.


def _parent_of(pid: int) -> int | None:
    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return None


if __name__ == "__main__":
    reap(int(sys.argv[1]))
    print(sys.argv[2], file=sys.stderr)
