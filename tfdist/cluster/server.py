"""The life of a ps or worker task: serve until the chief says to leave, or is gone."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.cluster import collectives, devices, firewall, network, rpc, schedulers, tensorflow_setup
from tfdist.cluster.config import ClusterConfig
from tfdist.cluster.host import WorkerHost, catching_exit
from tfdist.cluster.network import Task
from tfdist.cluster.spec import Cluster, addresses
from tfdist.cluster.worker import Blueprint
from tfdist.console import log
from tfdist.errors import TfdistError, UserError
from tfdist.nn import seeding
from tfdist.process import children, hangs, signals, watchdog
from tfdist.settings import Sources
from tfdist.tensorflow_internals import register_first_py_func

T = TypeVar("T")

# A scheduler or a terminal signals every task at once. The chief needs the others for this long to save.
_LINGER_SECONDS = 8.0
_REPLY_SECONDS = 0.5
_CLOSING_SECONDS = 2.0
_TRIM_SECONDS = 30.0


def serve(system: Blueprint, sources: Sources[Any], cluster: Cluster, task: Task, has_hung: bool = False) -> int:
    """Runs one task and returns its exit status. `has_hung` is about the process that this one replaces."""
    if has_hung:
        watchdog.be_patient()
    return _Server(system, sources, cluster, task).run()


class _Server:
    """TensorFlow's threads receive the calls, and the main thread does the worker's part, as in a plain script."""

    def __init__(self, system: Blueprint, sources: Sources[Any], cluster: Cluster, task: Task) -> None:
        self._system = system
        self._sources = sources
        self._config: ClusterConfig = sources.resolve()
        self._cluster = cluster
        self._task = task
        self._host = WorkerHost(system, task.index, cluster.rank(task))
        self._supervised = cluster.leads
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._run: str | None = None  # The token of the launch that has greeted this task.
        self._watching: contextlib.AbstractContextManager[None] | None = None
        self._leave_at = float("inf")
        self._outcome: TfdistError | int = 0  # An error, or the exit status.

    def run(self) -> int:
        exits = contextlib.nullcontext() if self._supervised else catching_exit()
        with signals.handling(self._on_signal, [*signals.STOP, signals.LEAVE]), exits:
            self._resources = self._start()  # Destroying a running server blocks for ever.
            threading.Thread(target=self._leave_if_stuck, daemon=True).start()
            if not self._supervised:
                log.info(f"{self._task} is waiting for the chief, {self._cluster.leader}.")
                threading.Thread(target=self._watch_chief, daemon=True).start()
            trimmed = time.monotonic()
            while (now := time.monotonic()) < self._leave_at:
                with contextlib.suppress(queue.Empty):
                    rpc.fulfil(*self._calls.get(timeout=0.1))
                if now - trimmed > _TRIM_SECONDS:  # Pulling and pushing large vectors fragments the heap.
                    tensorflow_setup.release_free_memory()
                    trimmed = now
            self._host.close()
            return self._status()

    def _status(self) -> int:
        if isinstance(self._outcome, TfdistError):
            raise self._outcome
        return self._outcome

    def _leave_if_stuck(self) -> None:
        while (now := time.monotonic()) < self._leave_at + _CLOSING_SECONDS:
            if now >= self._leave_at:
                self._host.open_rendezvous("")  # A unit that waits for its peers ends, and the environments can close.
            time.sleep(0.2)
        children.run_and_exit(self._status)

    def _on_main_thread(self, call: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future.result()

    def _start(self) -> tuple[object, ...]:
        task, cluster = self._task, self._cluster
        cores = cluster.cores_of(task, task.job == "ps" or self._system.worker_class.shares_cores)
        tensorflow_setup.claim_devices(cores, gpu=None)  # A worker takes its GPU once it knows the network.
        tensorflow_setup.one_blas_thread()
        receiver = register_first_py_func(self._dispatch)
        # The server only moves vectors. A worker's arithmetic runs in its own process's context, with the GPU.
        options = tf.compat.v1.ConfigProto(
            device_count={"GPU": 0}, intra_op_parallelism_threads=cores, inter_op_parallelism_threads=max(2, cores)
        )
        spec = tf.train.ClusterSpec(addresses(cluster.servers))
        start = functools.partial(tf.distribute.Server, spec, task.job, task.index, protocol="grpc", config=options)
        server = firewall.start_server(task, cluster, start)
        children.tie_forks()
        return receiver, server

    def _watch_calls(self, step_timeout: float | None) -> None:
        """Starts to time calls, with the chief's limit unless this task has its own. It goes on until the exit."""
        if not self._watching:
            name = self._task.name
            self._watching = hangs.watching(name, self._config.step_timeout or step_timeout, hangs.exiting(name))
            self._watching.__enter__()

    def _leave(self, after: float, outcome: TfdistError | int) -> None:
        if self._leave_at == float("inf"):
            self._outcome = outcome
        self._leave_at = min(self._leave_at, time.monotonic() + after)

    def _on_signal(self, number: int) -> None:
        status = schedulers.exit_status(None if number == signals.LEAVE else number)
        if number == signals.LEAVE or not self._run:
            self._leave(0, status)
        elif self._supervised and self._task.job == "ps":  # Its supervisor ends it once the run is saved.
            self._leave(_LINGER_SECONDS + self._config.peer_timeout, status)
        else:
            self._leave(_LINGER_SECONDS, status)

    def _watch_chief(self) -> None:
        chief, last_heard = self._cluster.leader, time.monotonic()
        while True:
            if network.probe(chief) is network.Liveness.PRESENT:
                last_heard = time.monotonic()
            name = "peer_timeout" if self._run else "startup_timeout"
            if time.monotonic() - last_heard > (patience := getattr(self._config, name)):
                # Ask twice: this process may be the one that was frozen.
                if network.probe(chief) is not network.Liveness.PRESENT:
                    why = f"the chief, {chief}, has not answered for {patience:g} s (--{name})"
                    self._leave(0, TfdistError(f"{self._task.name} is leaving: {why}"))
                    return
                last_heard = time.monotonic()
            time.sleep(0.5)

    def _dispatch(self, message: np.ndarray, *vectors: np.ndarray) -> list[np.ndarray]:
        kind, content = rpc.decode(message)
        if kind == "unit":
            reply, *changes = self._on_main_thread(functools.partial(self._host.run, content, vectors))
            try:
                rpc.require_fit(reply.nbytes, f"the result of {content['method']}")
            except UserError as error:
                reply = rpc.failure(error)
            return [reply, *changes]
        if kind == "inbox":
            self._host.receive(*vectors)
            return [rpc.success(None)]
        if kind == "round":
            return collectives.serve(
                self._host.rendezvous(content["token"]), content["number"], content["count"], vectors
            )
        if kind == "end_rounds":
            self._host.rendezvous(content).close()
            return [rpc.success(None)]
        if kind == "ping":
            return [rpc.success(None)]
        if kind == "activity":
            watchdog.learn(content)  # What took another worker long may take this one as long.
            return [rpc.success([self._host.activity(), watchdog.history()])]
        if refusal := self._refusal(Task(*content.pop("leader"))):
            return [rpc.success(refusal)]
        if kind == "greet":
            return [self._greet(**content)]
        why = content["why"]
        self._leave(
            _REPLY_SECONDS, TfdistError(f"{self._task.name} is leaving: {why}") if isinstance(why, str) else why
        )
        return [rpc.success(None)]

    def _refusal(self, caller: Task) -> str | None:
        """Why the caller may neither use nor dismiss this task, if the task has another chief that still answers."""
        own = self._cluster.leader
        if network.is_same_address(caller, own) or network.probe(own) is not network.Liveness.PRESENT:
            return None
        return f"{self._task} belongs to another run, whose chief is at {own.address}: choose other ports"

    def _greet(self, command: str, launched: dict[str, Any], worker: dict[str, Any], token: str) -> np.ndarray:
        if conflict := self._conflict(command, launched, worker["settings"]):
            self._leave(_REPLY_SECONDS, UserError(conflict))
            return rpc.success(conflict)
        is_new, self._run = self._run != worker["run"], worker["run"]
        if self._task.job == "ps":
            return rpc.success(None)
        self._host.open_rendezvous(token)  # That frees a unit which still waits for the last coordinator's workers.

        if str(self._config.device).lower() in ("cpu", "gpu"):  # A task's own choice wins, as machines differ.
            worker["settings"]["device"] = self._config.device

        def prepare() -> np.ndarray:
            self._watch_calls(launched["step_timeout"])
            devices.claim(worker["settings"]["device"], worker["size"], self._cluster.rank(self._task))
            if not is_new:
                return self._host.prepare(**worker)
            entropy = [*worker["entropy"], self._task.index]
            seeding.seed_tensorflow(entropy)
            seeding.seed(entropy)
            reply = self._host.prepare(**worker)
            seeding.seed([*entropy, 1])  # The constructor may have imported PyTorch, or set a seed of its own.
            return reply

        return self._on_main_thread(prepare)

    def _conflict(self, command: str, launched: dict[str, Any], resolved: dict[str, Any]) -> str | None:
        """How this task's command line contradicts the chief's, if it does. It need not repeat the chief's flags."""
        if command != self._system.name:
            return f"{self._task.name} was started as {self._system.name}, but the chief runs {command}"
        changed = self._config.differences(resolved)
        conflicts = [
            f"--{name} is {ours} here and {theirs} there"
            for name, (ours, theirs) in self._sources.changes(launched).items()
            if name in changed
        ]
        return f"{self._task.name} disagrees with the chief: {'; '.join(conflicts)}" if conflicts else None
