"""`--max_seconds`, which must end a launch even if its step never does."""

import contextlib
import threading
from collections.abc import Iterator

from tfdist.cluster import tensorflow_setup
from tfdist.console import log
from tfdist.errors import Abandoned
from tfdist.process import children
from tfdist.training.saving import CheckpointSaverHook
from tfdist.training.session import Session

_GRACE_SECONDS = 15.0  # For the step in progress. Most end well within it, and nothing is lost.
_RESCUE_SECONDS = 10.0


@contextlib.contextmanager
def enforced(session: Session, saver: CheckpointSaverHook) -> Iterator[None]:
    """Gives up the block, and asks the run to stop, once it has outlasted the launch's time by too much."""
    if (limit := session._time_limit) is None:
        yield
        return

    def rescue() -> None:
        """The last resort, on another thread, when the loop's is in C code that takes no signal."""
        session.request_stop()
        saver._save(session, keep=True)
        log.warning(f"--max_seconds has passed, and the step cannot be interrupted. Saved step {session.step:,}.")
        # A cluster's next coordinator finds the time used up, and ends the run. A caller's process is not ours to end.
        if session.tasks or is_command:
            log.warning("The process is ended.")
            children.run_and_exit(lambda: 0)

    def is_overdue() -> bool:
        if overdue := session.seconds >= limit + _GRACE_SECONDS:
            last_resort.start()
        return overdue

    is_command = tensorflow_setup.command_folder.get()
    last_resort = threading.Timer(_RESCUE_SECONDS, rescue)
    try:
        with session._interruption.giving_up(is_overdue) as overdue:
            yield
    except Abandoned:
        if not overdue.is_set():
            raise
        log.warning(f"--max_seconds passed {_GRACE_SECONDS:.0f} s ago, so the step in progress is given up.")
        session.request_stop()
    finally:
        last_resort.cancel()
        if last_resort.is_alive():
            last_resort.join()
