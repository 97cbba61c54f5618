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
