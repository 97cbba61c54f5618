"""Environments that a user might write for `--env_name=tests.thought_sc2.source_game.own_games:ID`."""

import signal
import threading
from typing import ClassVar

import gymnasium
import numpy as np

from tfdist.envs.starcraft import spaces


class Quiz(gymnasium.Env):
    """Won by the last added action if the first added input is set, and otherwise by action 0."""

    observation_space = gymnasium.spaces.Box(0, 1, (24,))
    action_space = spaces.action_space()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._observation = np.zeros(24, np.float32)
        self._observation[19:21] = 1, self.np_random.integers(2)
        return self._observation, {}

    def step(self, action):
        return self._observation, 1 if action == (14 if self._observation[20] else 0) else -1, True, False, {}


class Corridor(gymnasium.Env):
    """Pays a half for each of its one to three steps, and then is cut off. It reuses its observation's memory."""

    observation_space = spaces.observation_space()
    action_space = spaces.action_space()
    open = 0
    threads: ClassVar = {}  # Those on which each was built, stepped and closed.

    def __init__(self, broken=False):
        self._broken = broken
        Corridor.open += 1
        self.threads[self] = {threading.current_thread()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = self.np_random.integers(1, 4)
        self._observation = {name: np.zeros(part.shape, part.dtype) for name, part in self.observation_space.items()}
        return self._observation, {}

    def step(self, action):
        if self._broken:
            raise RuntimeError("the floor gave way")
        self.threads[self].add(threading.current_thread())
        self._left -= 1
        self._observation["obs"][0] += 1
        return self._observation, 0.5, False, self._left == 0, {}

    def close(self):
        self.threads[self].add(threading.current_thread())
        Corridor.open -= 1


def needs_main_thread(env):
    signal.signal(signal.SIGWINCH, signal.getsignal(signal.SIGWINCH))
    return env


def nan_reward(env):
    return gymnasium.wrappers.TransformReward(env, lambda _: np.nan)


def nan_input(env):
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation * np.nan, None)


def short_input(env):
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[1:], None)


gymnasium.register("Quiz-v0", Quiz)
gymnasium.register("Corridor-v0", Corridor)
gymnasium.register("BrokenCorridor-v0", Corridor, kwargs={"broken": True})
