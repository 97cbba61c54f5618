"""The game's own score, whatever a user's wrappers do to its rewards."""

import math
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from tfdist.envs.structure import layers

# A key of `info`. After a step it holds the game's own reward, if a wrapper has changed that. After a reset it holds
# what the idle steps of a random start have earned.
SCORE = "tfdist/score"
# A key of `info`. It marks a step that ends an episode but not the game, as a lost life does, and the reset after it.
SAME_GAME = "tfdist/same_game"

# A wrapper that has one of these as its `step` passes rewards on as they are.
_PLAIN_STEPS = {
    gymnasium.Wrapper.step,
    gymnasium.ActionWrapper.step,
    gymnasium.ObservationWrapper.step,
    gymnasium.wrappers.OrderEnforcing.step,
    gymnasium.wrappers.PassiveEnvChecker.step,
    gymnasium.wrappers.TimeLimit.step,
}


def with_own_score(env: gymnasium.Env) -> gymnasium.Env:
    """The environment, with the game's reward as `info[SCORE]` if any of its wrappers may change that."""
    *wrappers, game = layers(env)
    changers = [
        wrapper
        for wrapper in reversed(wrappers)
        if type(wrapper).step not in _PLAIN_STEPS and not type(wrapper).__module__.startswith("tfdist.")
    ]
    return _OwnScore(env, [game, *changers[:-1]]) if changers else env


class _Meter:
    """Replaces the `step` of one layer of wrappers, to add up the rewards that it gives.

    Inserting a wrapper would be simpler, but would hide the layer's attributes from the user's wrapper around it.

    Attributes:
        counts: Whether the layer has been stepped, and its last reward was one number.
    """

    def __init__(self, layer: gymnasium.Env) -> None:
        self._step, self.total, self.counts = layer.step, 0.0, False
        vars(layer)["step"] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        before = self.total  # A game may call its own `step` for an opponent's move, which must not count again.
        result = self._step(*arguments, **options)
        reward = np.asarray(result[1])
        self.counts = reward.size == 1 and reward.dtype.kind in "biuf" and math.isfinite(reward.item())
        self.total = before + reward.item() if self.counts else before
        return result


class _OwnScore(gymnasium.Wrapper):
    """Reports the innermost reward that is one number. In a game with several objectives, that is a wrapper's."""

    def __init__(self, env: gymnasium.Env, innermost_first: list[gymnasium.Env]) -> None:
        super().__init__(env)
        self._meters = [_Meter(layer) for layer in innermost_first]

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        for meter in self._meters:
            meter.total = 0.0
        observation, reward, terminated, truncated, info = self.env.step(action)
        score = next((meter.total for meter in self._meters if meter.counts), reward)
        return observation, reward, terminated, truncated, {**info, SCORE: score}
