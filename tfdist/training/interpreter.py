"""Runs a trainer in a fresh interpreter, for a program that cannot start a cluster from its own process.

TensorFlow does not survive a fork once it has run, and multiprocessing's spawn would run a script again from its first
line, and cannot find what a notebook's cell has defined. So the program's objects travel by cloudpickle, through a
private folder, to a new interpreter, which then forks the tasks as the command does.
"""

import abc
import contextlib
import functools
import importlib
import io
import json
import os
import pickle
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import cloudpickle

from tfdist.cluster.tensorflow_setup import as_command
from tfdist.envs.user_code import live
from tfdist.errors import ReportedError, TfdistError, UserError
from tfdist.process import children, signals
from tfdist.settings import registry
from tfdist.training.hooks import Hook, memory, progress

_POLL_SECONDS = 0.2
# Until there is something to save, Ctrl-C ends the interpreter without a traceback.
_PROGRAM = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
_, folder, parent, *sys.path = sys.argv
sys.argv = ["tfdist"]
import tfdist.cluster.tensorflow_setup
tfdist.cluster.tensorflow_setup.quiet_tensorflow()
import {__name__}
{__name__}.serve(folder, int(parent))
"""
_SWEEPER = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1])"


def run(train: Callable[[Sequence[Hook]], None], hooks: Sequence[Hook], objects: Mapping[str, Any]) -> None:
    """Calls `train(hooks)` in a new interpreter, and passes on its output, its error, and signals to it.

    Args:
        train: Trains a system, which may be a class that only this process has.
        hooks: They run as copies. The attributes that a copy has changed are then set on the original.
        objects: What `live.find` will find there.
    """
    with _private_folder() as (folder, lifeline):
        (folder / "objects").mkdir()
        for key, thing in objects.items():
            live.file_of(key, folder / "objects").write_bytes(dumps(thing, key))
        (folder / "flags").write_bytes(dumps(registry.snapshot(), "a flag of the script"))
        (folder / "job").write_bytes(dumps((train, hooks), "a hook or the system"))
        status, signalled = _watch(folder, lifeline)
        if (folder / "hooks").exists():
            for (index, attribute), value in pickle.loads((folder / "hooks").read_bytes()).items():
                vars(hooks[index])[attribute] = pickle.loads(value)
        if status > 128:  # A scheduler has stopped it, and must learn that work is left.
            sys.exit(status)
        if status > 0:
            cause = (folder / "error").read_text() if (folder / "error").exists() else str(ReportedError(status))
            raise (UserError if status == UserError.exit_status else TfdistError)(cause)
        if status < 0 and not signalled:
            raise TfdistError(f"training was killed by {signal.Signals(-status).name}")


@contextlib.contextmanager
def _private_folder() -> Iterator[tuple[Path, int]]:
    """A temporary folder, and a pipe's descriptor. If all who hold the pipe are killed, a helper removes the folder."""
    name = tempfile.mkdtemp(prefix="tfdist-")
    with children.start_python(
        "-I", "-S", "-c", _SWEEPER, name, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as sweeper:
        assert sweeper.stdin is not None
        try:
            yield Path(name), sweeper.stdin.fileno()
        finally:
            shutil.rmtree(name, ignore_errors=True)
            sweeper.kill()


class _FlagsPickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """A function that reads `FLAGS` takes it along, and absl refuses to be pickled."""
        return (
            (pkgutil.resolve_name, ("absl.flags:FLAGS",))
            if thing is registry.FLAGS
            else super().reducer_override(thing)
        )


def dumps(thing: object, what: str) -> bytes:
    """Pickles something for the new interpreter, or raises a `UserError` that calls it `what`."""
    file = io.BytesIO()
    try:
        _FlagsPickler(file).dump(thing)
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(
            f"{what} cannot be sent to the cluster's processes: {error}. It takes along every global that it uses. "
            "Make such an object where it is needed, or train in this process with num_workers=0."
        ) from None
    return file.getvalue()


def _watch(folder: Path, lifeline: int) -> tuple[int, bool]:
    """Starts the interpreter and waits for it. Returns its status, and whether a signal asked it to stop."""
    received: list[int] = []
    variables = {live.FOLDER_VARIABLE: str(folder / "objects")}
    with contextlib.ExitStack() as stack:
        redirected: dict[str, Any] = {}
        relays = []
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not getattr(sys, f"__{name}__"):  # A child cannot inherit that.
                redirected[name] = stack.enter_context((folder / name).open("ab"))
                source = stack.enter_context((folder / name).open(errors="replace", newline=""))
                relays.append(functools.partial(_relay_text, source, stream))
            if stream:
                stream.flush()
        if draw := progress.open_notebook_bar():
            variables[progress.FILE_VARIABLE] = str(folder / "progress")
            relays.append(functools.partial(_relay_progress, folder / "progress", draw))
        stack.enter_context(signals.handling(received.append, signals.STOP))
        argv = ["-u", "-c", _PROGRAM, folder, os.getpid(), *sys.path]
        options = {"env": os.environ | variables, "pass_fds": [lifeline], **redirected}
        child = stack.enter_context(children.start_python(*argv, detached=False, **options))
        stack.callback(child.terminate)  # It saves, should anything here raise.
        passed_on = 0
        while child.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
            if len(received) > passed_on:
                passed_on = len(received)
                child.send_signal(received[-1])
            for relay in relays:
                relay()
    return child.returncode, bool(received)


def _relay_text(source: io.TextIOBase, stream: io.TextIOBase) -> None:
    if text := source.read():
        stream.write(text)
        stream.flush()


def _relay_progress(path: Path, draw: progress.Draw) -> None:
    with contextlib.suppress(FileNotFoundError):
        draw(*json.loads(path.replace(path.with_suffix(".read")).read_text()))


def serve(folder: str, parent: int) -> None:
    """The new interpreter's program."""
    # If the caller dies, as when a notebook's kernel is restarted, the run saves and ends.
    children.when_orphaned(parent, lambda: os.kill(os.getpid(), signal.SIGTERM))
    importlib.import_module("tfdist.envs.registration")
    registry.adopt(pickle.loads(Path(folder, "flags").read_bytes()))
    train, hooks = pickle.loads(Path(folder, "job").read_bytes())
    for hook in hooks:  # If the tasks have to be spawned, the hooks are pickled once more.
        ForkingPickler.register(type(hook), lambda hook: (pickle.loads, (dumps(hook, "a hook"),)))
    ForkingPickler.register(abc.ABCMeta, lambda system: (pickle.loads, (dumps(system, "the system"),)))
    at_launch = _attributes(hooks)
    try:
        with as_command():
            train(hooks)
    except TfdistError as error:
        Path(folder, "error").write_text(str(error))
        sys.exit(error.exit_status)
    finally:
        if os.getppid() == parent:
            Path(folder, "hooks").write_bytes(pickle.dumps(dict(_attributes(hooks).items() - at_launch.items())))
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _attributes(hooks: Sequence[Hook]) -> memory.Pickled:
    """The attributes that plain pickle can carry. cloudpickle would overwrite the caller's classes on the way back."""
    pickled = {}
    for index, hook in enumerate(hooks):
        for name, value in getattr(hook, "__dict__", {}).items():
            with contextlib.suppress(Exception):  # Such as an open file.
                pickled[index, name] = pickle.dumps(value)
    return pickled
