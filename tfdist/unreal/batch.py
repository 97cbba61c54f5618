"""What one update learns from. Shapes are fixed, so that the update is compiled once."""

from typing import Any, NamedTuple

import numpy as np


class Sequence(NamedTuple):
    """Up to n steps and the observation after them, padded to n.

    Attributes:
        frames: [n + 1, 84, 84, 3]. Row `length` is the observation to bootstrap from.
        action_reward: [n + 1, A + 1].
        actions: [n].
        rewards: [n], or [n, 20, 20] pixel changes.
        length: How many steps are real.
        terminal: Whether the last real step ended the episode, which makes the bootstrap 0.
        allowed: [n + 1, A]: the environment's mask at each frame. None allows everything.
    """

    frames: np.ndarray
    action_reward: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    length: np.ndarray
    terminal: np.ndarray
    allowed: np.ndarray | None = None


class RewardSample(NamedTuple):
    """Three frames, oldest first, and the class of a reward: 0 for zero, 1 for positive, 2 for negative."""

    frames: np.ndarray
    label: np.ndarray


class Batch(NamedTuple):
    """A rollout with the LSTM state before it, and a replayed sample for each auxiliary task that is on."""

    rollout: Sequence
    state: tuple[np.ndarray, np.ndarray]
    pixel_control: Sequence | None = None
    value_replay: Sequence | None = None
    reward_prediction: RewardSample | None = None

    def sequences(self) -> dict[str, Sequence]:
        """What passes through the LSTM: `base`, the rollout, and then `pc` and `vr` if they are on."""
        named = {"base": self.rollout, "pc": self.pixel_control, "vr": self.value_replay}
        return {name: sequence for name, sequence in named.items() if sequence is not None}

    def frames(self) -> list[np.ndarray]:
        """What passes through the convolutions: the sequences' frames, then reward prediction's."""
        parts = [*self.sequences().values(), self.reward_prediction]
        return [part.frames for part in parts if part is not None]

    def without_frames(self) -> "Batch":
        """The small arrays alone, which are all that the loss reads."""
        parts: dict[str, Any] = {name: part for name, part in self._asdict().items() if hasattr(part, "frames")}
        return self._replace(**{name: part._replace(frames=np.zeros(0)) for name, part in parts.items()})


def reward_class(reward: float) -> int:
    """The label of a reward in a `RewardSample`."""
    return 0 if reward == 0 else 1 if reward > 0 else 2
