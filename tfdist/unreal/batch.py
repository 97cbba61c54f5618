"""What one update learns from. Every shape is fixed, so that the update is compiled only once."""

from typing import Any, NamedTuple, Self

import numpy as np

from tfdist.rl.collector import Trajectory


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
            return (
                np.concatenate([array, np.full((missing, *array.shape[1:]), value, array.dtype)]) if missing else array
            )

        allowed = np.ones((steps + 1, num_actions), bool) if self.allowed is None else padded(self.allowed, 1)
        terminal = self.terminated if corrected else self.ended
        frames, last_steps, actions, rewards = map(padded, (seen["frame"], last_steps, seen["action"][1:], rewards))
        length = np.array(self.length, np.int32)
        return Segment(frames, last_steps, actions, rewards, length, np.array(terminal), allowed)


def action_reward(observations: np.ndarray, num_actions: int, clip: bool) -> np.ndarray:
    """For each observation, the action that led to it as one-hot, and then that action's reward."""
    rows = np.zeros((len(observations), num_actions + 1), np.float32)
    rows[np.arange(len(rows)), observations["action"]] = 1
    rows[:, -1] = np.minimum(np.maximum(observations["reward"], -1), 1) if clip else observations["reward"]
    return rows


def reward_class(reward: float) -> int:
    """The label that reward prediction learns: 0 for a reward of zero, 1 for a positive and 2 for a negative one."""
    return 0 if reward == 0 else 1 if reward > 0 else 2
