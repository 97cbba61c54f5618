"""Where `source_game` plays: the stand-in as one batch, or any Gymnasium environment a game at a time."""

import concurrent.futures
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf

from tfdist.console import log
from tfdist.envs.factory import find_spec, make_env
from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.settings import STAND_IN, STARCRAFT, StarCraftSettings
from tfdist.envs.thought_game import stand_in
from tfdist.envs.wrappers.scores import SCORE
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.process import watchdog
from tfdist.rl.distributions import sample
from tfdist.rl.rollouts import Actor, require_finite
from tfdist.thought_sc2 import network, playing
from tfdist.thought_sc2.playing import Policy, Series
from tfdist.thought_sc2.samples import OUTCOMES, Played
from tfdist.thought_sc2.source_game.config import SourceGameConfig

THOUGHT_GAME = "tfdist/ThoughtGame-v0"
# The minimap is nearly all of a share's bytes, and the original keeps it in half precision too.
_DTYPES = {"obs": np.float32, "obs_add": np.float32, "obs_map": np.float16}
_NEVER = np.float32(1e-30)  # Added to every probability, so that the allowed ones cannot all have been rounded to 0.
Prepare = Callable[[gymnasium.Env], None]


def open_arena(
    config: SourceGameConfig, max_steps: int | None = None, label: str = "", prepare: Prepare = lambda _: None
) -> "StandInArena | GymnasiumArena":
    """The arena for `config.env_name`. Its `play` gives the games of each series, and `close` ends it.

    Args:
        config: The network's and the game's settings.
        max_steps: Replaces the limit on a game's decisions.
        label: What starts the line about each game of StarCraft II.
        prepare: Is given each Gymnasium environment before its first game.
    """
    env_id = find_spec(config.env_name).id
    if env_id in (STARCRAFT, STAND_IN, THOUGHT_GAME) and not config.env_wrappers:
        config.require_protoss(env_id)
    if env_id == STAND_IN and not config.alters_env:
        return StandInArena(config, max_steps or stand_in.steps_in(config.max_agent_steps))
    return GymnasiumArena(config, max_steps or config.max_agent_steps, label, prepare)


def describe_reading(config: SourceGameConfig) -> str:
    """One line on how the spaces are read."""
    inputs = ", ".join(f"{name} {list(shape)}" for name, shape in network.input_shapes(config).items())
    return f"{config.env_name} is read as {inputs}, with {config.base_actions + config.act_space_add} actions."


class StandInArena:
    """All games at once."""

    mask_sizes: Collection[int] = ()

    def __init__(self, config: SourceGameConfig, max_steps: int) -> None:
        _require_fit(config, spaces.observation_space(), spaces.action_space())
        self._new_games = functools.partial(
            stand_in.StandInGames, difficulty=config.level, max_steps=max_steps, inputs=network.input_shapes(config)
        )
        self._new_games(1, lambda: np.zeros(1)).step(np.zeros(1, int))  # Compiles.

    def play(self, policy: Policy, series: Sequence[Series]) -> list[Played]:
        return playing.play(self._new_games, policy, series)

    def close(self) -> None:
        pass


class GymnasiumArena:
    """A thread for each environment, since StarCraft II's steps are spent waiting and its games differ in length.

    An environment stays on its thread from start to end. The first has the caller's.

    Attributes:
        mask_sizes: The `masks.Reader.sizes` of all games so far.
    """

    def __init__(self, config: SourceGameConfig, max_steps: int, label: str, prepare: Prepare) -> None:
        self.mask_sizes: set[int] = set()
        self._prepare = prepare
        self._config = config
        self._max_steps = max_steps
        self._label = label
        self._id = find_spec(config.env_name).id
        self._inputs = network.input_shapes(config)
        self._stopping = threading.Event()
        count = min(config.thread_num, config.num_for_update)
        self._threads = [concurrent.futures.ThreadPoolExecutor(1, "game") for _ in range(count - 1)]
        self._own = threading.local()
        try:
            self._launch()  # Alone, so that a mistake is found before more games are launched.
            self._on_every_thread(self._launch)
        except BaseException:
            self.close()
            raise

    def play(self, policy: Policy, series: Sequence[Series]) -> list[Played]:
        seeds = [seed for part in series for seed in np.random.SeedSequence(part.seed).spawn(part.games)]
        waiting, games = iter(range(len(seeds))), {}

        def play_until_none_is_left() -> None:
            for index in waiting:
                if not (game := self._play_one(policy, np.random.default_rng(seeds[index]))):
                    return
                games[index] = game
                if self._id == STARCRAFT:  # An iteration can take an hour.
                    outcome = OUTCOMES[game.results[0]]
                    log.info(f"{self._label}game {len(games)} of {len(seeds)} at level {self._config.level}: {outcome}")

        self._on_every_thread(play_until_none_is_left)
        in_order = (games[index] for index in range(len(seeds)))
        return [tf.nest.map_structure(_side_by_side, *itertools.islice(in_order, part.games)) for part in series]

    def close(self) -> None:
        self._stopping.set()
        self._on_every_thread(lambda: hasattr(self._own, "env") and self._own.env.close())
        for thread in self._threads:
            thread.shutdown()

    def _on_every_thread(self, job: Callable[[], Any]) -> None:
        """A failure on one stops the games of the others."""
        worker = threading.get_ident()

        def run() -> None:
            try:
                with watchdog.working_for(worker):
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
        self._prepare(env)

    def _play_one(self, policy: Policy, rng: np.random.Generator) -> Played | None:
        """A batch of one game, or None once the arena is stopping."""
        actor = Actor(self._own.env, seed=int(rng.integers(2**31)))
        steps: list[Any] = []
        reward, terminated, truncated = 0.0, False, False
        while not self._stopping.is_set():
            inputs = self._observe(actor)
            probs, values = policy(inputs)
            if terminated or truncated or len(steps) == self._max_steps:
                self.mask_sizes |= actor.masks.sizes
                result = int(np.sign(actor.info.get(SCORE, reward))) if terminated else 0
                by_game = np.array([len(steps)]), np.array([result]), values, np.array([actor.score])
                return Played._make([*playing.stacked(steps), *by_game])
            allowed = self._allowed(actor, probs.shape[1])
            if actor.allowed is not None:
                probs = (probs + _NEVER) * allowed
                probs /= probs.sum()
            action = sample(probs, rng.random(1))
            reward, terminated, truncated = actor.step(action.item())
            steps.append(({**inputs, network.MASKS: allowed}, action, probs[0, action], values, np.array([reward])))
        return None

    def _allowed(self, actor: Actor, actions: int) -> np.ndarray:
        """The mask as a batch of one. The environment may have more actions than the network."""
        allowed = np.ones((1, actions), bool) if actor.allowed is None else actor.allowed[None, :actions]
        if not allowed.any():
            raise UserError(
                f"the action mask of {self._config.env_name} allows none of the network's {actions} actions. Raise "
                "--act_space_add."
            )
        return allowed

    def _observe(self, actor: Actor) -> Arrays:
        """Copies of the inputs that the network takes."""
        parts = _by_name(actor.observation, self._config.base_inputs)
        return {name: require_finite(np.array([parts[name]], _DTYPES[name]), actor) for name in self._inputs}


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


def _side_by_side(*arrays: np.ndarray) -> np.ndarray:
    """Joins one array of each game: a single number, or [steps, 1, ...] padded to the longest game."""
    if arrays[0].ndim == 1:
        return np.concatenate(arrays)
    table = np.zeros((max(map(len, arrays)), len(arrays), *arrays[0].shape[2:]), arrays[0].dtype)
    for column, array in enumerate(arrays):
        table[: len(array), column] = array[:, 0]
    return table
