"""How a collector steps rows that need not wait for one another, such as those of `--env_threads`."""

import abc
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from tfdist.process.helper_thread import first_done
from tfdist.rl.environments.base import BatchedEnv, Episode, StepResult
from tfdist.rl.trajectory import Decision, Policy, PolicyInput, Trajectory, join_inputs


class IndependentEnvs(BatchedEnv):
    """A batched environment whose rows can be stepped at the same time."""

    @abc.abstractmethod
    def submit(self, row: int, job: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Starts a job, which may step, observe and reset that one row."""


def collect_independently(
    envs: IndependentEnvs,
    observe: Callable[[np.ndarray], PolicyInput],
    decide: Policy,
    reset: Callable[[np.ndarray], list[Episode]],
    steps: int,
    rows: np.ndarray,
    until_end: bool,
) -> Trajectory:
    """`Collector.collect` with each row at its own pace. The three functions are the collector's, which has the memory.

    The policy is called on this thread. Its first call has all the rows, on which Sarsa relies, since it has chosen
    their actions ahead. Each later call has the rows that are ready.
    """

    def advance(action: np.ndarray, row: np.ndarray) -> tuple[StepResult, PolicyInput | None, list[Episode]]:
        result = envs.step(action, row)
        final = observe(row) if result.truncated[0] and not result.terminated[0] else None
        has_ended = result.terminated[0] or result.truncated[0]
        return result, final, reset(row) if has_ended and not until_end else []

    sheet, ready = _Sheet(steps, len(rows)), np.arange(len(rows))
    in_flight: dict[Future[Any], int] = {}  # The column of each step that has been started.
    while True:
        seen = observe(rows[ready])
        sheet.add_observations(ready, seen)
        if (going := ~sheet.is_finished[ready]).any():
            seen, ready = seen.select(going), ready[going]
            decision = decide(seen)
            sheet.add_decision(ready, decision)
            for n, column in enumerate(ready.tolist()):
                action, row = decision.actions[n : n + 1], seen.rows[n : n + 1]
                in_flight[envs.submit(row[0], advance, action, row)] = column
        if not in_flight:
            return sheet.trajectory()
        outcomes = {in_flight.pop(future): future.result() for future in first_done(in_flight)}
        for column, (result, final, episodes) in outcomes.items():
            sheet.add_step(column, result, final, episodes, until_end)
        ready = np.array(sorted(outcomes))


class _Sheet:
    """A trajectory in the making, each of whose columns fills at its own pace.

    Attributes:
        is_finished: Which columns have taken their last step.
    """

    def __init__(self, steps: int, columns: int) -> None:
        self.is_finished = np.zeros(columns, bool)
        self._steps, self._lengths = steps, np.zeros(columns, int)
        self._arrays: dict[str, np.ndarray] = {}
        self._outputs: dict[str, np.ndarray] = {}
        # These two are kept by time and column, because the trajectory lists them in that order.
        self._finals: dict[tuple[int, int], PolicyInput] = {}
        self._episodes: dict[tuple[int, int], list[Episode]] = {}

    def add_observations(self, columns: np.ndarray, seen: PolicyInput) -> None:
        self._write(self._arrays, columns, {"observations": seen.observations, "states": seen.state})
        # What is forbidden is stored, so that the zeros of a step without a mask allow everything.
        self._write(self._arrays, columns, {"forbidden": None if seen.masks is None else ~seen.masks})

    def add_decision(self, columns: np.ndarray, decision: Decision) -> None:
        self._write(self._arrays, columns, {"actions": decision.actions})
        self._write(self._outputs, columns, decision.outputs)

    def add_step(
        self, column: int, result: StepResult, final: PolicyInput | None, episodes: list[Episode], until_end: bool
    ) -> None:
        t = int(self._lengths[column])
        self._write(self._arrays, np.array([column]), result._asdict())
        if final:
            self._finals[t, column] = final
        if episodes:
            self._episodes[t, column] = episodes
        self._lengths[column] += 1
        has_ended = result.terminated[0] or result.truncated[0]
        self.is_finished[column] = t + 1 == self._steps or (until_end and has_ended)

    def trajectory(self) -> Trajectory:
        arrays, length = self._arrays, self._lengths.max()
        for array in (arrays[name] for name in arrays.keys() & {"observations", "forbidden"}):
            for column, end in enumerate(self._lengths):  # A row that has stopped keeps its final observation.
                array[end + 1 : length + 1, column] = array[end, column]
        return Trajectory(
            observations=arrays["observations"][: length + 1],
            masks=~arrays["forbidden"][: length + 1] if "forbidden" in arrays else None,
            states=arrays["states"][: length + 1] if "states" in arrays else None,
            **{name: arrays[name][:length] for name in ("actions", "rewards", "scores", "terminated")},
            truncated=(arrays["truncated"] & ~arrays["terminated"])[:length],
            valid=np.arange(length)[:, None] < self._lengths,
            outputs={name: array[:length] for name, array in self._outputs.items()},
            finals=join_inputs([self._finals[key] for key in sorted(self._finals)]) if self._finals else None,
            episodes=[episode for key in sorted(self._episodes) for episode in self._episodes[key]],
        )

    def _write(self, arrays: dict[str, np.ndarray], columns: np.ndarray, entries: Mapping[str, Any]) -> None:
        """Puts each entry at its column's present time. An array is made when its first entry arrives."""
        for name, entry in entries.items():
            if entry is not None:
                if name not in arrays:
                    arrays[name] = np.zeros((self._steps + 1, len(self._lengths), *entry.shape[1:]), entry.dtype)
                arrays[name][self._lengths[columns], columns] = entry
