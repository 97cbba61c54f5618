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

from tfdist.cluster import collectives, rpc, tensorflow_setup
from tfdist.cluster.executor import Executor, Names, Route, Rows, Unit
from tfdist.cluster.groups import Group
from tfdist.cluster.host import WorkerHost
from tfdist.cluster.worker import Blueprint
from tfdist.errors import Abandoned, TfdistError
from tfdist.nn import seeding
from tfdist.nn.layout import Arrays
from tfdist.process import watchdog

_CLOSING_SECONDS = 10.0
Job = Callable[[WorkerHost], Any]


class ThreadExecutor(Executor):
    """Every worker has a thread of this process to itself, and no port is opened.

    A lone worker has the main thread, if that is the caller's, as an environment has in a plain script. Its units then
    run as they are submitted.
    """

    def __init__(self, system: Blueprint, threads: int) -> None:
        super().__init__()
        self.indices = range(threads)
        self._strategy = tf.distribute.get_strategy()
        self._hosts = [WorkerHost(system, index) for index in range(threads)]
        self._jobs: collections.deque[tuple[int | None, Job, Future[Any]]] = collections.deque()
        self._changed = threading.Condition()
        self._running: dict[int, tuple[Job, Future[Any]]] = {}
        self._is_inline = threads == 1 and threading.current_thread() is threading.main_thread()
        self._threads = {index: self._start_thread(index) for index in range(0 if self._is_inline else threads)}

    def create(self, groups: Sequence[Group], values: Arrays) -> None:
        with tf.device("CPU:0"):  # A ps keeps them there too.
            super().create(groups, values)

    def greet(self, greeting: dict[str, Any]) -> list[Future[Any]]:
        def prepare(host: WorkerHost) -> Any:
            # The settings are not encoded, since a name among them may carry the program's own object.
            return rpc.result_of(host.prepare(**greeting["worker"]))

        seeding.seed(greeting["worker"]["entropy"])
        if tensorflow_setup.command_folder.get():
            seeding.seed_tensorflow(greeting["worker"]["entropy"])
        for index in range(self.workers):
            self._watch(index, functools.partial(self._ask, index))
        return [self._give(prepare, index) for index in range(self.workers)]

    def has(self, thread: int) -> bool:
        """Whether that is the thread of a worker."""
        return any(own.ident == thread for own in self._threads.values())

    def replace(self, call: watchdog.Call) -> None:
        """Leaves a worker's hung thread behind, and has a new one begin its unit again."""
        if self._closed.is_set() or not watchdog.abandon(call):
            return
        index = next(index for index, own in self._threads.items() if own.ident == call.thread)
        del self._threads[index]
        try:
            self._hosts[index] = self._hosts[index].successor(call)
        except TfdistError as error:
            self._running[index][1].set_exception(error)
        else:
            self._threads[index] = self._start_thread(index, again=self._running[index])

    def close(self) -> None:
        """Closes the workers once their running units end. One that hangs is left behind."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self._end_rounds()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in list(self._threads.values()):
            thread.join(deadline - time.monotonic())
        if self._is_inline:
            self._hosts[0].close()

    def _ask(self, index: int) -> Future[Any]:
        return _at_once(self._hosts[index].activity)

    def _give(self, job: Job, index: int | None = None) -> Future[Any]:
        """Queues a job for that worker, or for the next free one."""
        if self._is_inline:
            return _at_once(functools.partial(job, self._hosts[0]))
        future: Future[Any] = Future()
        with self._changed:
            self._jobs.append((index, job, future))
            self._changed.notify_all()
        return future

    def _start_thread(self, index: int, again: tuple[Job, Future[Any]] | None = None) -> threading.Thread:
        thread = threading.Thread(target=self._serve, args=[index, self._hosts[index], again], daemon=True)
        thread.start()
        return thread

    def _serve(self, index: int, host: WorkerHost, again: tuple[Job, Future[Any]] | None) -> None:
        def next_entry() -> Any:
            return next((entry for entry in self._jobs if entry[0] in (None, index)), None)

        with contextlib.closing(host), contextlib.suppress(Abandoned):
            if again:
                rpc.settle(again[1], functools.partial(again[0], host))
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed.is_set() or next_entry())
                    if self._closed.is_set():
                        return
                    _, job, future = entry = next_entry()
                    self._jobs.remove(entry)
                self._running[index] = job, future
                rpc.fulfil(future, functools.partial(job, host))

    def _compile(self, reads: Names, trains: Names, route: Route, rows: Rows) -> Any:
        pull = tf.function(functools.partial(self._pull, reads, trains), autograph=False).get_concrete_function(rows)
        push = tf.function(functools.partial(self._push, trains), autograph=False).get_concrete_function(
            [tf.TensorSpec([None])] * self._pushed(trains),
            tf.nest.map_structure(tf.TensorSpec.from_tensor, pull.structured_outputs),
            rows,
        )

        def unit(rows: Rows, message: np.ndarray, host: WorkerHost) -> Any:
            pulled = pull(rows)
            reply, *changes = host.run(rpc.decode(message)[1], list(map(np.asarray, tf.nest.flatten(pulled))))
            if route:
                self._hosts[route[1]].receive(changes.pop(0))
            if changes:
                push([tf.constant(vector) for vector in changes], pulled, rows)
            return rpc.result_of(reply)

        return unit

    def _start(self, unit: Unit, message: np.ndarray) -> Future[Any]:
        return self._give(functools.partial(unit[0], unit[1], message))

    def _start_on(self, worker: int, unit: Unit, message: np.ndarray, route: Route = None) -> Future[Any]:
        return self._give(functools.partial(unit[0], unit[1], message), worker)

    def _start_rounds(self) -> None:
        collectives.start_on_threads([host.open_rendezvous(self._token) for host in self._hosts])

    def _end_rounds(self) -> None:
        for host in self._hosts:
            host.rendezvous(self._token).close()


def _at_once(call: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    rpc.fulfil(future, call)
    return future
