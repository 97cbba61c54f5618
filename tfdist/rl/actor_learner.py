"""Actors and a learner, as in IMPALA (Espeholt et al. 2018) and Ape-X (Horgan et al. 2018).

    ps --weights--> actor --trajectory--> the learner's buffer --> learner --weights--> ps

An actor's unit of work pulls the policy, collects one trajectory, and sends it straight to the learner. The learner's
unit files what has arrived in its buffer, a queue or a replay, and takes some updates. No worker ever waits inside a
unit. The chief sees only counts, and keeps one of its own: the backlog, which is the steps that have been delivered and
not yet paid for by updates. It gives the learner a unit while the backlog is long enough, and an actor one while it is
short enough. That bounds a queue's lag, and holds a replay's ratio of updates to steps.
"""

import abc
import collections
import dataclasses
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import gymnasium
import numpy as np

from tfdist.cluster.worker import Worker
from tfdist.envs.wrappers import normalisation
from tfdist.nn.compiler import on_gpu
from tfdist.rl import episodes
from tfdist.rl.actor_learner_config import ActorLearnerSettings
from tfdist.rl.collector import Collector
from tfdist.rl.system import GymnasiumSystem
from tfdist.rl.trajectory import Policy, Trajectory
from tfdist.rl.worker_envs import make_worker_envs
from tfdist.training.session import Report, Session

C = TypeVar("C", bound=ActorLearnerSettings)

UPDATES = "updates"  # In the session's state: how many the run has taken.
_ANSWER_SECONDS = 5.0


class Buffer(Protocol):
    """Where the learner files the actors' messages. Those of one actor come in order."""

    def add(self, message: dict[str, Any], /) -> None: ...


class Queue:
    """A buffer that gives out each row of its messages once, oldest first. `len` says how many rows it has."""

    def __init__(self) -> None:
        self._rows: collections.deque[dict[str, np.ndarray]] = collections.deque()

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, message: Mapping[str, np.ndarray]) -> None:
        """Takes arrays that all have the same number of rows."""
        self._rows.extend(dict(zip(message, row, strict=True)) for row in zip(*message.values(), strict=True))

    def take(self, count: int) -> dict[str, np.ndarray]:
        """Removes that many rows, and returns them as one batch."""
        rows = [self._rows.popleft() for _ in range(count)]
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}


class Pace(NamedTuple):
    """How the learner keeps up with the actors.

    Attributes:
        steps_per_update: How many delivered steps earn one update.
        least: The fewest updates that are worth a unit of work. The run's last unit may take fewer.
        most: The most that one unit takes. Actors see new weights only between units.
        slack: No actor begins a trajectory while so many updates are owed.
    """

    steps_per_update: float
    least: int
    most: int
    slack: int


class ActorLearnerWorker(Worker[C], abc.ABC):
    """A worker that can take either role. Its constructor calls `start_playing`, and should compile no update.

    Attributes:
        step: The global step at the start of the present unit.
        updates: How many updates the run had taken by then.
    """

    step = updates = 0

    @abc.abstractmethod
    def message(self, trajectory: Trajectory) -> dict[str, Any]:
        """What an actor sends to the learner. The next trajectory has new weights, so refresh any predictor here."""

    @abc.abstractmethod
    def new_buffer(self) -> Buffer:
        """An empty buffer. Only the learner makes one."""

    @abc.abstractmethod
    def backlog(self) -> float:
        """The steps in the buffer that a new coordinator is to count. If negative, so many must come before updates."""

    @abc.abstractmethod
    def update(self, updates: int, learning_rate: float) -> Mapping[str, Any]:
        """Takes that many updates from the buffer, and returns scalars by tag."""

    def follow_schedules(self, scheduled: Mapping[str, float] | None) -> None:
        """Is given the values of `System.scheduled` before each unit."""

    def delivered_steps(self, trajectory: Trajectory) -> int:
        """What a trajectory adds to the backlog."""
        return int(trajectory.valid.sum())

    @property
    def buffer(self) -> Any:
        """The learner's, with all that has been delivered. It outlives a rebuild of the environments."""
        buffer, inbox = self.context.kept["buffer"], self.context.inbox
        while inbox:
            buffer.add(inbox.popleft())
        return buffer

    def start_playing(self, make: Callable[[], gymnasium.Env], policy: Policy, state_size: int = 0) -> None:
        """Builds `envs`. The first worker is likely to learn, and if it is not to act as well, it starts with one."""
        config, context = self.config, self.context
        count = config.envs_per_worker if context.index or config.learner_plays(context.count) else 1
        self.envs = context.closing(make_worker_envs(config, make, count, lambda _: int(context.rng.integers(2**31))))
        self._new_collector = lambda: Collector(self.envs, policy, state_size)
        self._collector = self._new_collector()

    def act(
        self, step: int, updates: int, statistics: normalisation.Statistics, scheduled: dict[str, float]
    ) -> dict[str, Any]:
        """An actor's unit of work."""
        self.step, self.updates = step, updates
        self.follow_schedules(scheduled)
        if len(self.envs) != self.envs.rows_for(self.config.envs_per_worker):
            self.envs.resize(self.config.envs_per_worker)
            self._collector = self._new_collector()
        self.envs.begin_unit(statistics)
        trajectory = self._collector.collect(self.config.rollout_steps)
        return {
            "message": self.message(trajectory),
            "steps": int(trajectory.valid.sum()),
            "delivered": self.delivered_steps(trajectory),
            "episodes": trajectory.episodes,
            "findings": self.envs.findings(),
        }

    def learn(
        self, step: int, updates: int, count: int, learning_rate: float, scheduled: dict[str, float]
    ) -> dict[str, Any]:
        """The learner's unit of work."""
        self.step, self.updates = step, updates
        self.follow_schedules(scheduled)
        return {"count": count, "scalars": {**self.update(count, learning_rate), "train/learning_rate": learning_rate}}

    def claim_to_learn(self) -> tuple[bool, float, int]:
        """The worker with the highest claim learns: one with a GPU, else the one that did last, else the first."""
        return on_gpu(), self.context.kept.get("appointed", 0.0), -self.context.index

    def take_role(self, learner: int, now: float) -> None:
        """Hears which worker learns. One that has lost that role frees its buffer."""
        kept = self.context.kept
        if learner != self.context.index:
            kept.clear()
            self.context.inbox.clear()
        else:
            kept.update(appointed=now, buffer=kept["buffer"] if "buffer" in kept else self.new_buffer())


@dataclasses.dataclass
class _Flow:
    """What one coordinator knows of the work in progress.

    Attributes:
        backlog: It includes the steps that the learner is paying for now.
        unit_steps: The steps of the last trajectory, which those in progress are expected to take too.
        busy: The worker of each unit in flight.
        acting: How many of those units are an actor's.
    """

    backlog: float
    unit_steps: int
    busy: dict[Future[Any], int] = dataclasses.field(default_factory=dict)
    acting: int = 0


class ActorLearnerSystem(GymnasiumSystem[C]):
    """The chief's side. A step ends when a trajectory has been delivered, and the global step counts its steps.

    Attributes:
        policy_groups: The groups that an actor pulls, if the system has them. The learner trains all groups.
    """

    policy_groups: ClassVar[tuple[str, ...]]
    state_types: ClassVar[dict[str, Any]] = {**GymnasiumSystem.state_types, UPDATES: int}

    _learner: int | None = None
    _flow: _Flow | None = None

    @abc.abstractmethod
    def pace(self) -> Pace:
        """How many updates the steps earn, and how far the learner may fall behind."""

    def learner(self, session: Session) -> int:
        """The index of the worker that learns. Each coordinator chooses it once."""
        if self._learner is None:
            claims = session.wait(session.submit_each("claim_to_learn"))
            _, learner = max(zip(claims, session.worker_indices, strict=True))
            session.wait(session.submit_each("take_role", learner=learner, now=time.time()))
            self._learner = learner
        return self._learner

    def ask_learner(self, session: Session, method: str, /, **arguments: Any) -> Any:
        """Calls a method of the learner between its units. A hook may do so, even while a signal is ending the run."""
        session._stop.extend_grace(_ANSWER_SECONDS)
        return session.wait([session.submit_to(self.learner(session), method, **arguments)])[0]

    def step(self, session: Session) -> Report:
        flow = self._flow = self._flow or self._take_over(session)
        ended: list[Any] = []
        steps, scalars = 0, {}
        while session.in_flight or self._next_job(session, flow, session.step + steps):
            result = session.stream(lambda: self._submit(session, flow, session.step + steps))  # noqa: B023 (called at once)
            del flow.busy[next(unit for unit in flow.busy if unit.done() and unit.result() is result)]
            if "scalars" in result:
                flow.backlog -= result["count"] * self.pace().steps_per_update
                session.state[UPDATES] = session.state.get(UPDATES, 0) + result["count"]
                scalars = result["scalars"]
                continue
            flow.acting, flow.unit_steps = flow.acting - 1, max(result["steps"], 1)
            flow.backlog += result["delivered"]
            self.take_in(session, result["findings"])
            steps, ended = steps + result["steps"], ended + result["episodes"]
            # The last step goes on until all work is done, so that the last checkpoint has learnt from everything.
            if not (session.should_stop or self._is_spent(session.step + steps)):
                break
        scalars |= episodes.record(session.state, ended)
        return Report(steps, steps, scalars, {**episodes.progress(session.state), UPDATES: session.state[UPDATES]})

    def _take_over(self, session: Session) -> _Flow:
        """A coordinator starts from what the learner holds, which may be more or less than its predecessor knew of."""
        config = self.config
        self._group_names = [group.name for group in self.groups(config)]
        self._learner_acts = config.learner_plays(session.workers)
        session.note_choice("learner_acts", str(self._learner_acts))
        session.state.setdefault(UPDATES, 0)
        return _Flow(self.ask_learner(session, "backlog"), config.envs_per_worker * config.rollout_steps)

    def _is_spent(self, step: int) -> bool:
        return self.last_step is not None and step >= self.last_step

    def _next_job(self, session: Session, flow: _Flow, step: int) -> tuple[int, int] | None:
        """An idle worker that has something to do, and how many updates it is to take. With 0 it is to act."""
        if session.should_stop:
            return None
        pace, learner = self.pace(), self.learner(session)
        idle = [worker for worker in session.worker_indices if worker not in flow.busy.values()]
        owed = int(flow.backlog / pace.steps_per_update)
        if learner in idle and owed >= (1 if self._is_spent(step) else pace.least):
            return learner, min(owed, pace.most)
        if owed >= max(pace.slack, pace.least) or self._is_spent(step + flow.acting * flow.unit_steps):
            return None
        actors = [worker for worker in idle if worker != learner] or (idle if self._learner_acts else [])
        return (actors[0], 0) if actors else None

    def _submit(self, session: Session, flow: _Flow, step: int) -> Future[Any] | None:
        if (job := self._next_job(session, flow, step)) is None:
            return None
        worker, count = job
        if count:
            step = max(step - max(int(flow.backlog), 0), 0)  # Schedules follow the steps that have been learnt from.
        progress: dict[str, Any] = {"step": step, "updates": session.state[UPDATES], "scheduled": self.scheduled(step)}
        if count:
            rate = self.scheduled_rate(step, session.state)
            unit = session.submit_to(
                worker, "learn", trains=self._group_names, count=count, learning_rate=rate, **progress
            )
        else:
            reads = [name for name in self._group_names if name in self.policy_groups]
            unit = session.submit_to(
                worker, "act", reads=reads, send_to=self.learner(session), statistics=self.statistics, **progress
            )
            flow.acting += 1
        flow.busy[unit] = worker
        return unit
