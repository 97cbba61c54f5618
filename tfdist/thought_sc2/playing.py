"""Plays many simulated games as one batch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.envs.thought_game.games import Games
from tfdist.nn.layout import Arrays
from tfdist.rl.distributions import sample
from tfdist.thought_sc2.samples import Played

# From a batch of raw inputs to probabilities and values.
Policy = Callable[[Arrays], tuple[np.ndarray, np.ndarray]]
# Gives one uniform number a game.
Draw = Callable[[], np.ndarray]


class Series(NamedTuple):
    """So many games. The seed fixes them, whatever is played beside them."""

    games: int
    seed: Any


def play(new_games: Callable[[int, Draw], Games], policy: Policy, series: Sequence[Series]) -> list[Played]:
    """Plays the games of each series to their end. `new_games` is given their number, and a source of noise."""
    bounds = [0, *itertools.accumulate(part.games for part in series)]
    rngs = [np.random.default_rng(part.seed) for part in series]

    def draw() -> np.ndarray:
        return np.concatenate([rng.random(part.games) for rng, part in zip(rngs, series, strict=True)])

    rows = np.arange(bounds[-1])
    games, steps = new_games(len(rows), draw), []
    while not games.over.all():
        inputs = games.observe()
        probs, values = policy(inputs)
        actions = sample(probs, draw())
        steps.append((inputs, actions, probs[rows, actions], values))
        games.step(actions)
    _, final_values = policy(games.observe())

    inputs, actions, taken, values = stacked(steps)
    rewards = np.zeros(actions.shape, np.float32)
    rewards[games.lengths - 1, rows] = games.results
    played = Played(inputs, actions, taken, values, rewards, games.lengths, games.results, final_values)
    return [played.games(slice(*bound)) for bound in itertools.pairwise(bounds)]


def stacked(steps: Sequence[Any]) -> Any:
    """From a tuple or dictionary of arrays for each step, to one whose arrays have time as their first axis."""
    return tf.nest.map_structure(lambda *arrays: np.stack(arrays), *steps)
