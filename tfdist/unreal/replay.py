"""One actor's recent steps, from which the auxiliary tasks draw."""

import numpy as np

from tfdist.unreal import frames
from tfdist.unreal.batch import RewardSample, Sequence, reward_class
from tfdist.unreal.environment import Observation, clipped
from tfdist.unreal.network import RP_FRAMES


class Replay:
    """A ring of records: an observation as uint8, the action taken there, and what came of it.

    Rewards are clipped. Sample it only when it is full.
    """

    def __init__(self, capacity: int, num_actions: int, pixel_changes: bool) -> None:
        self._capacity = capacity
        self._num_actions = num_actions
        self._added = 0
        self._frames = np.zeros((capacity, *frames.SHAPE), np.uint8)
        self._action_reward = np.zeros((capacity, num_actions + 1), np.float32)
        self._actions = np.zeros(capacity, np.int32)
        self._rewards = np.zeros(capacity, np.float32)
        self._terminals = np.zeros(capacity, bool)
        self._truncations = np.zeros(capacity, bool)
        self._allowed = np.ones((capacity, num_actions), bool)
        self._changes = np.zeros((capacity if pixel_changes else 0, *frames.CELLS), np.float32)

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(
        self,
        before: Observation,
        after: Observation,
        terminal: bool,
        truncated: bool = False,
        allowed: np.ndarray | None = None,
    ) -> bool:
        """Records a step, unless it ends an episode of one step, which is no use as a sequence. Says whether it did."""
        slot = self._added % self._capacity
        if terminal and self._terminals[slot - 1]:
            return False
        self._frames[slot] = before.frame + 0.5  # The cast truncates.
        self._action_reward[slot] = before.action_reward(self._num_actions, clip=True)
        self._actions[slot], self._rewards[slot], self._terminals[slot] = after.action, clipped(after.reward), terminal
        self._truncations[slot] = truncated
        self._allowed[slot] = True if allowed is None else allowed
        if len(self._changes):
            self._changes[slot] = frames.pixel_change(before.frame, after.frame)
        self._added += 1
        return True

    def sequence(self, rng: np.random.Generator, steps: int, *, pixel_changes: bool, corrected: bool) -> Sequence:
        """Up to `steps` consecutive steps of one episode, with their rewards or their pixel changes.

        The original keeps the last record for the bootstrap even when it is terminal, so that an episode's last step
        is never learned. Corrected, that step is a target, and the bootstrap after it is 0. But a time limit's
        last record stays the bootstrap, since the observation after it is not kept.
        """
        start = int(rng.integers(self._capacity - steps - 2))
        start += int(self._terminals[self._slots(start)])
        slots = self._slots(start + np.arange(steps + 1))
        ends = np.flatnonzero(self._terminals[slots[:-1]])
        terminal = corrected and len(ends) > 0 and not self._truncations[slots[ends[0]]]
        length = ends[0] + terminal if len(ends) else steps
        return Sequence(
            self._frames[slots],
            self._action_reward[slots],
            self._actions[slots[:-1]],
            (self._changes if pixel_changes else self._rewards)[slots[:-1]],
            np.array(length, np.int32),
            np.array(terminal),
            self._allowed[slots],
        )

    def reward_sample(self, rng: np.random.Generator, *, corrected: bool) -> RewardSample:
        """The frames that lead up to a reward, which is zero half the time if there are both kinds.

        The original's frames stop one short of the frame on which the action was chosen, and may span two episodes.
        Corrected, they end with that frame, and an episode's first frame stands in for any before it.
        """
        rewarded = self._rewards[self._slots(np.arange(RP_FRAMES, self._capacity))] != 0
        kinds = [kind for kind in (np.flatnonzero(~rewarded), np.flatnonzero(rewarded)) if len(kind)]
        age = RP_FRAMES + int(rng.choice(kinds[rng.integers(len(kinds))]))
        slots = self._slots(np.arange(age - RP_FRAMES, age) + corrected)
        if corrected and len(ends := np.flatnonzero(self._terminals[slots[:-1]])):
            slots[: ends[-1] + 1] = slots[ends[-1] + 1]
        return RewardSample(self._frames[slots], np.array(reward_class(self._rewards[self._slots(age)]), np.int32))

    def _slots(self, ages: int | np.ndarray) -> np.ndarray:
        """Where the records lie, counted from the oldest."""
        return np.asarray((self._added + ages) % self._capacity)
