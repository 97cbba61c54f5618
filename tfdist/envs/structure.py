"""Walks through a chain of wrappers, and through the dictionaries and tuples of an observation."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import spaces

Keys = tuple[Any, ...]  # The dictionary keys and tuple indices that lead to one part of an observation.


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """The wrappers from the outside in, and last the bare environment."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def leaves(space: spaces.Space, keys: Keys = ()) -> Iterator[tuple[Keys, spaces.Space]]:
    """The spaces inside dictionaries and tuples, each with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*keys, key))
    else:
        yield keys, space


def part_of(observation: Any, keys: Keys) -> Any:
    """The part of an observation that the keys lead to."""
    for key in keys:
        observation = observation[key]
    return observation
