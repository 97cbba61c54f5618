"""What one update learns from: a rollout, and draws from the actor's replay for the auxiliary tasks.

Every shape in a batch is fixed, so that the update is compiled only once. The replay is separate from
`tfdist.rl.replay` because it has to draw exactly as the original does, quirks included.
"""

from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from tfdist.rl.trajectory import Trajectory
from tfdist.unreal.environment import FRAME_SHAPE, action_reward
from tfdist.unreal.network import RP_FRAMES

_CELLS = (20, 20)


class Segment(NamedTuple):
    """Consecutive steps of one episode and the observation after them, padded to n steps.

    Attributes:
        frames: [n + 1, 84, 84, 3]. Row `length` is the observation to bootstrap from.
        action_reward: [n + 1, A + 1], the LSTM's other input.
        actions: [n].
        rewards: [n], or for pixel control the pixel changes [n, 20, 20].
        length: How many steps are real.
        terminal: Whether the last real step ended the episode, which makes the bootstrap 0.
        allowed: [n + 1, A], the environment's mask at each frame. None allows everything.
    """

    frames: np.ndarray
    action_reward: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    length: np.ndarray
    terminal: np.ndarray
    allowed: np.ndarray | None = None


class RewardSample(NamedTuple):
    """Three frames, oldest first, and the `reward_class` of the reward that followed them."""

    frames: np.ndarray
    label: np.ndarray


class UnrealBatch(NamedTuple):
    """A rollout with the LSTM's c and h before it, and a replayed sample for each auxiliary task that is on."""

    rollout: Segment
    state: tuple[np.ndarray, np.ndarray]
    pixel_control: Segment | None = None
    value_replay: Segment | None = None
    reward_prediction: RewardSample | None = None

    def segments(self) -> dict[str, Segment]:
        """What passes through the LSTM: `base`, which is the rollout, and then `pc` and `vr` if they are on."""
        named = {"base": self.rollout, "pc": self.pixel_control, "vr": self.value_replay}
        return {name: segment for name, segment in named.items() if segment is not None}

    def split_off_frames(self) -> tuple[list[np.ndarray], Self]:
        """The frames of all tasks in order, and the batch without them.

        A compiled function concatenates a list while it copies its arguments, so the frames are only copied once.
        """
        parts: dict[str, Any] = {name: part for name, part in self._asdict().items() if hasattr(part, "frames")}
        small = self._replace(**{name: part._replace(frames=np.zeros(0)) for name, part in parts.items()})
        return [part.frames for part in parts.values()], small


class Rollout(NamedTuple):
    """One row of a trajectory that was collected with `until_end`, up to where that row stopped.

    Attributes:
        observations: Records of `environment.OBSERVATION`. There is one more of them than there are steps.
        allowed: The masks beside them. None allows everything.
        terminated: Whether the last step terminated the episode.
        truncated: Whether a time limit cut the episode off there.
    """

    observations: np.ndarray
    allowed: np.ndarray | None = None
    terminated: bool = False
    truncated: bool = False

    @classmethod
    def of(cls, trajectory: Trajectory, n: int) -> Self:
        """Column `n` of the trajectory."""
        end = trajectory.lengths[n] + 1
        allowed = None if trajectory.masks is None else trajectory.masks[:end, n]
        endings = (bool(flags[:, n].any()) for flags in (trajectory.terminated, trajectory.truncated))
        return cls(trajectory.observations[:end, n], allowed, *endings)

    @property
    def length(self) -> int:
        """The number of steps."""
        return len(self.observations) - 1

    @property
    def ended(self) -> bool:
        """Whether the episode is over, in either way."""
        return self.terminated or self.truncated

    def segment(self, steps: int, num_actions: int, corrected: bool) -> Segment:
        """The rollout, padded to `steps`, for A3C's loss.

        The original learns from raw rewards here and feeds them to the LSTM, except at the bootstrap, although value
        replay trains the same head on clipped ones. It also takes a time limit for a real ending. With `corrected`,
        all rewards are clipped and a time limit is bootstrapped.
        """
        seen, missing = self.observations, steps - self.length
        last_steps = action_reward(seen, num_actions, clip=corrected)
        last_steps[-1, -1] = last_steps[-1, -1].clip(-1, 1)
        rewards = seen["reward"][1:].clip(-1, 1) if corrected else seen["reward"][1:]

        def padded(array: np.ndarray, value: int = 0) -> np.ndarray:
            if not missing:
                return array
            return np.concatenate([array, np.full((missing, *array.shape[1:]), value, array.dtype)])

        allowed = np.ones((steps + 1, num_actions), bool) if self.allowed is None else padded(self.allowed, 1)
        terminal = self.terminated if corrected else self.ended
        frames, last_steps, actions, rewards = map(padded, (seen["frame"], last_steps, seen["action"][1:], rewards))
        length = np.array(self.length, np.int32)
        return Segment(frames, last_steps, actions, rewards, length, np.array(terminal), allowed)


def reward_class(reward: float) -> int:
    """The label that reward prediction learns: 0 for a reward of zero, 1 for a positive and 2 for a negative one."""
    return 0 if reward == 0 else 1 if reward > 0 else 2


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
