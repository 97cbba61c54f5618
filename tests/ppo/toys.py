"""Tasks whose best actions and true values are known. Tests name them as a user would, `module:Id`."""

from unittest import mock

import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist import WorkerContext
from tfdist.cluster.replica import Replica
from tfdist.ppo.config import PPOConfig
from tfdist.ppo.trainer import PPO

SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([[2, 3]], start=[[0, 5]]),
    "multi_binary": spaces.MultiBinary(2),
    "box": spaces.Box(np.array([0, -np.inf, 1]), np.array([10, np.inf, np.inf]), dtype=np.float64),
    "huge_box": spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1, 2)),
    "scalar_box": spaces.Box(-2, 2, ()),
    "integer_box": spaces.Box(0, 9, (2,), np.int64),
    "dict": spaces.Dict(cell=spaces.Discrete(3), speed=spaces.Box(-1, 1, (2,))),
    "dict_with_text": spaces.Dict(cell=spaces.Discrete(3), note=spaces.Text(5)),
    "sequence": spaces.Sequence(spaces.Discrete(2)),
    "grid": spaces.Box(0, 9, (7, 7, 3), np.uint8),
    "grey": spaces.Box(0, 255, (50, 60), np.uint8),
    "channels_first": spaces.Box(0, 255, (3, 50, 60), np.uint8),
    "frames": spaces.Box(0, 255, (2, 50, 60, 3), np.uint8),
}


class Anything(gymnasium.Env):
    """Has any of the spaces above, and insists on legal actions."""

    def __init__(self, observations="box", actions="discrete"):
        self.observation_space, self.action_space = SPACES[observations], SPACES[actions]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        return self.observation_space.sample(), 0.0, False, False, {}


class Clock(gymnasium.Env):
    """Pays `reward` at every step. Observes the time, or 0 if `blind`, always in the same array."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, ends_at=None, blind=False, reward=1.0, tick=1.0):
        self._ends_at, self._reward, self._tick = ends_at, reward, 0 if blind else tick
        self._observation = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self._observation[0] = self._time = 0
        return self._observation, {}

    def step(self, action):
        self._time += 1
        self._observation += self._tick
        return self._observation, self._reward, self._time == self._ends_at, False, {}


class Aim(gymnasium.Env):
    """One step: observe 1000 + x / 10, answer 50 + 20 x. Only normalised inputs can tell one x from another."""

    observation_space = spaces.Box(999, 1001, (1,))
    action_space = spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._x = self.np_random.uniform(-1, 1)
        return np.float32([1000 + self._x / 10]), {}

    def step(self, action):
        return np.float32([1000]), -abs(action[0] - 50 - 20 * self._x), True, False, {}


class Sides(gymnasium.Env):
    """One step: say which half of the picture is red."""

    observation_space = spaces.Box(0, 255, (40, 48, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._side = self.np_random.integers(2)
        self._picture = np.zeros(self.observation_space.shape, np.uint8)
        self._picture[:, 24 * self._side : 24 * (self._side + 1), 0] = 255
        return self._picture, {}

    def step(self, action):
        return self._picture, float(action == self._side), True, False, {}


class Recall(gymnasium.Env):
    """Shows a cue, and pays for repeating it two steps later."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._time = self.np_random.integers(2), 0
        return np.float32([2 * self._cue - 1]), {}

    def step(self, action):
        self._time += 1
        return np.float32([0]), float(self._time == 3 and action == self._cue), self._time == 3, False, {}


class Doors(gymnasium.Env):
    """Pays the number of the door, 0 to 3. Half of them are locked, which only the mask tells. Trying one is fatal."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(4)

    def __init__(self, form="info", mask=None):
        self._form, self._given = form, mask
        if form == "method":
            self.action_masks = lambda: self._open

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._open = self.np_random.permutation([True, True, False, False])
        mask = self._open.astype(np.int8) if self._given is None else self._given
        return np.float32([0]), {"action_mask": mask} if self._form == "info" else {}

    def step(self, action):
        assert self._open[action], "a locked door"
        reward, self._open = float(action), np.zeros(4, bool)
        return np.float32([0]), reward, True, False, {"action_mask": self._open}


class Signs(Sides):
    """`Sides`, where a number beside the picture says whether to name the other half. There is text too."""

    observation_space = spaces.Dict(
        view=Sides.observation_space, swap=spaces.Discrete(2), note=spaces.Text(5), log=SPACES["sequence"]
    )

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        side, swap = self.np_random.integers(2, size=2)
        view = np.zeros(Sides.observation_space.shape, np.uint8)
        view[:, 24 * side : 24 * (side + 1), 0] = 255
        self._picture, self._side = {"view": view, "swap": swap, "note": "hello", "log": ()}, side ^ swap
        return self._picture, {}


def normalised_torso(space):
    import keras

    return keras.Sequential(
        [keras.Input(space.shape), keras.layers.BatchNormalization(), keras.layers.Dense(16, "tanh")]
    )


def signs_torso(space):
    import keras

    inputs = {name: keras.Input(box.shape) for name, box in space.items()}
    colours = keras.layers.Flatten()(keras.layers.AveragePooling2D(18)(inputs["view"] / 255))
    return keras.Model(inputs, keras.layers.Dense(32, "relu")(keras.ops.concatenate([colours, inputs["swap"]], 1)))


for _toy in (Anything, Clock, Aim, Sides, Recall, Doors, Signs):
    gymnasium.register(f"{_toy.__name__}-v0", _toy)


def toy(name):
    return f"{__name__}:{name}-v0"


def settings(env_name, **values):
    return PPO.configure(PPOConfig.of(env_name=env_name, **values), None)


def collector(config):
    """A worker with fresh weights and without the compiled update."""
    replicas = {group.name: Replica(group) for group in PPO.groups(config)}
    with mock.patch("tfdist.rl.learner.Learner.warm_up"):
        return PPO.new_worker(config.replace(num_envs=1), WorkerContext(0, 1, replicas, np.random.default_rng(0)))
