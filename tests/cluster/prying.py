"""A program that trains on a local cluster, and checks from every side who can reach what.

Its arguments are the port of a server on the machine's loopback, and how its tasks are to start: fork, spawn or open.
"""

# ruff: noqa: E402

import contextlib
import os
import socket
import sys
from pathlib import Path

from tfdist.tensorflow_internals import import_without_keras

import_without_keras()  # A spawned task starts sooner.

import tensorflow as tf

import tfdist
from tests.toy import Config, Counter, Toy
from tfdist.cluster import network


def require_the_machine(who):
    """The network, the files and the rights are those of the user's other programs."""
    socket.create_connection(("127.0.0.1", int(sys.argv[1])), 10).close()
    assert Path("of_a_group").read_text() == "readable"
    Path(os.fsdecode(who)).touch()
    if os.getuid():
        with contextlib.suppress(PermissionError):
            Path("read_only").write_text("overwritten")
    return 0


class Prying(Counter):
    def collect(self):
        require_the_machine("worker")
        return super().collect()


class Pried(Toy):
    worker_class = Prying

    @classmethod
    def evaluate(cls, checkpoint, episodes, record=None):
        return {"return": require_the_machine("evaluation")}


class Knocking(tfdist.Hook):
    def after_run(self, session, report):
        tf.function(lambda: tf.numpy_function(require_the_machine, ["op"], tf.int64), autograph=False)()
        require_the_machine("hook")
        assert session.read("count")["a"][0] == session.step
        print("ANSWERS", *{network.probe(task).name for task in session.tasks}, flush=True)


def state():
    namespaces = [Path("/proc/thread-self/ns", name).readlink() for name in ("user", "net")]
    return namespaces, [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("Cap")]


if __name__ == "__main__":
    if sys.argv[2] == "spawn":
        tf.constant(0)
    before = state()
    config = Config.of(
        run_dir="run", num_workers=1, steps=1, eval_every=1, eval_clip=False, open_ports=sys.argv[2] == "open"
    )
    tfdist.train(Pried, config, hooks=[Knocking()])
    assert state() == before
