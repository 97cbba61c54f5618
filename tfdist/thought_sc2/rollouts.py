"""Plays whole games with the collector, and turns them into the samples that PPO learns from."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfdist.envs.thought_game.games import Games
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.rl.collector import Collector
from tfdist.rl.distributions import sample
from tfdist.rl.environments.base import BatchedEnv, Episode, StepResult
from tfdist.rl.losses import discounted_returns, generalised_advantages, standardise
from tfdist.rl.trajectory import Decision, PolicyInput, Trajectory
from tfdist.thought_sc2.network import MASKS

# From a batch of the network's raw inputs to probabilities and values.
Predict = Callable[[Arrays], tuple[np.ndarray, np.ndarray]]
# Gives one uniform random number for each game.
Draw = Callable[[], np.ndarray]

OUTCOMES = {-1: "loss", 0: "draw", 1: "win"}
_NEVER = np.float32(1e-30)  # Added to every probability, in case all the allowed ones have been rounded to 0.


class Series(NamedTuple):
    """The games of one share. The seed decides them, whatever other games are played beside them."""

    games: int
    seed: Any


class Played(NamedTuple):
    """One whole game in each row of a trajectory.

    Attributes:
        trajectory: Its outputs are `values`, and the `probs` of the actions taken.
        final_values: The value of each game's last observation, which counts after a draw.
    """

    trajectory: Trajectory
    final_values: np.ndarray

    @property
    def results(self) -> np.ndarray:
        """1 for a win, -1 for a loss, and 0 for a draw, which includes a game that was cut off."""
        return np.sign((self.trajectory.scores * self.trajectory.terminated).sum(axis=0)).astype(int)

    @property
    def episodes(self) -> np.ndarray:
        """A row for each game, with its score and its length."""
        return np.column_stack([self.trajectory.scores.sum(axis=0), self.trajectory.lengths])


class GameBatch(BatchedEnv):
    """Thought games as a batched environment. Compiled code steps them, so `step` must be given all the rows."""

    def __init__(self, games: Games) -> None:
        self._games = games
        self._record = np.dtype([(name, x.dtype, x.shape[1:]) for name, x in games.observe().items()])

    def __len__(self) -> int:
        return len(self._games.states)

    def observe(self, rows: np.ndarray) -> tuple[np.ndarray, None]:
        observations = np.empty(len(rows), self._record)
        for name, array in self._games.observe().items():
            observations[name] = array[rows]
        return observations, None

    def step(self, actions: np.ndarray, rows: np.ndarray) -> StepResult:
        self._games.step(actions)
        rewards = self._games.results.astype(np.float32)
        return StepResult(rewards, rewards, rewards != 0, self._games.over & (rewards == 0))

    def reset(self, rows: np.ndarray) -> list[Episode]:
        ended = zip(self._games.results[rows].tolist(), self._games.lengths[rows].tolist(), strict=True)
        self._games.reset(rows)
        return list(itertools.starmap(Episode, ended))


def play(envs: BatchedEnv, predict: Predict, draw: Draw, max_steps: int = sys.maxsize) -> Played:
    """Plays one game in each row, with actions drawn from the network's probabilities."""
    rows = np.arange(len(envs))

    def policy(seen: PolicyInput) -> Decision:
        probs, values = predict(_by_name(seen.observations))
        if seen.masks is not None:
            probs = _allowed_only(probs, seen.masks)
        actions = sample(probs, draw())
        return Decision(actions, {"probs": probs[rows, actions], "values": values})

    # Finished games stay in the batch, because XLA would compile the network again for every other size.
    trajectory = Collector(envs, policy, fixed_batch=True).collect(max_steps, until_end=True)
    _, final_values = predict(_by_name(trajectory.observations[-1]))
    return Played(trajectory, final_values)


def play_batch(new_games: Callable[[int, Draw], Games], predict: Predict, series: Sequence[Series]) -> list[Played]:
    """Plays all the series as one batch. `new_games` is given the number of games, and their source of noise."""
    rngs = [np.random.default_rng(part.seed) for part in series]

    def draw() -> np.ndarray:
        return np.concatenate([rng.random(part.games) for rng, part in zip(rngs, series, strict=True)])

    return [play(GameBatch(new_games(sum(part.games for part in series), draw)), predict, draw)]


def make_shares(
    batches: Sequence[Played], games: Sequence[int], gamma: float, gae_lambda: float, one_step: bool, mask_size: int = 0
) -> list[dict[str, Any]]:
    """Divides games into shares. Each has its `samples`, their number as `size`, and how its games went.

    Args:
        batches: All the games, in order.
        games: How many of them each share has. Advantages are standardised within a share.
        gamma: The discount.
        gae_lambda: The decay of generalised advantage estimation.
        one_step: The value's target is the reward plus the next state's discounted value, not the discounted return.
        mask_size: The network's number of actions, if the samples are to have masks.
    """
    parts, returns = zip(*(_samples(played, gamma, gae_lambda, one_step, mask_size) for played in batches), strict=True)
    samples = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    all_returns = np.concatenate(returns)
    results = np.concatenate([played.results for played in batches])
    episodes = np.concatenate([played.episodes for played in batches])
    first_steps = np.cumsum([0, *episodes[:, 1]]).astype(int)
    shares = []
    for first, end in itertools.pairwise([0, *itertools.accumulate(games)]):
        own = {name: array[first_steps[first] : first_steps[end]] for name, array in samples.items()}
        shares.append(
            {
                "samples": own | {"advantages": standardise(own["advantages"]).astype(np.float32)},
                "size": len(own["actions"]),
                "results": results[first:end],
                "episodes": episodes[first:end],
                "mean_return": all_returns[first:end].mean(),
            }
        )
    return shares


def _samples(
    played: Played, gamma: float, gae_lambda: float, one_step: bool, mask_size: int
) -> tuple[Arrays, np.ndarray]:
    """A sample for each step, game after game, and each game's discounted return."""
    trajectory, valid = played.trajectory, played.trajectory.valid
    r_t, v_t = trajectory.rewards, trajectory.outputs["values"] * valid
    v_tp1 = np.concatenate([v_t[1:], np.zeros_like(v_t[:1])])
    v_tp1[trajectory.lengths - 1, np.arange(valid.shape[1])] = np.where(played.results == 0, played.final_values, 0)
    advantages = generalised_advantages(r_t, v_t, v_tp1, gamma, gae_lambda, ends=~valid)
    returns = discounted_returns(r_t, np.full(len(r_t), gamma), bootstrap=np.zeros(r_t.shape[1]))

    def flat(array: np.ndarray) -> np.ndarray:
        return array.swapaxes(0, 1)[valid.T]

    samples = {
        **{name: flat(array) for name, array in _by_name(trajectory.observations[:-1]).items()},
        "actions": flat(trajectory.actions).astype(np.int32),
        "old_log_probs": np.log(np.clip(flat(trajectory.outputs["probs"]), 1e-10, 1)).astype(np.float32),
        "advantages": flat(advantages),
        "returns": flat(r_t + gamma * v_tp1 if one_step else returns).astype(np.float32),
    }
    if mask_size:
        everything = np.ones((*valid.shape, mask_size), bool)
        samples[MASKS] = flat(everything if trajectory.masks is None else trajectory.masks[:-1, :, :mask_size])
    return samples, returns[0]


def _by_name(records: np.ndarray) -> Arrays:
    return {name: records[name] for name in records.dtype.names or ()}


def _allowed_only(probs: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """The probabilities among the allowed actions. The environment may have more actions than the network."""
    actions = probs.shape[1]
    if not masks[:, :actions].any(axis=1).all():
        raise UserError(f"the action mask allows none of the network's {actions} actions. Raise --act_space_add.")
    probs = (probs + _NEVER) * masks[:, :actions]
    return probs / probs.sum(axis=1, keepdims=True)
