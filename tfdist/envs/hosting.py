"""A Gymnasium environment in a child process, whose methods are called over an inherited socket."""

import contextlib
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import weakref
from multiprocessing.connection import Connection
from typing import Any

import gymnasium

from tfdist.errors import UserError
from tfdist.process import children, watchdog

_CLOSING_SECONDS = 10.0
_QUOTED_BYTES = 2000


class HostedEnv(gymnasium.Env):
    """The parent's end. The child leaves when it is closed or the parent dies."""

    def __init__(self, name: str, builder: str, *arguments: object) -> None:
        """Starts the child, and waits until it has built the environment.

        Args:
            name: What errors call the environment.
            builder: The `module:function` that gives it, as a context manager. Only the child imports that.
            *arguments: For the function.
        """
        self._name, self._is_calling = name, False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts until `close`)
        self._socket, theirs = socket.socketpair()
        with theirs:
            # It has a session of its own, so Ctrl-C does not reach it, and one signal can end all that it started.
            env, log, channel = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}, self._log, theirs.fileno()
            self._child = children.start_python(
                "-m", __name__, channel, stdout=log, stderr=log, pass_fds=[channel], env=env
            )
        self._kill = weakref.finalize(self, _kill, self._child, os.getpid())  # For a hung one, which nobody closes.
        self._connection = Connection(os.dup(self._socket.fileno()))
        try:
            self.observation_space, self.action_space = self._call(builder, *arguments)
        except BaseException:
            self.close()
            raise

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._call("reset", seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self._call("step", action)

    def close(self) -> None:
        """Also wakes a thread that is waiting for the child."""
        if self._log.closed:
            return
        with self._socket, self._log, contextlib.ExitStack() as stack:
            stack.callback(self._kill)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_CLOSING_SECONDS)

    def start_call(self, name: str, *arguments: object, **keywords: object) -> None:
        """Lets the child begin a call, whose result the same method of this object then waits for."""
        self._is_calling = True
        with contextlib.suppress(OSError):  # Waiting for the result finds that the child has ended.
            self._connection.send((name, arguments, keywords))

    def _call(self, name: str, *arguments: object, **keywords: object) -> Any:
        """Calls a method in the child. If that fails or the child dies, the error quotes the child's last output."""
        with watchdog.timed(name if name in ("reset", "step") else "constructor"):
            if not self._is_calling:
                self.start_call(name, *arguments, **keywords)
            self._is_calling = False
            try:
                error, value = self._connection.recv()
            except (EOFError, OSError):
                error = RuntimeError("its process has ended")
            if error is None:
                return value
            if isinstance(error, UserError):
                raise error
            raise RuntimeError(f"{self._name} failed: {error}{self._last_words()}")

    def _last_words(self) -> str:
        if self._log.closed:
            return ""
        start = max(os.fstat(self._log.fileno()).st_size - _QUOTED_BYTES, 0)
        text = os.pread(self._log.fileno(), _QUOTED_BYTES, start).decode(errors="replace").strip()
        return text and f". Its output ends:\n{text}"


def _kill(child: subprocess.Popen[bytes], parent: int) -> None:
    """Ends a child that is stuck, or has died without closing the simulator. A fork of its parent leaves it alone."""
    if os.getpid() == parent and child.poll() != 0:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _serve() -> None:
    """The child's end: answers each call with `(error, value)`, until the parent hangs up or dies."""
    parent = Connection(int(sys.argv[1]))
    try:
        builder, arguments, _ = parent.recv()
        with pkgutil.resolve_name(builder)(*arguments) as env:
            value = env.observation_space, env.action_space
            while True:
                try:
                    parent.send((None, value))
                    method, arguments, keywords = parent.recv()
                except (EOFError, OSError):
                    return
                value = getattr(env, method)(*arguments, **keywords)
    except Exception as error:
        traceback.print_exc()
        reported = error if isinstance(error, UserError) else RuntimeError(f"{type(error).__name__}: {error}")
        with contextlib.suppress(OSError):
            parent.send((reported, None))


if __name__ == "__main__":
    _serve()
