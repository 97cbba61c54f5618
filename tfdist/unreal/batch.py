"""What one update learns from. Shapes are fixed, so that the update is compiled once."""

from typing import NamedTuple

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
    """

    frames: np.ndarray
    action_reward: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    length: np.ndarray
    terminal: np.ndarray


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


def reward_class(reward: float) -> int:
    """The label of a reward in a `RewardSample`."""
    return 0 if reward == 0 else 1 if reward > 0 else 2
