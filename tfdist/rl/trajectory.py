"""What a policy is given and what it answers, and the trajectory that a collector makes of them."""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfdist.rl.environments.base import Episode, stack_masks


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


def join_inputs(parts: Sequence[PolicyInput]) -> PolicyInput:
    """The rows of all the parts, one after another."""
    observations, _, states, rows = zip(*parts, strict=True)
    masks = [mask for part in parts for mask in ([None] * len(part.rows) if part.masks is None else part.masks)]
    state = None if states[0] is None else np.concatenate(states)
    return PolicyInput(np.concatenate(observations), stack_masks(masks), state, np.concatenate(rows))
