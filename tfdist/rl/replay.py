"""A replay buffer: it keeps the most recent n-step transitions, and samples them uniformly."""

import numpy as np

from tfdist.rl.collector import Trajectory

_MASKS = ("masks", "next_masks")


def n_step_transitions(trajectory: Trajectory, n_step: int, discount: float) -> dict[str, np.ndarray]:
    """One transition for each valid step, such that its target is `rewards + discounts * V(next_observations)`.

    A transition spans k steps. That is `n_step`, or fewer where the episode or the trajectory ends before then.

    Returns:
        Arrays with a row for each transition, oldest first:
        `observations` and `actions`, of its first step;
        `rewards`, the sum of discount^i r_(t+i) over its k steps;
        `discounts`, which is discount^k, or 0 if the episode terminated;
        `next_observations`, what its last step led to. At a time limit that is the final observation, and after a
        termination it is zeros;
        `masks` and `next_masks`, the allowed actions in those two observations, if the trajectory has any.
    """
    stops = trajectory.ends.copy()
    stops[-1] = True
    first, rows = np.nonzero(trajectory.valid)
    last, rewards, discounts = first, trajectory.rewards[first, rows], np.full(len(rows), float(discount))
    for _ in range(n_step - 1):
        goes_on = ~stops[last, rows]
        last = last + goes_on
        rewards = np.where(goes_on, rewards + discounts * trajectory.rewards[last, rows], rewards)
        discounts = np.where(goes_on, discounts * discount, discounts)
    terminated = trajectory.terminated[last, rows]
    transitions = {
        "observations": trajectory.observations[first, rows],
        "actions": trajectory.actions[first, rows],
        "rewards": rewards.astype(np.float32),
        "discounts": np.where(terminated, 0, discounts).astype(np.float32),
        "next_observations": trajectory.next_observations()[last, rows],
    }
    # An environment may end on a NaN, or on a mask that allows nothing. Either would survive a discount of 0.
    transitions["next_observations"][terminated] = 0
    if (next_masks := trajectory.next_masks()) is not None:
        masks = np.ones_like(next_masks) if trajectory.masks is None else trajectory.masks
        transitions |= {"masks": masks[first, rows], "next_masks": next_masks[last, rows] | terminated[:, None]}
    return transitions


class Replay:
    """Keeps the last `capacity` transitions of the trajectories that it is given. `len` says how many it has.

    A transition never reaches from one trajectory into the next, since the two may come from different environments.
    So collect at least `n_step` steps at a time.
    """

    def __init__(self, capacity: int, n_step: int = 1, discount: float = 0.99) -> None:
        if capacity < 1 or n_step < 1:
            raise ValueError(f"capacity and n_step must be at least 1, not {capacity} and {n_step}")
        self._capacity, self._n_step, self._discount = capacity, n_step, discount
        self._columns: dict[str, np.ndarray] = {}
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, trajectory: Trajectory) -> None:
        """Stores the trajectory's `n_step_transitions`. Once the replay is full, they replace the oldest ones."""
        transitions = n_step_transitions(trajectory, self._n_step, self._discount)
        count = len(transitions["actions"])
        places = np.arange(self._added, self._added + count)[-self._capacity :] % self._capacity
        for name, array in transitions.items():
            if name not in self._columns:
                # An environment need not give a mask at every step, and a step without one allows every action.
                allocate = np.ones if name in _MASKS else np.zeros
                self._columns[name] = allocate((self._capacity, *array.shape[1:]), array.dtype)
        for name, column in self._columns.items():
            column[places] = transitions[name][-self._capacity :] if name in transitions else True
        self._added += count

    def sample(self, batch_size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draws transitions uniformly, with replacement. The arrays are those of `n_step_transitions`."""
        if not self._added:
            raise ValueError("the replay is empty: add a trajectory before sampling")
        places = rng.integers(len(self), size=batch_size)
        return {name: column[places] for name, column in self._columns.items()}
