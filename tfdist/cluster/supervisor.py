"""Keeps a run going while its tasks come and go.

TensorFlow's coordinator cannot outlive a ps, readmits a worker only when all are back, and waits for ever on a frozen
one. A new coordinator process attaches to running tasks in about a second, though. So the supervisor, which runs no
TensorFlow op itself, probes every task and replaces the coordinator whenever the set that answers changes.
"""

import contextlib
import enum
import functools
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from tfdist.cluster import network, schedulers
from tfdist.cluster.cluster_executor import dismiss
from tfdist.cluster.config import ClusterConfig
from tfdist.cluster.firewall import Firewall
from tfdist.cluster.membership import Membership, RestartBudget, Serve, Silences, start_process
from tfdist.cluster.network import Task
from tfdist.cluster.spec import Cluster
from tfdist.console import log, surviving_closed_output
from tfdist.errors import TfdistError
from tfdist.process import children, signals
from tfdist.process.private_network import PrivateNetwork

_POLL_SECONDS = 0.5
_SAVE_SECONDS = 10.0
_MESSENGER_SECONDS = 10.0
_INSISTING_SECONDS = 5.0  # A second signal sooner than this is taken for a double Ctrl-C or a scheduler's repeat.


class CoordinatorExit(enum.IntEnum):
    """How a coordinator ended. The values lie above all exit statuses, so they differ from an error or `sys.exit`."""

    FINISHED = 256
    STOPPED = 257
    DISCONNECTED = 258
    HUNG = 259


# Runs in the coordinator's process, given its own address, the tasks to use, and where to report silent workers.
Coordinate = Callable[[Task, Sequence[Task], Silences], int]


class Supervisor:
    """Starts this process's share of the tasks, and one coordinator after another until the run ends."""

    def __init__(
        self,
        cluster: Cluster,
        config: ClusterConfig,
        serve: Serve,
        coordinate: Coordinate,
        private: PrivateNetwork | None,
    ) -> None:
        self._cluster = cluster
        self._config = config
        self._coordinate = coordinate
        self._save_seconds = max(_SAVE_SECONDS, config.peer_timeout)
        self._membership = Membership(cluster, config, serve, private)
        self._private = private
        self._budget = RestartBudget(config.max_restarts)
        self._signals: dict[float, int] = {}  # By the time of their arrival.

    def run(self) -> int:
        """Returns every task's exit status once no process is left, or raises why the run cannot go on."""
        for task in [] if self._private else [*self._cluster.owned, self._chief()]:
            network.require_free(task)
        why: str | int = "the chief stopped with an error; its output has the cause"
        with signals.handling(self._on_signal, signals.STOP), surviving_closed_output():
            try:
                self._membership.start()
                is_finished = self._coordinate_to_the_end() is CoordinatorExit.FINISHED
                why = status = 0 if is_finished else schedulers.exit_status(next(iter(self._signals.values()), None))
                return status
            finally:
                self._dismiss(why)
                self._membership.close()

    def _on_signal(self, number: int) -> None:
        self._signals[time.monotonic()] = number

    def _chief(self) -> Task:
        port = self._config.chief_port or network.free_ports(1, self._private)[0]
        return self._cluster.chief or Task("chief", 0, self._cluster.leader.host, port)

    def _coordinate_to_the_end(self) -> CoordinatorExit:
        first = True
        while members := self._wait_for_members(first):
            chief, silences = self._chief(), Silences(len(self._cluster.workers), self._config.step_timeout)
            coordinate = functools.partial(self._coordinate, chief, members, silences)
            coordinator = start_process("tfdist-chief", coordinate, self._private)
            try:
                changed = self._watch(coordinator, chief, members, silences)
            except BaseException:
                coordinator.end(self._save_seconds)  # The ps may still hold steps that are worth saving.
                raise
            coordinator.end()
            result = coordinator.result
            if result in (CoordinatorExit.FINISHED, CoordinatorExit.STOPPED):
                return CoordinatorExit(result)
            if result == 0:
                break
            if result not in (None, CoordinatorExit.DISCONNECTED, CoordinatorExit.HUNG):
                raise coordinator.error
            if self._signals:
                if result is None and coordinator.killed_by != signals.LEAVE:
                    raise TfdistError("stopped before it had saved. Running again resumes from the newest checkpoint.")
                log.info("Stopped. Running again resumes from the newest checkpoint.")
                break
            if not changed:
                has_hung = coordinator.has_hung or result == CoordinatorExit.HUNG
                what = "has hung" if has_hung else "lost the cluster" if result else coordinator.fate
                if not self._budget.take(self._config.hang_seconds if has_hung else 0.0):
                    raise TfdistError(f"the coordinator {what}, and --max_restarts is used up. Run again to resume.")
                log.warning(f"The coordinator {what}; starting another.")
            first = False
        return CoordinatorExit.STOPPED

    def _wait_for_members(self, first: bool) -> list[Task]:
        """Waits for every ps and a worker, and at the start a while for the other workers. Empty if interrupted."""
        cluster, membership = self._cluster, self._membership
        name = "startup_timeout" if first else "peer_timeout"
        patience = getattr(self._config, name)
        began = announced = time.monotonic()
        viable_since = float("inf")
        with self._standing_in():
            while not self._signals:
                membership.update()
                now = time.monotonic()
                members = [task for task in cluster.servers if task in membership.answering]
                missing = [task for task in cluster.servers if task not in members]
                viable = set(cluster.ps) < set(members)
                viable_since = min(viable_since, now) if viable else float("inf")
                expected = [
                    task for task in missing if membership.is_starting(task) or (first and membership.is_foreign(task))
                ]
                if viable and (not expected or now - viable_since > self._config.peer_timeout):
                    if missing:
                        log.warning(f"Training without {_list(missing)}. A worker rejoins as soon as it answers.")
                    return members
                needed = [task for task in missing if task.job == "ps"] or missing
                if not viable and now - began > patience and not any(map(membership.is_starting, needed)):
                    start = "Start it, correct its address, or see --allow_hosts."
                    advice = start if first else "Start all tasks again to resume."
                    raise TfdistError(f"{_list(needed)} did not answer within {patience:g} s (--{name}). {advice}")
                if now - announced > (3 if announced == began else 15):
                    limit = viable_since + self._config.peer_timeout if viable else began + patience
                    log.info(f"Waiting up to {max(0, limit - now):.0f} s more for {_list(missing)}.")
                    announced = now
                time.sleep(0.1)
        return []

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """While no coordinator runs, the other tasks must still hear a separate chief, or they would leave."""
        with contextlib.ExitStack() as stack:
            if chief := self._cluster.chief:
                firewall = stack.enter_context(contextlib.closing(Firewall(chief, self._cluster.hosts)))
                stack.enter_context(network.standing_in(chief, firewall.around(warn=False)))
            yield

    def _watch(self, coordinator: children.Child, chief: Task, members: Sequence[Task], silences: Silences) -> bool:
        """Returns when the coordinator has ended or must be killed: True if that is because the tasks changed."""
        heard = time.monotonic()
        starting_until = heard + self._config.startup_timeout
        while True:
            coordinator.wait(_POLL_SECONDS)
            if coordinator.result not in (None, CoordinatorExit.DISCONNECTED):
                return False
            if self._signals:
                self._stop(coordinator)
                return False
            lost = self._membership.update().intersection(members)
            workers, answering = self._cluster.workers, self._membership.answering
            if not lost and (silent := silences.culprit(workers, answering, self._private)):
                self._membership.expel(silent)
                lost = {silent}
            joined = [task for task in workers if task in answering and task not in members]
            if any(task.job == "ps" for task in lost):
                log.warning("The variables went with it. Training goes on from the newest checkpoint once it is back.")
                return True
            if lost or joined:
                if joined:
                    log.info(f"Taking in {_list(joined)}.")
                coordinator.end(self._save_seconds)
                return True
            if not coordinator.is_alive:
                return False
            if network.probe(chief, self._private) is network.Liveness.PRESENT:
                heard, starting_until = time.monotonic(), 0.0
            elif time.monotonic() < starting_until and not coordinator.is_frozen:
                heard = time.monotonic()  # It opens its port only once it has read the checkpoint.
            elif time.monotonic() - heard > self._config.peer_timeout:
                log.warning("The coordinator is silent.")
                return False

    def _stop(self, coordinator: children.Child) -> None:
        """Lets the coordinator save, unless that takes too long or the user insists."""
        coordinator.send(signal.SIGTERM)
        coordinator.send(signals.LEAVE)  # This ends a coordinator that is still starting, and has nothing to save.
        deadline = time.monotonic() + self._save_seconds
        while coordinator.is_alive and time.monotonic() < deadline:
            if max(self._signals) - min(self._signals) > _INSISTING_SECONDS:
                return
            coordinator.wait(0.1)

    def _dismiss(self, why: str | int) -> None:
        """Has a child tell the tasks that others have started to leave. It is replaced if it cannot connect."""
        patience, deadline = _MESSENGER_SECONDS, time.monotonic() + self._config.peer_timeout
        while time.monotonic() < deadline:
            foreign = filter(self._membership.is_foreign, self._cluster.servers)
            answers = network.probe_all(task for task in foreign if not self._membership.is_expelled(task))
            if not (present := [task for task, answer in answers.items() if answer is network.Liveness.PRESENT]):
                return
            tell = functools.partial(dismiss, self._chief(), present, self._cluster, why)
            messenger = start_process("tfdist-chief", tell)
            messenger.wait(patience)
            messenger.end()
            if messenger.result is not None:
                return
            patience *= 2


def _list(tasks: Sequence[Task]) -> str:
    return ", ".join(map(str, tasks))
