"""Runs units on threads of this process, for `--num_workers=0`."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster import generators, messages, rounds, tensorflow_setup
from tfdist.cluster.executors import Executor, Names, Rows, Unit
from tfdist.cluster.groups import Group
from tfdist.cluster.host import WorkerHost
from tfdist.cluster.worker import Blueprint
from tfdist.nn.layout import Arrays

_CLOSING_SECONDS = 10.0
Job = Callable[[WorkerHost], Any]


class ThreadExecutor(Executor):
    """Every worker has a thread of this process to itself, and no port is opened.

    A lone worker has the caller's, as an environment has in a plain script. Its units run as they are submitted.
    """

    def __init__(self, system: Blueprint, threads: int) -> None:
        super().__init__()
        self.workers = threads
        self._strategy = tf.distribute.get_strategy()
        self._hosts = [WorkerHost(system, index) for index in range(threads)]
        self._jobs: collections.deque[tuple[WorkerHost | None, Job, Future[Any]]] = collections.deque()
        self._changed = threading.Condition()
        threaded = self._hosts if threads > 1 else []
        self._threads = [threading.Thread(target=self._serve, args=[host], daemon=True) for host in threaded]
        for thread in self._threads:
            thread.start()

    def create(self, groups: Sequence[Group], values: Arrays) -> None:
        with tf.device("CPU:0"):  # As on a ps.
            super().create(groups, values)

    def greet(self, greeting: dict[str, Any]) -> list[Future[Any]]:
        def prepare(host: WorkerHost) -> Any:
            return messages.result_of(host.prepare(**messages.decode(messages.encode(greeting["worker"]))))

        generators.seed(greeting["worker"]["entropy"])
        if tensorflow_setup.command_folder.get():
            generators.seed_tensorflow(greeting["worker"]["entropy"])
        for index, host in enumerate(self._hosts):
            self._watch(index, functools.partial(_at_once, host.activity))
        return [self._give(prepare, host) for host in self._hosts]

    def close(self) -> None:
        """Closes the workers once their running units end. One that hangs is left behind."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self._end_rounds()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        if not self._threads:
            self._hosts[0].close()

    def _give(self, job: Job, host: WorkerHost | None = None) -> Future[Any]:
        """Queues a job for that worker, or for the next free one."""
        if not self._threads:
            return _at_once(functools.partial(job, self._hosts[0]))
        future: Future[Any] = Future()
        with self._changed:
            self._jobs.append((host, job, future))
            self._changed.notify_all()
        return future

    def _serve(self, host: WorkerHost) -> None:
        def next_entry() -> Any:
            return next((entry for entry in self._jobs if entry[0] in (None, host)), None)

        with contextlib.closing(host):
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed.is_set() or next_entry())
                    if self._closed.is_set():
                        return
                    _, job, future = entry = next_entry()
                    self._jobs.remove(entry)
                messages.fulfil(future, functools.partial(job, host))

    def _compile(self, reads: Names, trains: Names, rows: Rows) -> Callable[[Rows, np.ndarray, WorkerHost], Any]:
        pull = tf.function(functools.partial(self._pull, reads, trains), autograph=False).get_concrete_function(rows)
        push = tf.function(functools.partial(self._push, trains), autograph=False).get_concrete_function(
            [tf.TensorSpec([None])] * self._pushed(trains),
            tf.nest.map_structure(tf.TensorSpec.from_tensor, pull.structured_outputs),
            rows,
        )

        def unit(rows: Rows, message: np.ndarray, host: WorkerHost) -> Any:
            pulled = pull(rows)
            reply, *changes = host.run(messages.decode(message)[1], list(map(np.asarray, tf.nest.flatten(pulled))))
            if changes:
                push([tf.constant(vector) for vector in changes], pulled, rows)
            return messages.result_of(reply)

        return unit

    def _start(self, unit: Unit, message: np.ndarray) -> Future[Any]:
        return self._give(functools.partial(unit[0], unit[1], message))

    def _start_each(self, unit: Unit, by_rank: Sequence[np.ndarray]) -> list[Future[Any]]:
        pairs = zip(by_rank, self._hosts, strict=True)
        return [self._give(functools.partial(unit[0], unit[1], message), host) for message, host in pairs]

    def _start_rounds(self) -> None:
        rounds.start_on_threads([host.open_mailbox(self._token) for host in self._hosts])

    def _end_rounds(self) -> None:
        for host in self._hosts:
            host.mailbox(self._token).close()


def _at_once(call: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    messages.fulfil(future, call)
    return future
