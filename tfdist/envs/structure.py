"""Walks through a chain of wrappers and through the parts of an observation, and keeps those parts in order.

The order matters because Gymnasium holds two `Dict` spaces equal whatever the order of their keys, but flattens each in
its own order. A trained network must go on getting the order that it knows.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium import spaces

Keys = tuple[Any, ...]  # The dictionary keys and tuple indices that lead to one part of an observation.
Paths = Sequence[tuple[str, ...]]  # The keys that lead to each part of an observation, as text.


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


def with_key_order(env: gymnasium.Env, order: Paths) -> gymnasium.Env:
    """Makes the environment declare its keys in that order. Its own space is not changed, since it may rely on it."""
    flattener, space = _space_to_order(env)
    if _paths(ordered := _ordered(space, order)) == _paths(space):
        return env
    if flattener:
        flattener.func = functools.partial(spaces.flatten, ordered)
        return env
    env = gymnasium.Wrapper(env)
    env.observation_space = ordered
    return env


def key_order(env: gymnasium.Env, order: Paths) -> Paths:
    """The order in which an environment that `make_env` made with `order` is read. It is empty for a single array."""
    _, space = _space_to_order(env.get_wrapper_attr("users_env"))
    return tuple(filter(None, _paths(_ordered(space, order))))


def _space_to_order(env: gymnasium.Env) -> tuple[gymnasium.wrappers.FlattenObservation | None, spaces.Space]:
    """The space whose order reaches the network, and the user's wrapper that flattens it, if one does."""
    if not _has_parts(env.observation_space):
        for layer in layers(env):
            if isinstance(layer, gymnasium.wrappers.FlattenObservation) and _has_parts(layer.env.observation_space):
                return layer, layer.env.observation_space
    return None, env.observation_space


def _has_parts(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def _paths(space: spaces.Space) -> Paths:
    return [tuple(map(str, keys)) for keys, _ in leaves(space)]


def _ordered(space: spaces.Space, order: Paths) -> spaces.Space:
    """The space with its keys in that order. A key that `order` does not have keeps its place."""

    def inside(key: object, part: spaces.Space) -> spaces.Space:
        return _ordered(part, [path[1:] for path in order if path[:1] == (str(key),)])

    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([inside(index, part) for index, part in enumerate(space)])
    if not isinstance(space, spaces.Dict):
        return space
    names = [path[0] for path in order if path]
    known = iter(sorted((key for key in space if str(key) in names), key=lambda key: names.index(str(key))))
    keys = [next(known) if str(key) in names else key for key in space]
    return spaces.Dict([(key, inside(key, space[key])) for key in keys])
