"""The monitored session: what a system and its hooks see of a run."""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from tfdist import checkpoint
from tfdist.cluster import rpc, tables
from tfdist.cluster.executor import Executor
from tfdist.envs import last_infos
from tfdist.errors import TfdistError
from tfdist.nn.layout import Arrays
from tfdist.training import session_envs
from tfdist.training.run_directory import OwnFiles, RunDirectory
from tfdist.training.stop import AwakeClock, StopState
from tfdist.training.summaries import Summaries
from tfdist.training.time_shares import TimeShares

# A group's name, or that of a sparse group with the ids of the rows that a unit uses.
Use = str | tuple[str, npt.ArrayLike]


class NotFiniteError(TfdistError):
    """Training has produced a NaN or an infinity."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} is NaN or infinite at step {step}. It was not saved, so the newest checkpoint is sound. "
            "Check the environment's observations and rewards, or lower the learning rate."
        )


@dataclasses.dataclass(frozen=True)
class Report:
    """What one `System.step` did.

    Attributes:
        steps: How far the global step advances.
        env_steps: Agent decisions taken.
        scalars: Values by TensorBoard tag. Unless the system has `iterations`, they are averaged over about 10 s.
        extras: Values for `metrics.jsonl` and the progress bar only; the latest counts.
        data: Anything else that the system's own hooks need.
    """

    steps: int = 1
    env_steps: int = 0
    scalars: Mapping[str, float] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    data: Any = None


class Session:
    """A run in progress, on the chief.

    Attributes:
        system: The `System` that is being trained.
        config: The run's settings.
        run_dir: The folder of its checkpoints.
        step: The global step, counted from the reports of finished steps.
        env_steps: Agent decisions so far.
        state: Small JSON values that are saved with every checkpoint and restored from it.
        envs: The environments of all workers, with `set_attr`, `get_attr` and `call`.
        files: Knows which files are the run's own.
        summaries: Writes to TensorBoard, at the current step.
        workers: How many workers are taking units now.
        worker_indices: The `context.index` of each of them.
    """

    def __init__(
        self,
        system: Any,
        executor: Executor,
        directory: RunDirectory,
        start: checkpoint.Checkpoint,
        resumed: bool,
        stop: StopState,
        remember_hooks: Callable[[int], None],
        times: TimeShares,
    ) -> None:
        self.system = system
        self.config = system.config
        self.run_dir = directory.path
        self.step = start.step
        self.env_steps = start.env_steps
        self.state: dict[str, Any] = copy.deepcopy(dict(start.state))
        self.workers = executor.workers
        self.worker_indices = executor.indices
        self.tasks = executor.tasks
        self.resumed = resumed
        self.files = OwnFiles(self.run_dir, system.name, self.state, resumed)
        self.summaries = Summaries(
            directory, self.files, self.state, lambda: self.step - int(system.iterations), resumed
        )
        self.envs = session_envs.SessionEnvs(
            self.state, self.workers, lambda **request: self.wait(self.submit_each("_answer_hook", **request))
        )
        self._executor = executor
        self._stop = stop
        self._remember_hooks = remember_hooks  # Given the step, before each numbered checkpoint. See `hooks.memory`.
        self._in_flight: list[Future[Any]] = []
        # What came back beside each unit's result. It is counted when `wait` or `stream` returns that result.
        self._counts: weakref.WeakKeyDictionary[Future[Any], dict[str, Any]] = weakref.WeakKeyDictionary()
        self._infos: list[dict[str, Any]] = []
        self._info_reader = last_infos.InfoReader(last_infos.TRAINING, self.config.log_info)
        self._times = times
        self._choices: dict[str, str] = {}
        self._first_step = start.step
        self._earlier_seconds = start.seconds
        self._clock = AwakeClock()

    @property
    def seconds(self) -> float:
        """Training time over all launches of the run, without their start-up or any time spent suspended."""
        return self._earlier_seconds + self._clock.read()

    @property
    def _is_out_of_time(self) -> bool:
        """Whether `--max_seconds` has passed before the budget was used, so that the next launch has to go on."""
        limit, last_step = self._stop.time_limit, self.system.last_step
        return limit is not None and self.seconds >= limit and (last_step is None or self.step < last_step)

    def request_stop(self) -> None:
        """Ends the run after the current step."""
        self._stop.finished = True

    @property
    def should_stop(self) -> bool:
        return self._stop.finished or self._stop.interrupted

    @property
    def finished(self) -> bool:
        """In a hook's `end`: True if the run stopped by request, False for a signal, an error or a new coordinator."""
        return self._stop.finished

    @property
    def restarting(self) -> bool:
        """In a hook's `end`: whether a new coordinator is about to go on with the run."""
        return self._stop.restart and not self._stop.finished

    def submit(
        self, method: str, /, *, reads: Sequence[Use] = (), trains: Sequence[Use] = (), **arguments: Any
    ) -> Future[Any]:
        """Has the next free worker call `method(**arguments)`. Get the result with `wait` or `stream`.

        Args:
            method: A method of the system's `Worker`.
            reads: Groups that the worker pulls first. For some rows of a sparse group, give `(name, ids)`.
            trains: Groups that it pulls first and pushes its changes to afterwards.
            **arguments: Dictionaries, lists, numbers, text and NumPy arrays.
        """
        return self._result_only(self._executor.submit(method, arguments, *self._prepare(reads, trains)))

    def submit_to(
        self,
        worker: int,
        method: str,
        /,
        *,
        reads: Sequence[Use] = (),
        trains: Sequence[Use] = (),
        send_to: int | None = None,
        **arguments: Any,
    ) -> Future[Any]:
        """Like `submit`, for one of `worker_indices`. If that worker is lost, the step is taken again without it.

        With `send_to`, the method returns a dictionary. Its entry "message" goes straight to the `context.inbox` of
        the worker with that index, and is there by the time that the rest of the result is here.
        """
        return self._result_only(
            self._executor.submit_to(worker, method, arguments, *self._prepare(reads, trains), send_to)
        )

    def submit_each(
        self,
        method: str,
        /,
        *,
        reads: Sequence[Use] = (),
        trains: Sequence[Use] = (),
        with_peers: bool = False,
        **arguments: Any,
    ) -> list[Future[Any]]:
        """Like `submit`, but every worker that is present gets the unit, once. The results are in the workers' order.

        If one of them is lost, the step is taken again by those that remain. `with_peers` gives the method one more
        argument, `peers`, through which the workers send arrays straight to each other.
        """
        units = self._executor.submit_each(method, arguments, *self._prepare(reads, trains), with_peers)
        return list(map(self._result_only, units))

    def _prepare(
        self, reads: Sequence[Use], trains: Sequence[Use]
    ) -> tuple[tuple[str, ...], tuple[str, ...], dict[str, np.ndarray]]:
        """Readies the executor for a unit. Returns the groups that it reads and trains, and the sparse ones' rows."""
        self._executor.notice = {
            "attributes": self.envs._unsent(),
            "log_info": self.config.log_info,
            "is_first_step": self.step == self._first_step,
        }
        groups, ids = self._executor.groups, {}
        read, trained = (dict((use, None) if isinstance(use, str) else use for use in uses) for uses in (reads, trains))
        for name, rows in (read | trained).items():
            if name not in groups:
                raise ValueError(f"there is no group {name!r}; the system has {list(groups)}")
            if rows is not None or groups[name].group.sparse:
                ids[name] = tables.checked_ids(groups[name].group, rows)
        self._stop.check()
        return tuple(read), tuple(trained), ids

    def _result_only(self, unit: Future[Any]) -> Future[Any]:
        """The future of the method's own result, without what the worker's host sends beside it."""
        outer: Future[Any] = Future()

        def result() -> Any:
            value, self._counts[outer] = unit.result()
            return value

        unit.add_done_callback(lambda _: rpc.fulfil(outer, result))
        return outer

    def _take(self, unit: Future[Any]) -> Any:
        """The result of a finished unit, whose times and infos now count."""
        if counts := self._counts.pop(unit, None):
            self.envs._confirm(counts["worker"], counts["version"])
            self._times.add(**counts["times"])
            self._infos.append(counts["infos"])
        return unit.result()

    def _completed(self, report: Report) -> Report:
        """A step's report, with the values of the user's schedules, and `--log_info` of the episodes that ended."""
        infos, self._infos = self._infos, []
        scheduled = {f"train/{name}": value for name, value in self.system.scheduled(self.step).items()}
        if not (scheduled or self.config.log_info):
            return report
        taken = [key for key in self.config.log_info if f"episode/{key}" in report.scalars]
        tagged = {f"episode/{key}": mean for key, mean in self._info_reader.means(infos, taken).items()}
        return dataclasses.replace(report, scalars={**scheduled, **report.scalars, **tagged})

    def note_choice(self, flag: str, value: str) -> None:
        """Shows what a flag has come to mean for this run, in TensorBoard's Text tab and in the closing summary."""
        self._choices[flag] = value
        self.summaries.text(flag, f"`--{flag}={value}`, with {self.workers} worker(s)")

    def wait(self, units: Iterable[Future[Any]]) -> list[Any]:
        """The barrier of a synchronous round: the results of all units, in their order."""
        units = list(units)
        self._stop.wait(units, every=True)
        return list(map(self._take, units))

    def stream(self, submit: Callable[[], Future[Any] | None]) -> Any:
        """For asynchronous training: keeps every worker busy with units from `submit`, and returns the next result.

        `submit` may return None while `in_flight` units are enough to finish the run. After a stop is requested, the
        loop keeps stepping until the units in flight are counted.
        """
        # A spare unit hides the chief's latency. A lone worker gets none, so that a seed repeats its run.
        depth = self.workers + (self.workers > 1)
        while len(self._in_flight) < depth and not (self.should_stop and self._in_flight):
            if (unit := submit()) is None:
                break
            self._in_flight.append(unit)
        done = self._stop.wait(self._in_flight, every=False)
        oldest = next(unit for unit in self._in_flight if unit in done)
        self._in_flight.remove(oldest)
        return self._take(oldest)

    @property
    def in_flight(self) -> int:
        """Units that `stream` has submitted and not yet returned."""
        return len(self._in_flight)

    def read(self, group: str) -> dict[str, np.ndarray]:
        """A group's weights, by name."""
        return self._executor.groups[group].read()

    def assign(self, group: str, arrays: Arrays) -> None:
        """Replaces a group's weights."""
        self._executor.groups[group].assign(arrays)

    def apply_gradients(self, group: str, gradients: Arrays, learning_rate: float) -> None:
        """Takes one optimiser step on the ps, as for gradients averaged over a synchronous round.

        A sparse group also takes `tf.IndexedSlices`.
        """
        self._executor.groups[group].apply(gradients, learning_rate)

    def snapshot(self) -> checkpoint.Checkpoint:
        """What a save would write now, in memory."""
        shared = {key: array for group in self._executor.groups.values() for key, array in group.read_all().items()}
        for key, array in shared.items():
            if not np.isfinite(array).all():
                raise NotFiniteError(key, self.step)
        return checkpoint.Checkpoint(
            self.run_dir,
            self.system.checkpoint_arrays(self, shared),
            command=self.system.name,
            settings=self.config.as_dict(),
            step=self.step,
            env_steps=self.env_steps,
            seconds=self.seconds,
            state=copy.deepcopy(self.state),
        )

    def save(
        self, name: str, select: Callable[[Arrays], Arrays] | None = None, snapshot: checkpoint.Checkpoint | None = None
    ) -> Path:
        """Writes the run, or an earlier snapshot, at `run_dir / name`: all arrays, or those that `select` makes.

        Returns:
            The absolute path to give to `load_model`. It has another name if a file that is not the run's has `name`.
        """
        snapshot = snapshot or self.snapshot()
        arrays = select(snapshot.arrays) if select else snapshot.arrays
        path = self.files.checkpoint(self.run_dir / name)
        session_envs.remember_paths(self.state)
        checkpoint.write(snapshot.replace(path=path, arrays=arrays))
        return path
