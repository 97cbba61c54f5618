"""From played games to the samples of one share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfdist.rl.losses import discounted_returns, generalised_advantages, standardise
from tfdist.thought_sc2.config import AgentConfig

OUTCOMES = {-1: "loss", 0: "draw", 1: "win"}


class Played(NamedTuple):
    """Whole games side by side. The arrays are [longest game, games, ...]; what follows a game's end is ignored.

    Attributes:
        inputs: The network's raw inputs, by name.
        probs: The probability that the policy gave the action taken.
        lengths: [games] actions taken.
        results: [games] 1, 0 or -1.
        final_values: [games] the value of the last observation, which counts after a draw.
        scores: [games] the games' own, where a wrapper may have changed `rewards`.
    """

    inputs: Mapping[str, np.ndarray]
    actions: np.ndarray
    probs: np.ndarray
    values: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    results: np.ndarray
    final_values: np.ndarray
    scores: np.ndarray | None = None

    def episodes(self) -> np.ndarray:
        """A row for each game: its score and its length."""
        return np.column_stack([self.rewards.sum(axis=0) if self.scores is None else self.scores, self.lengths])

    def games(self, chosen: slice) -> "Played":
        """Some of the games."""
        by_step = {name: getattr(self, name)[:, chosen] for name in ("actions", "probs", "values", "rewards")}
        by_game = {name: getattr(self, name)[chosen] for name in ("lengths", "results", "final_values")}
        by_game["scores"] = None if self.scores is None else self.scores[chosen]
        return Played({name: array[:, chosen] for name, array in self.inputs.items()}, **by_step, **by_game)


def make_share(played: Played, config: AgentConfig) -> dict[str, Any]:
    """What `collect` returns for one share: its samples, game after game, and how the games went."""
    live = np.arange(len(played.actions))[:, None] < played.lengths
    r_t, v_t = played.rewards * live, played.values * live
    v_tp1 = np.roll(v_t, -1, axis=0)
    v_tp1[-1] = 0
    v_tp1[played.lengths - 1, np.arange(len(played.lengths))] = played.final_values * (played.results == 0)
    gaes = generalised_advantages(r_t, v_t, v_tp1, config.gamma, config.gae_lambda, ends=~live)
    returns = discounted_returns(r_t, np.full(len(r_t), config.gamma), bootstrap=np.zeros(r_t.shape[1]))
    targets = r_t + config.gamma * v_tp1 if config.value_target == "one_step" else returns

    def flat(array: np.ndarray) -> np.ndarray:
        return array.swapaxes(0, 1)[live.T]

    samples = {
        **{name: flat(array) for name, array in played.inputs.items()},
        "actions": flat(played.actions).astype(np.int32),
        "old_log_probs": np.log(np.clip(flat(played.probs), 1e-10, 1)).astype(np.float32),
        "advantages": standardise(flat(gaes)).astype(np.float32),
        "returns": flat(targets).astype(np.float32),
    }
    return {
        "samples": samples,
        "size": len(samples["actions"]),
        "results": played.results,
        "episodes": played.episodes(),
        "mean_return": returns[0].mean(),
    }
