"""The collector, which steps a batched environment with a policy, and the trajectory that it records."""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from tfdist.envs import last_infos
from tfdist.process import stopwatch
from tfdist.process.helper_thread import first_done
from tfdist.rl.environments import BatchedEnv, Episode, IndependentEnvs, StepResult, stack_masks


class PolicyInput(NamedTuple):
    """What a policy decides on, for some rows of a batched environment.

    Attributes:
        observations: One for each row.
        masks: [rows, choices], True for what is allowed. None allows everything.
        state: [rows, size], the policy's memory, which is 0 at the start of an episode. None if it has no memory.
        rows: Which rows these are.
    """

    observations: np.ndarray
    masks: np.ndarray | None
    state: np.ndarray | None
    rows: np.ndarray

    def select(self, chosen: np.ndarray) -> "PolicyInput":
        """The same for some of these rows, given as a mask or by their places."""
        return PolicyInput._make(None if part is None else part[chosen] for part in self)


class Decision(NamedTuple):
    """A policy's answer, with an entry for each row.

    Attributes:
        actions: As the environment takes them.
        outputs: Any other arrays that the trajectory should keep, such as probabilities and values.
        state: The memory after this step.
    """

    actions: np.ndarray
    outputs: Mapping[str, np.ndarray] = types.MappingProxyType({})
    state: np.ndarray | None = None


Policy = Callable[[PolicyInput], Decision]
Rows = Sequence[int] | np.ndarray | None  # Some rows of a batched environment. None stands for all of them.


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """T steps of N rows. The arrays are [T, N, ...], and its length is T.

    Attributes:
        observations: [T + 1, N, ...]. An episode's end is followed by the next episode's first observation, or by its
            own final one if the row has stopped there.
        masks: [T + 1, N, choices], beside `observations`. None if no row has had a mask.
        states: [T + 1, N, size], the policy's memory beside `observations`. None if it has none.
        actions: As the environment took them.
        rewards, scores, terminated, truncated: As in `StepResult`, but a terminated step is never also truncated.
        valid: False after a row has stopped, and where it was empty. Its rewards and scores are then 0.
        outputs: The policy's other outputs, by name.
        finals: What each truncated step led to, in the order of `array[truncated]`. None if there is no such step.
        episodes: The games that ended in rows that went on.
    """

    observations: np.ndarray
    masks: np.ndarray | None
    states: np.ndarray | None
    actions: np.ndarray
    rewards: np.ndarray
    scores: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    outputs: dict[str, np.ndarray]
    finals: PolicyInput | None
    episodes: list[Episode]

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def ends(self) -> np.ndarray:
        """Where an episode ends, in either way."""
        return self.terminated | self.truncated

    @property
    def lengths(self) -> np.ndarray:
        """[N]: how many steps each row has taken."""
        return self.valid.sum(axis=0)

    def next_observations(self) -> np.ndarray:
        """[T, N, ...] to bootstrap from: what each step led to, unless it is `terminated`."""
        if self.finals is None:
            return self.observations[1:]
        following = self.observations[1:].copy()
        following[self.truncated] = self.finals.observations
        return following

    def next_masks(self) -> np.ndarray | None:
        """[T, N, choices] beside `next_observations`, or None if everything is allowed."""
        final = self.finals.masks if self.finals else None
        if self.masks is not None:
            following = self.masks[1:].copy()
        elif final is not None:
            following = np.ones((*self.valid.shape, final.shape[1]), bool)
        else:
            return None
        following[self.truncated] = True if final is None else final
        return following


class Collector:
    """Steps `envs` with `policy`, and carries the policy's memory. Each call goes on where the last one stopped."""

    def __init__(self, envs: BatchedEnv, policy: Policy, state_size: int = 0, fixed_batch: bool = False) -> None:
        """A row's memory has `state_size` numbers. With `fixed_batch` the policy also sees stopped rows."""
        self.envs, self.policy = envs, stopwatch.as_acting(policy)
        self._state_size, self._fixed_batch = state_size, fixed_batch
        self._state = np.zeros((len(envs), state_size), np.float32)

    @stopwatch.phase(stopwatch.SIMULATING)
    def collect(self, steps: int, rows: Rows = None, until_end: bool = False) -> Trajectory:
        """Takes that many steps in each row, and resets a row whenever its episode ends.

        Args:
            steps: At least 1.
            rows: The rows to step.
            until_end: A row stops at the end of its episode instead, and the caller must `reset` it before it goes on.
                The trajectory is shorter if all rows stop.
        """
        rows = self._resolve(rows)
        if isinstance(self.envs, IndependentEnvs) and not self._fixed_batch:
            return self._collect_independently(self.envs, steps, rows, until_end)
        going, some_have_stopped = np.ones(len(rows), bool), False
        seen, decisions, results, valid, finals, episodes = [self._observe(rows)], [], [], [], [], []
        for _ in range(steps):
            decision = self._decide_among(seen[-1], going) if some_have_stopped else self.policy(seen[-1])
            result = self.envs.step(decision.actions, rows)
            if self._state_size:
                self._state[rows] = decision.state
            decisions.append(decision)
            results.append(result[:4])
            valid.append(going if result.valid is None else going & result.valid)
            # `count_nonzero` is several times quicker than `any` on a few rows, and this runs at every step.
            if is_any_cut_off := np.count_nonzero(result.truncated):
                cut_off = rows[result.truncated & ~result.terminated & going]
                finals += [self._observe(cut_off)] if len(cut_off) else []
            if is_any_cut_off or np.count_nonzero(result.terminated):
                ended = result.terminated | result.truncated
                if until_end:
                    going, some_have_stopped = going & ~ended, True
                else:
                    episodes += self._reset(rows[ended])
            seen.append(self._observe(rows))
            if some_have_stopped and not going.any():
                break

        is_valid = np.array(valid)
        rewards, scores, terminated, truncated = map(np.array, zip(*results, strict=True))
        if some_have_stopped:
            rewards, scores, terminated, truncated = (x * is_valid for x in (rewards, scores, terminated, truncated))
        return Trajectory(
            observations=_stack([inputs.observations for inputs in seen]),
            masks=stack_masks([inputs.masks for inputs in seen]),
            states=np.array([inputs.state for inputs in seen]) if self._state_size else None,
            actions=np.array([decision.actions for decision in decisions]),
            rewards=rewards,
            scores=scores,
            terminated=terminated,
            truncated=truncated & ~terminated,
            valid=is_valid,
            outputs={name: np.array([each.outputs[name] for each in decisions]) for name in decisions[0].outputs},
            finals=_concatenate(finals) if finals else None,
            episodes=episodes,
        )

    def observe(self, rows: Rows = None) -> PolicyInput:
        """What the policy would be given next."""
        return self._observe(self._resolve(rows))

    @stopwatch.phase(stopwatch.SIMULATING)
    def reset(self, rows: Rows = None) -> list[Episode]:
        """Begins a new episode with an empty memory in each row, and returns the games that this ends."""
        return self._reset(self._resolve(rows))

    def _reset(self, rows: np.ndarray) -> list[Episode]:
        if self._state_size:
            self._state[rows] = 0
        episodes = self.envs.reset(rows)
        for episode in episodes:
            last_infos.record(last_infos.TRAINING, episode.info)
        return episodes

    def _resolve(self, rows: Rows) -> np.ndarray:
        if added := len(self.envs) - len(self._state):
            self._state = np.pad(self._state, [(0, added), (0, 0)])
        return np.arange(len(self.envs)) if rows is None else np.asarray(rows, int)

    def _observe(self, rows: np.ndarray) -> PolicyInput:
        observations, masks = self.envs.observe(rows)
        return PolicyInput(observations, masks, self._state[rows] if self._state_size else None, rows)

    def _collect_independently(
        self, envs: IndependentEnvs, steps: int, rows: np.ndarray, until_end: bool
    ) -> Trajectory:
        """`collect` with each row at its own pace. The policy first gets all rows, then those that are ready."""

        def advance(action: np.ndarray, row: np.ndarray) -> tuple[StepResult, PolicyInput | None, list[Episode]]:
            result = envs.step(action, row)
            final = self._observe(row) if result.truncated[0] and not result.terminated[0] else None
            has_ended = result.terminated[0] or result.truncated[0]
            return result, final, self._reset(row) if has_ended and not until_end else []

        sheet, ready = _Sheet(steps, len(rows)), np.arange(len(rows))
        in_flight: dict[Future[Any], int] = {}  # The column of each step that has been started.
        while True:
            seen = self._observe(rows[ready])
            sheet.add_observations(ready, seen)
            if (going := ~sheet.is_finished[ready]).any():
                seen, ready = seen.select(going), ready[going]
                decision = self.policy(seen)
                sheet.add_decision(ready, decision)
                if self._state_size:
                    self._state[seen.rows] = decision.state
                for n, column in enumerate(ready.tolist()):
                    action, row = decision.actions[n : n + 1], seen.rows[n : n + 1]
                    in_flight[envs.submit(row[0], advance, action, row)] = column
            if not in_flight:
                return sheet.trajectory()
            outcomes = {in_flight.pop(future): future.result() for future in first_done(in_flight)}
            for column, (result, final, episodes) in outcomes.items():
                sheet.add_step(column, result, final, episodes, until_end)
            ready = np.array(sorted(outcomes))

    def _decide_among(self, inputs: PolicyInput, going: np.ndarray) -> Decision:
        """Asks the policy about the rows that are still going, and fills in zeros for the others."""
        if self._fixed_batch:
            return self.policy(inputs)
        actions, outputs, state = self.policy(inputs.select(going))

        def spread(array: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(going), *array.shape[1:]), array.dtype)
            whole[going] = array
            return whole

        outputs = {name: spread(array) for name, array in outputs.items()}
        return Decision(spread(actions), outputs, None if state is None else spread(state))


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
            finals=_concatenate([self._finals[key] for key in sorted(self._finals)]) if self._finals else None,
            episodes=[episode for key in sorted(self._episodes) for episode in self._episodes[key]],
        )

    def _write(self, arrays: dict[str, np.ndarray], columns: np.ndarray, entries: Mapping[str, Any]) -> None:
        """Puts each entry at its column's present time. An array is made when its first entry arrives."""
        for name, entry in entries.items():
            if entry is not None:
                if name not in arrays:
                    arrays[name] = np.zeros((self._steps + 1, len(self._lengths), *entry.shape[1:]), entry.dtype)
                arrays[name][self._lengths[columns], columns] = entry


def _stack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.stack` would compare the types of all the arrays first, which is slow for records."""
    whole = np.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    for t, array in enumerate(arrays):
        whole[t] = array
    return whole


def _concatenate(parts: Sequence[PolicyInput]) -> PolicyInput:
    observations, _, states, rows = zip(*parts, strict=True)
    masks = [mask for part in parts for mask in ([None] * len(part.rows) if part.masks is None else part.masks)]
    state = None if states[0] is None else np.concatenate(states)
    return PolicyInput(np.concatenate(observations), stack_masks(masks), state, np.concatenate(rows))
