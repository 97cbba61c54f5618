"""Plays a trained policy, and sums up the episodes in the same way for every system."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
from tqdm import tqdm

from tfdist.cluster.tensorflow_setup import one_blas_thread
from tfdist.console import log, shows_progress
from tfdist.envs import last_infos, video
from tfdist.envs.batches.rows import simulator_of
from tfdist.envs.preprocessing.wrapper import describe_reading
from tfdist.envs.wrappers import normalisation
from tfdist.envs.wrappers.game_rules import SAME_GAME
from tfdist.errors import UserError
from tfdist.rl import episodes
from tfdist.rl.collector import Collector
from tfdist.rl.environments.base import EnvList, Episode, StepResult
from tfdist.rl.environments.lockstep import Make, WrappedRows, other_rows
from tfdist.rl.model import Trial
from tfdist.rl.trajectory import Policy

# Evaluations in training have seeds of their own, so that the best checkpoint is not chosen on the very episodes that
# `tfdist evaluate` then plays.
SEED_OFFSET = 1_000_000
_MAX_STEPS = 27_000  # Half an hour of an Atari game, in which a greedy policy can get stuck for good.
DEFAULT_EPISODES = 10
_TAGS = {"mean_return": "return", "std_return": "return_std", "mean_length": "length"}
_LEFT_OUT = ("env_name", "episodes", "min_return", "max_return")
_STEPS_AT_ONCE = 100  # A long game is collected in pieces, which bounds the memory and moves the progress bar.


def play_episodes(
    env: gymnasium.Env,
    policy: Policy,
    trial: Trial,
    max_steps: int,
    statistics: normalisation.Statistics | None = None,
    state_size: int = 0,
    make: Make | None = None,
) -> Iterator[tuple[float, int, bool, float]]:
    """Yields each game's score, its length, whether it was cut off, and its success or NaN. Then closes `env`.

    Args:
        env: It observes what the policy takes.
        policy: What plays.
        trial: What to play.
        max_steps: Where a game is cut off, unless the trial says otherwise.
        statistics: The run's, for its normalising wrappers.
        state_size: The size of the policy's memory.
        make: What has made `env`. If that is the first row of a batch, this makes the others.
    """
    with env, one_blas_thread():  # Its other threads would spin between two steps.
        if trial.difficulty is not None:
            raise UserError("""--difficulty is for Thought-SC2's runs; here write --env_kwargs='{"difficulty": 2}'""")
        log.info(describe_reading(env))
        normalisation.freeze(env, statistics or {})
        if isinstance(trial.record, video.Recorder):
            trial.record.fps = video.steps_per_second(env) or trial.record.fps
        if make and (simulator := simulator_of(env)) is not None and len(simulator) > 1:
            with contextlib.ExitStack() as opened:
                others = other_rows(simulator, make, opened)
                for other in others:
                    normalisation.freeze(other, statistics or {})
                yield from _play_rounds(_Round([env, *others], trial.record), policy, trial, max_steps, state_size)
            return
        envs = EnvList([_Recorded(env, trial.record) if trial.record else env], [trial.seed])
        player, game, limit = Collector(envs, policy, state_size), envs[0], trial.max_steps or max_steps
        hidden = None if shows_progress() else True  # With None, tqdm shows its bar only on a terminal.
        for episode in range(trial.episodes or DEFAULT_EPISODES):
            if game.length:
                player.reset()
            ended = None
            with tqdm(None, f"episode {episode}", limit, leave=False, disable=hidden) as bar:
                while not ended and game.length < limit:
                    bar.update(len(player.collect(min(_STEPS_AT_ONCE, limit - game.length), until_end=True)))
                    if game.is_over and game.info.get(SAME_GAME):
                        # Only a life is lost. The game may still end during the idle steps that begin the next one.
                        ended = next(iter(player.reset()), None)
                    elif game.is_over:
                        ended = game.episode
            score, length, success = last = ended or game.episode
            last_infos.record(last_infos.EVALUATION, last.info)
            yield score, length, not ended, success


def _play_rounds(
    rows: "_Round", policy: Policy, trial: Trial, max_steps: int, state_size: int
) -> Iterator[tuple[float, int, bool, float]]:
    """`play_episodes` for a batch. Each round resets it whole, and counts the first episode of as many rows as needed.

    Counting whichever episodes end first would favour the short ones. In a game with several agents a round is one
    game, and counts the episodes of all its agents.
    """
    wanted, limit = trial.episodes or DEFAULT_EPISODES, trial.max_steps or max_steps
    at_once = 1 if rows.simulator.is_game else len(rows)
    for done in tqdm(range(0, wanted, at_once), "rounds", leave=False, disable=None if shows_progress() else True):
        rows.restart(None if done else trial.seed)
        rows.counted = np.arange(len(rows)) < (len(rows) if rows.simulator.is_game else wanted - done)
        player, ended = Collector(rows, policy, state_size), []
        for _ in range(limit):
            ended += [(episode, False) for episode in player.collect(1).episodes]
            if not rows.counted.any():
                break
        ended += [(rows[row].episode, True) for row in np.flatnonzero(rows.counted & rows.simulator.playing).tolist()]
        for episode, is_cut_off in ended:
            last_infos.record(last_infos.EVALUATION, episode.info)
            yield episode.score, episode.length, is_cut_off, episode.success


class _Round(WrappedRows):
    """Reports only the episodes of the `counted` rows, each until its environment ends. The others play on unseen."""

    counted: np.ndarray

    def __init__(self, envs: Sequence[gymnasium.Env], record: Callable[[np.ndarray], None] | None) -> None:
        super().__init__(envs)
        self._record = record

    def step(self, actions: np.ndarray, rows: np.ndarray) -> StepResult:
        result = super().step(actions, rows)
        if self._record and self.counted[0]:
            self._record(np.asarray(self[0].env.render()))
        return result

    def reset(self, rows: np.ndarray) -> list[Episode]:
        self._ended &= self.counted
        self.counted &= ~self.simulator.finished
        return super().reset(rows)


class _Recorded(gymnasium.Wrapper):
    """Gives `record` an image after every step."""

    def __init__(self, env: gymnasium.Env, record: Callable[[np.ndarray], None]) -> None:
        super().__init__(env)
        self._record = record

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._record(np.asarray(self.env.render()))
        return result


def summarise(outcomes: npt.ArrayLike, env_name: str, **more: Any) -> dict[str, Any]:
    """An evaluation's result, from rows like those of `play_episodes` (success is optional) and a system's own keys."""
    scores, lengths, cut_off, *successes = np.asarray(outcomes, np.float64).T
    if cut_off.any():
        log.warning(
            f"{cut_off.sum():.0f} of {len(scores)} episodes were cut off before their end, and their returns "
            "are those so far. --max_episode_steps sets the limit."
        )
    return {
        "env_name": env_name,
        "episodes": len(scores),
        "mean_return": float(scores.mean()),
        "std_return": float(scores.std()),
        "min_return": float(scores.min()),
        "max_return": float(scores.max()),
        "mean_length": float(lengths.mean()),
        "cut_off": int(cut_off.sum()),
        **episodes.success_rate(successes),
        **more,
    }


def as_scalars(summary: Mapping[str, Any]) -> dict[str, float]:
    """The numbers of such a result that become the tags `eval/...`."""
    return {_TAGS.get(key, key): value for key, value in summary.items() if key not in _LEFT_OUT}


def evaluate(
    env: gymnasium.Env,
    policy: Policy,
    episodes: int,
    record: Callable[[np.ndarray], None] | None = None,
    *,
    seed: int = SEED_OFFSET,
    state_size: int = 0,
) -> dict[str, float]:
    """Plays whole games in an environment from `make_env`, closes it, and returns what `System.evaluate` should."""
    games = play_episodes(env, policy, Trial(episodes, seed, record=record), step_limit(env), state_size=state_size)
    return as_scalars(summarise(list(games), env.get_wrapper_attr("env_name")))


def step_limit(env: gymnasium.Env) -> int:
    """Where a game is cut off by default: at the environment's own time limit, if it has one."""
    return (env.spec and env.spec.max_episode_steps) or _MAX_STEPS
