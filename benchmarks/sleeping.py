"""A stand-in for a slow simulator that runs elsewhere: `sleeping:Sleeping-v0`. It waits, and uses almost no CPU."""

import time
from typing import Any

import gymnasium

MEAN_SECONDS = 0.005


class Sleeping(gymnasium.Wrapper):
    """CartPole, with a uniformly random pause in every step."""

    def step(self, action: Any) -> Any:
        time.sleep(self.np_random.uniform(0, 2 * MEAN_SECONDS))
        return self.env.step(action)


gymnasium.register("Sleeping-v0", lambda **arguments: Sleeping(gymnasium.make("CartPole-v1", **arguments)))
