"""Where `source_game` plays: the stand-in as one batch, or any Gymnasium environment a game at a time."""

import abc
import concurrent.futures
import itertools
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from tfdist.console import say
from tfdist.envs.making import find_spec, make_env
from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.settings import STAND_IN, STARCRAFT, StarCraftSettings
from tfdist.envs.thought_game import stand_in
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.rl.distributions import sample
from tfdist.rl.rollouts import Actor, require_finite
from tfdist.thought_sc2 import network
from tfdist.thought_sc2.samples import Played
from tfdist.thought_sc2.source_game.config import SourceGameConfig

THOUGHT_GAME = "tfdist/ThoughtGame-v0"
_HALF_PRECISION = ("obs_map",)  # Nearly all of a share's bytes, and what the original keeps too.

# From a batch of float32 inputs to probabilities and values.
Policy = Callable[[Arrays], tuple[np.ndarray, np.ndarray]]


class Series(NamedTuple):
    """So many games. The seed fixes them, whatever is played beside them."""

    games: int
    seed: Sequence[int]


class Arena(abc.ABC):
    """Plays whole games with a policy."""

    def __init__(self, config: SourceGameConfig) -> None:
        self._config = config
        self._shapes = {name: tuple(spec.shape[1:]) for name, spec in network.input_specs(config).items()}

    @property
    def reading(self) -> str:
        """One line on how the spaces are read."""
        config, inputs = self._config, ", ".join(f"{name} {list(shape)}" for name, shape in self._shapes.items())
        return f"{config.env_name} is read as {inputs}, with {network.ACTIONS + config.act_space_add} actions."

    @abc.abstractmethod
    def play(self, policy: Policy, series: Sequence[Series]) -> list[Played]:
        """The games of each series."""

    def close(self) -> None:  # noqa: B027 (a batch has nothing to release)
        """Ends the environments."""

    def _require_fit(self, observations: gymnasium.Space, actions: gymnasium.Space) -> None:
        config, needed = self._config, network.ACTIONS + self._config.act_space_add
        if not isinstance(actions, gymnasium.spaces.Discrete) or actions.start != 0 or actions.n < needed:
            raise UserError(
                f"the network has {needed} actions (--act_space_add={config.act_space_add}), but those of "
                f"{config.env_name} are {actions}. {STAND_IN} has the real game's 15; for other tasks see tfdist ppo."
            )
        parts = self._parts(observations)
        for name, shape in self._shapes.items():
            if parts.get(name) != shape:
                raise UserError(
                    f"the network needs {name} of shape {list(shape)}, but {config.env_name} observes {observations}. "
                    "Give it a Dict of obs, obs_add and obs_map, or one vector of obs and then obs_add; or change "
                    "--ob_space_add and --add_image."
                )

    @staticmethod
    def _parts(space: gymnasium.Space) -> dict[str, tuple[int, ...] | None]:
        if isinstance(space, gymnasium.spaces.Dict):
            return {name: part.shape for name, part in space.items()}
        if isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1:
            return {name: part.shape for name, part in _by_name(space.low).items()}
        return {}

    def _keep(self, observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Copies of the inputs that the network takes."""
        return {
            name: np.array(observation[name], np.float16 if name in _HALF_PRECISION else np.float32)
            for name in self._shapes
        }


def open_arena(config: SourceGameConfig, max_steps: int | None = None, label: str = "") -> Arena:
    """The arena for `config.env_name`.

    Args:
        config: The network's and the game's settings.
        max_steps: Replaces the limit on a game's decisions.
        label: What starts the line about each game of StarCraft II.
    """
    if find_spec(config.env_name).id == STAND_IN and not config.alters_env:
        return _StandInArena(config, max_steps or stand_in.steps_in(config.max_agent_steps))
    return _GymnasiumArena(config, max_steps or config.max_agent_steps, label)


class _StandInArena(Arena):
    def __init__(self, config: SourceGameConfig, max_steps: int) -> None:
        super().__init__(config)
        self._require_fit(spaces.observation_space(), spaces.action_space())
        self._max_steps = max_steps
        stand_in.StandInGames(1, lambda: np.zeros(1), 1, 1).step(np.zeros(1, int))  # Compiles.

    def play(self, policy: Policy, series: Sequence[Series]) -> list[Played]:
        bounds = [0, *itertools.accumulate(part.games for part in series)]
        rngs, rows = [np.random.default_rng(part.seed) for part in series], np.arange(bounds[-1])

        def draw() -> np.ndarray:
            return np.concatenate([rng.random(part.games) for rng, part in zip(rngs, series, strict=True)])

        batch = stand_in.StandInGames(len(rows), draw, self._config.level, self._max_steps)
        games, seen, steps = batch.games, [], []
        while True:
            inputs = self._keep(batch.observe(image="obs_map" in self._shapes))
            probs, values = policy(_widened(inputs))
            if games.over.all():
                break
            actions = sample(probs, draw())
            seen.append(inputs)
            steps.append((actions, probs[rows, actions], values))
            batch.step(actions)
        chosen, taken, acting_values = map(np.stack, zip(*steps, strict=True))
        rewards = np.zeros(chosen.shape, np.float32)
        rewards[games.lengths - 1, rows] = games.results
        played = Played(_stacked(seen), chosen, taken, acting_values, rewards, games.lengths, games.results, values)
        return [played.games(slice(*bound)) for bound in itertools.pairwise(bounds)]


class _Game(NamedTuple):
    """One game. Time is the first axis."""

    inputs: Arrays
    actions: np.ndarray
    probs: np.ndarray
    values: np.ndarray
    rewards: np.ndarray
    result: int
    final_value: float


class _GymnasiumArena(Arena):
    """A thread for each environment, since StarCraft II's steps are spent waiting and its games differ in length."""

    def __init__(self, config: SourceGameConfig, max_steps: int, label: str) -> None:
        super().__init__(config)
        self._max_steps = max_steps
        self._label = label
        self._id = find_spec(config.env_name).id
        self._envs: list[gymnasium.Env] = []
        self._idle: queue.SimpleQueue[gymnasium.Env] = queue.SimpleQueue()
        self._failed = threading.Event()
        count = min(config.thread_num, config.num_for_update)
        self._pool = concurrent.futures.ThreadPoolExecutor(count, "game")
        try:
            env = self._add_env()  # Alone, so that a mistake is found before more games are launched.
            self._require_fit(env.observation_space, env.action_space)
            launches = [self._pool.submit(self._add_env) for _ in range(count - 1)]
            concurrent.futures.wait(launches)
            for launch in launches:
                launch.result()
        except BaseException:
            self.close()
            raise

    def play(self, policy: Policy, series: Sequence[Series]) -> list[Played]:
        seeds = [seed for part in series for seed in np.random.SeedSequence(part.seed).spawn(part.games)]
        futures = [self._pool.submit(self._play_one, policy, np.random.default_rng(seed)) for seed in seeds]
        for done, future in enumerate(concurrent.futures.as_completed(futures), 1):
            game = future.result()
            if self._id == STARCRAFT and game is not None:  # An iteration can take an hour.
                outcome = ("loss", "draw", "win")[game.result + 1]
                say(f"{self._label}game {done} of {len(futures)} at level {self._config.level}: {outcome}")
        games = (future.result() for future in futures)
        return [_side_by_side(list(itertools.islice(games, part.games))) for part in series]

    def close(self) -> None:
        self._failed.set()
        self._pool.shutdown(cancel_futures=True)
        while self._envs:
            self._envs.pop().close()

    def _add_env(self) -> gymnasium.Env:
        config, options = self._config, {}
        if self._id == STARCRAFT:
            options = {name: getattr(config, name) for name in StarCraftSettings.flags()}
        elif self._id == THOUGHT_GAME:
            options = {"difficulty": config.level}
        elif self._id == STAND_IN:
            options = {"difficulty": config.level, "max_agent_steps": config.max_agent_steps}
        self._envs.append(env := make_env(config.env_name, config, defaults=options))
        self._idle.put(env)
        return env

    def _play_one(self, policy: Policy, rng: np.random.Generator) -> Any:
        """A `_Game`, or None once another game has failed or the arena is closing."""
        env = self._idle.get()
        try:
            return self._play_in(env, policy, rng)
        except BaseException:
            self._failed.set()
            raise
        finally:
            self._idle.put(env)

    def _play_in(self, env: gymnasium.Env, policy: Policy, rng: np.random.Generator) -> _Game | None:
        if self._failed.is_set():
            return None
        actor = Actor(env, seed=int(rng.integers(2**31)))
        seen: list[Arrays] = []
        steps: list[tuple[int, float, float, float]] = []
        reward, terminated, truncated = 0.0, False, False
        while not self._failed.is_set():
            inputs = self._keep(_by_name(actor.observation))
            probs, (value,) = policy({name: require_finite(x[None], actor) for name, x in _widened(inputs).items()})
            if terminated or truncated or len(steps) == self._max_steps:
                actions, taken, values, rewards = map(np.array, zip(*steps, strict=True))
                result = (reward > 0) - (reward < 0) if terminated else 0
                return _Game(_stacked(seen), actions, taken, values, rewards, result, value)
            action = int(sample(probs, rng.random(1))[0])
            reward, terminated, truncated = actor.step(action)
            seen.append(inputs)
            steps.append((action, probs[0, action], value, reward))
        return None


def _by_name(observation: Any) -> Mapping[str, Any]:
    """A flat observation is the base inputs, then the added ones."""
    if isinstance(observation, Mapping):
        return observation
    return {"obs": observation[: network.OBSERVATIONS], "obs_add": observation[network.OBSERVATIONS :]}


def _widened(inputs: Arrays) -> Arrays:
    return {name: array.astype(np.float32, copy=False) for name, array in inputs.items()}


def _stacked(steps: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([inputs[name] for inputs in steps]) for name in steps[0]}


def _side_by_side(games: Sequence[_Game]) -> Played:
    lengths = np.array([len(game.actions) for game in games])

    def padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
        table = np.zeros((lengths.max(), len(arrays), *arrays[0].shape[1:]), arrays[0].dtype)
        for column, array in enumerate(arrays):
            table[: len(array), column] = array
        return table

    inputs, actions, probs, values, rewards, results, final_values = zip(*games, strict=True)
    return Played(
        {name: padded([game[name] for game in inputs]) for name in inputs[0]},
        padded(actions),
        padded(probs),
        padded(values),
        padded(rewards),
        lengths,
        np.array(results),
        np.array(final_values),
    )
