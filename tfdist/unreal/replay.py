"""One actor's recent steps, from which the auxiliary tasks draw.

It is separate from `tfdist.rl.replay` because it has to draw exactly as the original does, quirks included.
"""

import cv2
import numpy as np

from tfdist.unreal.batch import RewardSample, Rollout, Segment, action_reward, reward_class
from tfdist.unreal.environment import FRAME_SHAPE
from tfdist.unreal.network import RP_FRAMES

_CELLS = (20, 20)


def pixel_change(frame_tm1: np.ndarray, frame_t: np.ndarray) -> np.ndarray:
    """The mean absolute change, from 0 to 1, in each 4x4 cell of the central 80x80 pixels."""
    cells = cv2.resize(cv2.absdiff(frame_t[2:-2, 2:-2], frame_tm1[2:-2, 2:-2]), _CELLS, interpolation=cv2.INTER_AREA)
    return cells @ np.full(3, 1 / (3 * 255), np.float32)


class AuxiliaryReplay:
    """A ring of records. Each holds an observation as bytes, the action taken there, and its clipped reward.

    Draw from it only when it is full.

    Attributes:
        dropped: How many steps `add` has refused.
    """

    def __init__(self, capacity: int, num_actions: int, pixel_changes: bool) -> None:
        self._capacity = capacity
        self._num_actions = num_actions
        self._added = self.dropped = 0
        self._frames = np.zeros((capacity, *FRAME_SHAPE), np.uint8)
        self._action_reward = np.zeros((capacity, num_actions + 1), np.float32)
        self._actions = np.zeros(capacity, np.int32)
        self._rewards = np.zeros(capacity, np.float32)
        self._terminals = np.zeros(capacity, bool)
        self._truncations = np.zeros(capacity, bool)
        self._allowed = np.ones((capacity, num_actions), bool)
        self._changes = np.zeros((capacity if pixel_changes else 0, *_CELLS), np.float32)

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    @property
    def room(self) -> int:
        """How many more records it takes before it is full."""
        return self._capacity - len(self)

    def add(self, rollout: Rollout) -> None:
        """Records the steps. An episode of a single step is dropped, since no segment could be drawn from it."""
        seen, slots = rollout.observations, self._slots(np.arange(rollout.length))
        if rollout.ended and rollout.length == 1 and self._terminals[slots[0] - 1]:
            self.dropped += 1
            return
        frames = seen["frame"]
        for t, slot in enumerate(slots.tolist()):
            self._frames[slot] = frames[t] + 0.5  # The cast truncates, so this rounds.
            if len(self._changes):
                self._changes[slot] = pixel_change(frames[t], frames[t + 1])
        self._action_reward[slots] = action_reward(seen[:-1], self._num_actions, clip=True)
        self._actions[slots], self._rewards[slots] = seen["action"][1:], seen["reward"][1:].clip(-1, 1)
        self._allowed[slots] = True if rollout.allowed is None else rollout.allowed[:-1]
        self._terminals[slots] = self._truncations[slots] = False
        self._terminals[slots[-1]], self._truncations[slots[-1]] = rollout.ended, rollout.truncated
        self._added += rollout.length

    def segment(self, rng: np.random.Generator, steps: int, *, pixel_changes: bool, corrected: bool) -> Segment:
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
        return Segment(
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
        """Where the records of these ages lie in the ring. Age 0 is the oldest, and so the next to be overwritten."""
        return np.asarray((self._added + ages) % self._capacity)
