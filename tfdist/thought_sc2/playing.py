"""Plays a batch of thought games with a policy."""

from collections.abc import Callable, Sequence

import numpy as np

from tfdist.envs.thought_game import rules
from tfdist.envs.thought_game.games import Games
from tfdist.rl.distributions import sample
from tfdist.thought_sc2.samples import Played

# From observations to probabilities and values.
Policy = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def play(games: Games, policy: Policy, draw: Callable[[], np.ndarray]) -> Played:
    """Plays every game to its end. `draw` gives one uniform number a game."""
    steps = []
    rows = np.arange(len(games.states))
    while not games.over.all():
        observations = games.observations.copy()
        probs, values = policy(observations)
        chosen = sample(probs, draw())
        steps.append((observations, chosen, probs[rows, chosen], values))
        games.step(chosen)
    obs, actions, taken, values = map(np.stack, zip(*steps, strict=True))
    rewards = np.zeros(actions.shape, np.float32)
    rewards[games.lengths - 1, rows] = games.results
    final_values = policy(games.observations)[1]
    return Played({"obs": obs}, actions, taken, values, rewards, games.lengths, games.results, final_values)


def describe_decisions(played: Played, names: Sequence[str] = rules.ACTION_NAMES) -> str:
    """Every decision of the first game, for `--debug_mode`."""
    lines = []
    for t in range(played.lengths[0]):
        obs, probability = played.inputs["obs"][t, 0].astype(int), played.probs[t, 0]
        name = dict(enumerate(names)).get(played.actions[t, 0], played.actions[t, 0])
        lines.append(
            f"{t:3d}  minerals {obs[3]:4d}  gas {obs[4]:4d}  supply {obs[6]:3d}/{obs[5]:<3d}  army {obs[7]:2d}  "
            f"value {played.values[t, 0]:+.3f}  {name:<12} "
            f"{probability:.2f} {'#' * round(20 * probability)}"
        )
    return "\n".join([*lines, f"Result: {('loss', 'draw', 'win')[played.results[0] + 1]}"])
