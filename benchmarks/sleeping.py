"""A stand-in for a slow simulator that runs elsewhere: `sleeping:Sleeping-v0`. It waits, and uses almost no CPU."""

import time
from typing import Any

import gymnasium

MEAN_SECONDS = 0.005


class Sleeping(gymnasium.Wrapper):
    """CartPole, with a uniformly random pause in every step."""

    def __init__(self, pause: tuple[float, float] = (0, 2 * MEAN_SECONDS), **arguments: Any) -> None:
        """`pause` has the shortest and the longest, in seconds."""
        super().__init__(gymnasium.make("CartPole-v1", **arguments))
        self._pause = pause

    def step(self, action: Any) -> Any:
        time.sleep(self.np_random.uniform(*self._pause))
        return self.env.step(action)


gymnasium.register("Sleeping-v0", lambda **arguments: Sleeping(**arguments))
