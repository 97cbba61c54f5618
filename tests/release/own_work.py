"""A user's environment and torsos, which the pinned runs name."""

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces


class Stall(gymnasium.Env):
    """Its keys are not in alphabetical order, and one part is integers. The actions show any change of the inputs."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self):
        self.observation_space = spaces.Dict(
            [("stock", spaces.Box(0, 9, (2,), np.int64)), ("price", spaces.Box(-1, 1, (3,)))]
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(), {}

    def step(self, action):
        return self._draw(), float(action[0]), self.np_random.random() < 0.2, False, {}

    def _draw(self):
        return {"stock": self.np_random.integers(10, size=2), "price": self.np_random.random(3, np.float32)}


def stalls():
    """Fixed raw observations."""
    return [{"stock": np.array([n, 9 - n]), "price": np.float32([0.1 * n, -0.5, 0.3])} for n in (1, 4, 8)]


def layers(space):
    """It has every kind of variable: trained, frozen, statistics and a seed."""
    frozen = keras.layers.Dense(6, "tanh", trainable=False)
    stack = [frozen, keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), keras.layers.Dense(5, "tanh")]
    return keras.Sequential([keras.Input(space.shape), keras.layers.Flatten(), *stack])


class Joined(tf.Module):
    """A module over a dictionary, with a frozen variable before a trained one."""

    def __init__(self, space):
        self.gain = tf.Variable(tf.linspace(0.5, 1.5, 5), trainable=False, name="gain")
        self.matrix = tf.Variable(tf.reshape(tf.sin(tf.range(20.0)), [5, 4]), name="matrix")

    def __call__(self, parts):
        return tf.tanh(self.gain * tf.concat([parts["price"], parts["stock"]], axis=1) @ self.matrix)
