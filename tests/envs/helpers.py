"""Plays one environment through the data path."""

import numpy as np

from tfdist.rl.collector import Collector
from tfdist.rl.environments.base import EnvList
from tfdist.rl.trajectory import Decision


def always(action):
    return lambda seen: Decision(np.full(len(seen.rows), action))


def collect(env, policy, steps):
    return Collector(EnvList([env], [0]), policy).collect(steps)
