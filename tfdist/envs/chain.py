"""Looking inside a chain of wrappers."""

from collections.abc import Iterator

import gymnasium

from tfdist.envs.checks import Checked


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """The wrappers from the outside in, and last the bare environment."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def users_part(env: gymnasium.Env) -> gymnasium.Env:
    """Of what a trainer's recipe has made: the environment under the user's wrappers, without the recipe's."""
    return next(layer.env for layer in layers(env) if isinstance(layer, Checked))
