"""Tiny environments whose true values are known."""

import gymnasium
import numpy as np
from gymnasium import spaces

CODE = (1, 0, 0, 1)


class Lock(gymnasium.Env):
    """Pays 1 for the four actions of `CODE`. A wrong one ends the episode."""

    observation_space = spaces.Discrete(len(CODE) + 1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {}

    def step(self, action):
        right = action == CODE[self.position]
        self.position += right
        opened = self.position == len(CODE)
        return self.position, float(opened), opened or not right, False, {}


class Constant(gymnasium.Env):
    """Never ends, and always shows and pays the same."""

    def __init__(self, space=None, observation=0, actions=None, reward=1.0):
        self.observation_space = space if space is not None else spaces.Discrete(1)
        self.action_space = actions if actions is not None else spaces.Discrete(2)
        self.observation, self.reward = observation, reward

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        assert action in self.action_space
        return self.observation, self.reward, False, False, {}


def register(name, entry_point, limit=None, **kwargs):
    gymnasium.registry.pop(name, None)
    gymnasium.register(name, entry_point, max_episode_steps=limit, kwargs=kwargs)
    return f"{__name__}:{name}"


LOCK = register("Lock-v0", Lock)
TREADMILL = register("Treadmill-v0", Constant, limit=2, reward=3.0)
BROKEN = register("Broken-v0", Constant, reward=np.nan)


class Catch(gymnasium.Env):
    """A ball falls down a grid. It pays 1 if the paddle is under it at the bottom, and costs 1 if not."""

    observation_space = spaces.Box(0, 1, (6, 5))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(5), 2
        return self._grid(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), 4)
        landed = self.row == 5
        return self._grid(), landed * (1.0 if self.paddle == self.column else -1.0), landed, False, {}

    def _grid(self):
        grid = np.zeros((6, 5), np.float32)
        grid[self.row, self.column] = grid[5, self.paddle] = 1
        return grid


CATCH = register("Catch-v0", Catch)


class Wager(Constant):
    """One step. Action 0 pays 1, and action 1 pays 100 half the time."""

    def step(self, action):
        return 0, 100.0 * self.np_random.integers(2) if action else 1.0, True, False, {}


WAGER = register("Wager-v0", Wager)
