"""Running tfdist as a user does, and reading what it leaves behind."""

import contextlib
import dataclasses
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

from tests.forking import Fork
from tfdist import cli
from tfdist.settings import arguments

ROOT = Path(__file__).resolve().parents[1]


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def tfdist(*argv, status=0):
    """Runs a command in this process, which saves importing TensorFlow again. Train with --num_workers=0."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        result = Result(cli.run([str(argument) for argument in argv]), out.getvalue(), err.getvalue())
    assert result.status == status, result.err
    return result


def settled(system, **flags):
    """The settings that a new run of the system has with these flags."""
    from tfdist.training import startup

    return startup.settle(system, arguments.from_keywords(system.config_class, system.name, flags), None)


def without_workers():
    """For a run that takes no step. Building and compiling its workers would be most of its time."""
    return mock.patch("tfdist.cluster.host.WorkerHost._call_with_retries")


def untrained(run_dir, *argv):
    """Has a trainer save its fresh weights."""
    with without_workers():
        tfdist(*argv, "--num_workers=0", "--num_threads=1", "--max_seconds=0", f"--run_dir={run_dir}")
    return run_dir


class Process:
    """A real process, with both of its streams in `log`. Leaving the block kills what is left of it."""

    def __init__(self, argv, log, env=None, cwd=None, fork=False, namespace=None):
        """With `fork`, `argv` starts with this Python, and the process has TensorFlow imported from its start.

        A fork can be put in a network `namespace`.
        """
        self.log, argv = Path(log), [str(argument) for argument in argv]
        env = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": str(ROOT), **(env or {})}
        with self.log.open("w") as file:
            if fork:
                self.popen = Fork(argv[1:], self.log, env, cwd, namespace)
            else:
                self.popen = subprocess.Popen(argv, stdout=file, stderr=file, env=env, cwd=cwd, start_new_session=True)
        self.pid = self.popen.pid

    @classmethod
    def tfdist(cls, *argv, log, fork=True, **options):
        return cls([sys.executable, "-m", "tfdist", *argv], log, fork=fork, **options)

    @property
    def output(self):
        return self.log.read_text()

    def wait(self, timeout=180):
        """The exit status."""
        try:
            return self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.output}") from None

    def children(self):
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.popen.wait()


def wait_until(condition, timeout=120, explain=lambda: ""):
    """Polls until `condition()` is true, and returns it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(0.05)
    return value


def metrics(run_dir):
    """The lines of a run's metrics.jsonl."""
    path = Path(run_dir) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def events(directory):
    """TensorBoard's own reader, loaded. `.Tags()`, `.Scalars(tag)`, `.Histograms(tag)`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(directory), size_guidance={"scalars": 0, "histograms": 0}).Reload()


def save_with_tf1(prefix, arrays, version=2):
    """Writes a real TF1 checkpoint, V1 or V2, with its state file."""
    import tensorflow as tf

    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = {name: tf.compat.v1.Variable(array) for name, array in arrays.items()}
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver(variables, write_version=version).save(session, str(prefix), write_meta_graph=False)
    return Path(prefix)


def restore_with_tf1(prefix, like):
    """Restores variables with the names, shapes and types of `like` through TF1's Saver."""
    import numpy as np
    import tensorflow as tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = {name: tf.compat.v1.Variable(np.zeros_like(array)) for name, array in like.items()}
        tf.compat.v1.train.Saver(variables).restore(session, str(prefix))
        return session.run(variables)
