"""Where `source_game` plays: the stand-in as one batch, or any Gymnasium environment a game at a time."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from tfdist.console import log
from tfdist.envs.factory import find_spec, make_env
from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.settings import STAND_IN, STARCRAFT, StarCraftSettings
from tfdist.envs.thought_game.games import StandInGames, steps_in
from tfdist.envs.wrappers.normalisation import Normalisers
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.process import watchdog
from tfdist.rl.environments.base import EnvList
from tfdist.thought_sc2 import network
from tfdist.thought_sc2.rollouts import OUTCOMES, Played, Predict, Series, play, play_batch
from tfdist.thought_sc2.source_game.config import SourceGameConfig

THOUGHT_GAME = "tfdist/ThoughtGame-v0"
# The minimap is nearly all of a share's bytes, and the original keeps it in half precision too.
_DTYPES = {"obs": np.float32, "obs_add": np.float32, "obs_map": np.float16}


class _StoppedError(Exception):
    """Abandons a game because another thread has failed, whose error is the one to report."""


def open_arena(
    config: SourceGameConfig, normalisers: Normalisers, max_steps: int | None = None, label: str = ""
) -> "StandInArena | GymnasiumArena":
    """The arena for `config.env_name`. Its `play` gives all the games of some series in order, and `close` ends it.

    Args:
        config: The network's and the game's settings.
        normalisers: The moments that the environments' normalising wrappers share.
        max_steps: Replaces the limit on a game's decisions.
        label: What starts the line about each game of StarCraft II.
    """
    env_id = find_spec(config.env_name).id
    if env_id in (STARCRAFT, STAND_IN, THOUGHT_GAME) and not config.env_wrappers:
        config.require_protoss(env_id)
    if env_id == STAND_IN and not config.alters_env:
        return StandInArena(config, max_steps or steps_in(config.max_agent_steps))
    return GymnasiumArena(config, normalisers, max_steps or config.max_agent_steps, label)


def describe_reading(config: SourceGameConfig) -> str:
    """One line on how the spaces are read."""
    inputs = ", ".join(f"{name} {list(shape)}" for name, shape in network.input_shapes(config).items())
    return f"{config.env_name} is read as {inputs}, with {config.base_actions + config.act_space_add} actions."


class StandInArena:
    """Plays all the stand-in's games as one batch."""

    mask_sizes: Collection[int] = ()

    def __init__(self, config: SourceGameConfig, max_steps: int) -> None:
        _require_fit(config, spaces.observation_space(), spaces.action_space())
        self._new_games = functools.partial(
            StandInGames, difficulty=config.level, max_steps=max_steps, inputs=network.input_shapes(config)
        )
        self._new_games(1, lambda: np.zeros(1)).step(np.zeros(1, int))  # Compiles the rules at start-up.

    def play(self, predict: Predict, series: Sequence[Series]) -> list[Played]:
        return play_batch(self._new_games, predict, series)

    def close(self) -> None:
        pass


class GymnasiumArena:
    """Plays a game at a time in each of several environments, each on a thread of its own.

    They are not stepped as one batch, because StarCraft II's steps are spent waiting and its games differ in length. An
    environment stays on its thread from start to end, and the first one uses the caller's.

    Attributes:
        mask_sizes: The `masks.Reader.sizes` of all games so far.
    """

    def __init__(self, config: SourceGameConfig, normalisers: Normalisers, max_steps: int, label: str) -> None:
        self.mask_sizes: set[int] = set()
        self._normalisers = normalisers
        self._config = config
        self._max_steps = max_steps
        self._label = label
        self._id = find_spec(config.env_name).id
        self._stopping = threading.Event()
        count = min(config.thread_num, config.num_for_update)
        self._threads = [concurrent.futures.ThreadPoolExecutor(1, "game") for _ in range(count - 1)]
        self._own = threading.local()
        try:
            self._launch()  # One environment first, so that a mistake is found before the others are launched.
            self._on_every_thread(self._launch)
        except BaseException:
            self.close()
            raise

    def play(self, predict: Predict, series: Sequence[Series]) -> list[Played]:
        seeds = [seed for part in series for seed in np.random.SeedSequence(part.seed).spawn(part.games)]
        waiting, games = iter(range(len(seeds))), {}

        def predict_unless_stopping(inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
            if self._stopping.is_set():
                raise _StoppedError
            return predict(inputs)

        def play_until_none_is_left() -> None:
            for index in waiting:
                games[index] = self._play_one(predict_unless_stopping, np.random.default_rng(seeds[index]))
                if self._id == STARCRAFT:  # An iteration can take an hour, so each game is reported.
                    outcome = OUTCOMES[games[index].results[0]]
                    log.info(f"{self._label}game {len(games)} of {len(seeds)} at level {self._config.level}: {outcome}")

        self._on_every_thread(play_until_none_is_left)
        return [games[index] for index in range(len(seeds))]

    def close(self) -> None:
        self._stopping.set()
        self._on_every_thread(lambda: hasattr(self._own, "env") and self._own.env.close())
        for thread in self._threads:
            thread.shutdown()

    def _on_every_thread(self, job: Callable[[], Any]) -> None:
        """Runs the job on each environment's thread. A failure on one stops the games of the others."""
        worker = threading.get_ident()

        def run() -> None:
            try:
                with watchdog.working_for(worker), contextlib.suppress(_StoppedError):
                    job()
            except BaseException as error:
                self._stopping.set()
                if self._threads and "main thread" in str(error):
                    raise UserError(f"{error}. Give --thread_num=1: only a worker's first game has it.") from error
                raise

        others = [thread.submit(run) for thread in self._threads]
        run()
        for other in others:
            other.result()

    def _launch(self) -> None:
        """Gives this thread an environment, unless it has one."""
        if hasattr(self._own, "env"):
            return
        config = self._config
        options = {
            STARCRAFT: {name: getattr(config, name) for name in StarCraftSettings.flags()},
            STAND_IN: {"difficulty": config.level, "max_agent_steps": config.max_agent_steps},
            THOUGHT_GAME: {"difficulty": config.level},
        }
        env = self._own.env = make_env(config.env_name, config, defaults=options.get(self._id))
        _require_fit(config, env.observation_space, env.action_space)
        self._normalisers.share(env)
        self._own.env = _observing_records(env, network.input_shapes(config))

    def _play_one(self, predict: Predict, rng: np.random.Generator) -> Played:
        envs = EnvList([self._own.env], [int(rng.integers(2**31))], self._normalisers)
        played = play(envs, predict, lambda: rng.random(1), self._max_steps)
        self.mask_sizes |= envs.mask_sizes
        return played


def _observing_records(env: gymnasium.Env, shapes: Mapping[str, tuple[int, ...]]) -> gymnasium.Env:
    """The environment, observing a NumPy record with a field for each of the network's inputs."""
    record = np.dtype([(name, _DTYPES[name], shape) for name, shape in shapes.items()])

    def as_record(observation: Any) -> np.ndarray:
        parts = _by_name(observation, *shapes["obs"])
        return np.array(tuple(parts[name] for name in shapes), record)

    return gymnasium.wrappers.TransformObservation(env, as_record, gymnasium.Space((), record))


def _require_fit(config: SourceGameConfig, observations: gymnasium.Space, actions: gymnasium.Space) -> None:
    needed = config.base_actions + config.act_space_add
    if not isinstance(actions, gymnasium.spaces.Discrete) or actions.start != 0 or actions.n < needed:
        raise UserError(
            f"the network has {needed} actions (--act_space_add={config.act_space_add}), but those of "
            f"{config.env_name} are {actions}. {STAND_IN} has the real game's 15; for other tasks see tfdist ppo."
        )
    parts: Mapping[str, Any] = {}
    if isinstance(observations, gymnasium.spaces.Dict):
        parts = observations
    elif isinstance(observations, gymnasium.spaces.Box) and len(observations.shape) == 1:
        parts = _by_name(observations.low, config.base_inputs)
    for name, shape in network.input_shapes(config).items():
        if name not in parts.keys() or parts[name].shape != shape:  # noqa: SIM118 (a space's `in` tests a sample)
            raise UserError(
                f"the network needs {name} of shape {list(shape)}, but {config.env_name} observes {observations}. "
                "Give it a Dict of obs, obs_add and obs_map, or one vector of obs and then obs_add; or change "
                "--ob_space_add and --add_image."
            )


def _by_name(observation: Any, base_inputs: int) -> Mapping[str, Any]:
    """A flat observation is the base inputs, then the added ones."""
    if isinstance(observation, Mapping):
        return observation
    return {"obs": observation[:base_inputs], "obs_add": observation[base_inputs:]}
