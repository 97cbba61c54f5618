"""Environments and wrappers of the kinds that users bring, and small runs of every trainer on them."""

import json

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from tests.helpers import tfdist

_Q = "async_q --num_actors=2 --hidden_size=8 --exchange_period=1 --max_step={steps} --algorithm="
TRAINERS = {
    "ppo": "ppo --num_envs=4 --rollout_steps=16 --epochs=1 --hidden_sizes=8 --total_steps={steps}",
    "a3c": "a3c --envs_per_worker=4 --rollout_steps=4 --hidden_sizes=8 --total_steps={steps}",
    **{algorithm: _Q + algorithm for algorithm in ("one_step_q", "sarsa", "n_step_q", "pqn")},
    "unreal": "unreal --env_type=gym --parallel_size=1 --exchange_period=2 --local_t_max=4 "
    "--experience_history_size=20 --max_time_step={steps}",
}


def train(trainer, run_dir, name, *flags, steps=128, threads=1, status=0, **kwargs):
    flags += (f"--env_kwargs={json.dumps(kwargs)}",) if kwargs else ()
    place = [f"--run_dir={run_dir}", "--num_workers=0", f"--num_threads={threads}", "--max_env_restarts=0"]
    command = TRAINERS[trainer].format(steps=steps).split()
    return tfdist(*command, f"--env_name={__name__}:{name}", *place, *flags, status=status)


class Cards(gymnasium.Env):
    """Two of five actions are allowed at a time, and any other is fatal. It is cut off after ten steps, each worth 2.

    `source` says where the mask is. With "late", all actions are allowed in the first six steps, and there is no mask.
    """

    action_space = spaces.Discrete(5, start=1)

    def __init__(self, source="info", picture=False):
        self._source = source
        self._view = spaces.Box(0, 255, (16, 16, 3), np.uint8) if picture else spaces.Box(0, 1, (1,))
        with_mask = spaces.Dict(view=self._view, action_mask=spaces.MultiBinary(5))
        self.observation_space = with_mask if source == "observation" else self._view
        if source == "method":
            self.action_masks = lambda: self.allowed.astype(bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._deal()

    def step(self, action):
        assert self.allowed[action - 1], "a card that is not in the hand"
        self._time += 1
        observation, info = self._deal()
        return observation, 2.0, False, self._time == 10, info

    def _deal(self):
        is_free = self._source == "late" and self._time < 6
        self.allowed = self.np_random.permutation(np.int8([1, 1, is_free, is_free, is_free]))
        view = np.zeros(self._view.shape, self._view.dtype)
        if self._source == "observation":
            return {"view": view, "action_mask": self.allowed}, {}
        return view, {} if is_free or self._source == "method" else {"action_mask": self.allowed}


class Switches(gymnasium.Env):
    """The first of three bits must be 0 and the second 1."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.MultiBinary(3)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {"action_mask": np.int8([0, 1, 2])}

    def step(self, action):
        assert action[:2].tolist() == [0, 1]
        return np.zeros(1, np.float32), 1.0, True, False, {}


class Ramp(gymnasium.Env):
    """Observes 100, 101, ... 109, beside their negatives, whatever is done. Each of its nine steps pays 3."""

    observation_space, action_space = spaces.Box(-200, 200, (2,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([100, -100]), {}

    def step(self, action):
        self.time += 1
        return np.float32([100 + self.time, -100 - self.time]), 3.0, self.time == 9, False, {}


class Pair(gymnasium.Env):
    """Observes two random numbers under keys in the given order, and pays the number of the action."""

    action_space = spaces.Discrete(7)

    def __init__(self, order=("right", "left")):
        self.observation_space = spaces.Dict([(key, spaces.Box(-9, 9, (1,))) for key in order])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        observation = {"left": self.np_random.uniform(-9, 9, 1), "right": self.np_random.uniform(-9, 9, 1)}
        return observation, float(action), True, False, {}


def normalised(env):
    env = wrappers.TransformObservation(wrappers.NormalizeObservation(env), lambda x: x.clip(-1, 1.2), None)
    return wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10)


def normalised_ramp():
    return normalised(Ramp())


def stacked(env):
    return wrappers.FrameStackObservation(wrappers.NormalizeObservation(env), 2)


def halved(env):
    return wrappers.TransformReward(env, lambda reward: reward / 2)
