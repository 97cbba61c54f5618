"""The collector, which steps a batched environment with a policy, and the trajectory that it records."""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfdist.envs import last_infos
from tfdist.process import stopwatch
from tfdist.rl.environments import BatchedEnv, Episode, stack_masks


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
        valid: False after a row has stopped. Its rewards and scores are then 0.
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
        going, some_have_stopped = np.ones(len(rows), bool), False
        seen, decisions, results, valid, finals, episodes = [self._observe(rows)], [], [], [], [], []
        for _ in range(steps):
            decision = self._decide_among(seen[-1], going) if some_have_stopped else self.policy(seen[-1])
            result = self.envs.step(decision.actions, rows)
            if self._state_size:
                self._state[rows] = decision.state
            decisions.append(decision)
            results.append(result)
            valid.append(going)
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

    def _decide_among(self, inputs: PolicyInput, going: np.ndarray) -> Decision:
        """Asks the policy about the rows that are still going, and fills in zeros for the others."""
        if self._fixed_batch:
            return self.policy(inputs)
        masks, state = (None if part is None else part[going] for part in (inputs.masks, inputs.state))
        actions, outputs, state = self.policy(PolicyInput(inputs.observations[going], masks, state, inputs.rows[going]))

        def spread(array: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(going), *array.shape[1:]), array.dtype)
            whole[going] = array
            return whole

        outputs = {name: spread(array) for name, array in outputs.items()}
        return Decision(spread(actions), outputs, None if state is None else spread(state))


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
