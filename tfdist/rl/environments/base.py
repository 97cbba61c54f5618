"""Batched environments: N rows that are stepped together, each with an episode in progress."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np

from tfdist.envs import attributes
from tfdist.envs.wrappers import normalisation
from tfdist.envs.wrappers.game_rules import SAME_GAME, SCORE
from tfdist.envs.wrappers.masks import MASK, Reader
from tfdist.errors import UserError


class _Outcome(NamedTuple):
    score: float
    length: int
    success: float = math.nan


class Episode(_Outcome):
    """A whole game: its own score, neither clipped nor shaped, its length in actions, and its success or NaN.

    Attributes:
        info: That of its last step. It is no field of the tuple, so that a list of episodes is a table of numbers.
    """

    info: Mapping[str, Any] = {}

    @classmethod
    def ending_on(cls, info: Mapping[str, Any], score: float, length: int) -> Self:
        """The game whose last step gave `info`. Its success is `info["is_success"]`."""
        success = info.get("is_success")
        episode = cls(score, length, math.nan if success is None else float(success))
        episode.info = dict(info)  # An environment may fill the same dictionary again at its reset.
        return episode


class StepResult(NamedTuple):
    """What one step gave, with an entry for each row that was stepped.

    Attributes:
        rewards: What to learn from.
        scores: The game's own rewards, where a wrapper has clipped or shaped `rewards`.
        terminated: The episode is over, and nothing follows.
        truncated: The episode was cut off, and the task would have gone on.
        valid: False for a row that was empty, as one is while a batched simulator resets it. Such a row is `terminated`
            with a reward of 0, and nothing is learnt from it. None if no row is ever empty.
    """

    rewards: np.ndarray
    scores: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray | None = None


class BatchedEnv(abc.ABC):
    """What a `Collector` steps. Each method takes `rows`, an array of the numbers of the rows that it is to work on.

    No row resets itself. One whose episode is over keeps its final observation and ignores its actions until `reset`.
    """

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abc.abstractmethod
    def observe(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The current observations in a new array, and the masks [rows, choices], or None if no row has one.

        An observation with several parts is a NumPy record, so that a batch of them is still one array.
        """

    @abc.abstractmethod
    def step(self, actions: np.ndarray, rows: np.ndarray) -> StepResult:
        """Takes one action in each row."""

    @abc.abstractmethod
    def reset(self, rows: np.ndarray) -> list[Episode]:
        """Begins a new episode in each row, and returns the games that this ends. A lost life ends no game."""

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of the simulator, for all rows."""
        setattr(self, name, value)

    def get_attr(self, name: str) -> list[Any]:
        """The value of an attribute in each simulator. Rows that share one simulator give one value."""
        return [getattr(self, name)]

    def call(self, name: str, *arguments: Any, **keywords: Any) -> list[Any]:
        """Calls a method of each simulator, and returns the results. As in Gymnasium, any other attribute is read."""
        return [found(*arguments, **keywords) if callable(found) else found for found in self.get_attr(name)]


class WorkerEnvs(BatchedEnv):
    """A worker's batched environment. It builds and closes its own simulators, and reports what playing reveals.

    Attributes:
        in_lockstep: Whether every step must be for all rows, and no row can be reset before its episode's end.
        has_gaps: Whether a step may be not `valid`.
    """

    in_lockstep = has_gaps = False

    def rows_for(self, count: int) -> int:
        """How many rows have to be stepped by a worker that wants `count`. Some simulators fix their number of rows."""
        return count

    @abc.abstractmethod
    def resize(self, count: int) -> None:
        """Makes the first `rows_for(count)` rows ready to be stepped without any others."""

    @abc.abstractmethod
    def begin_unit(self, statistics: normalisation.Statistics | None) -> None:
        """Gives the normalising wrappers the run's statistics, which the chief sends with each unit of work."""

    @abc.abstractmethod
    def findings(self) -> dict[str, Any]:
        """What a unit of work returns for `GymnasiumSystem.take_in`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Closes the simulators."""


class TrackedEnv:
    """One Gymnasium environment, with the state and the score of its episode in progress.

    Attributes:
        observation: What the next action is chosen on. After an episode's end it is the final one, until `restart`.
        info: What came with it.
        allowed: Which choices the environment's mask allows there. None allows them all.
        masks: The reader of those masks.
        terminated: Whether the last step terminated the episode.
        is_over: Whether it terminated or truncated it.
        score: The score of the game so far.
        length: The actions taken in that game.
    """

    def __init__(self, env: gymnasium.Env, seed: int | None) -> None:
        """Without a seed, the caller must `start` it."""
        self.env, self.masks = env, Reader(env)
        if seed is not None:
            self.start(seed)

    def start(self, seed: int | None) -> None:
        """Begins a new game, whatever came before."""
        self.score, self.length = 0.0, 0
        self.terminated = self.is_over = False
        self.observation, self.info = self.env.reset(seed=seed)
        self.allowed = self.masks.read(self.info)

    def step(self, action: Any) -> tuple[Any, bool, bool]:
        """Returns the reward, terminated and truncated."""
        self.observation, reward, terminated, truncated, self.info = self.env.step(action)
        self.terminated, self.is_over = terminated, terminated or truncated
        self.score += self.info.get(SCORE, reward)
        self.length += 1
        if self.allowed is not None or MASK in self.info:
            self.allowed = (self.masks.read_last if self.is_over else self.masks.read)(self.info)
        return reward, terminated, truncated

    @property
    def episode(self) -> Episode:
        """The game so far."""
        return Episode.ending_on(self.info, self.score, self.length)

    def restart(self) -> Episode | None:
        """Begins another episode. Returns the game that is over, unless it has only lost a life."""
        last_info = dict(self.info)
        self.observation, self.info = self.env.reset()
        self.terminated = self.is_over = False
        self.allowed = self.masks.read(self.info)
        self.score += self.info.get(SCORE, 0.0)
        if self.info.get(SAME_GAME):
            return None
        episode = Episode.ending_on(last_info, self.score, self.length)
        self.score, self.length = 0.0, 0
        return episode

    def close(self) -> None:
        self.env.close()


class EnvList(BatchedEnv):
    """Gymnasium environments with the same spaces, which are stepped one after another. The caller closes them.

    They share the running moments of any `NormalizeObservation` and `NormalizeReward` wrappers.
    """

    def __init__(
        self,
        envs: Iterable[gymnasium.Env] = (),
        seeds: Iterable[int] = (),
        normalisers: normalisation.Normalisers | None = None,
    ) -> None:
        """Resets each environment with its seed. Several lists can share their moments through `normalisers`."""
        self._rows: list[TrackedEnv] = []
        self._normalisers = normalisers or normalisation.Normalisers()
        self._has_begun = False
        for env, seed in zip(envs, seeds, strict=True):
            self.add(env, int(seed))

    def add(self, env: gymnasium.Env, seed: int | None) -> TrackedEnv:
        """Appends a row, and resets it with the seed if there is one."""
        # These are kept here because every wrapper adds to the time that it takes to look them up.
        self._shape, self._dtype = env.observation_space.shape or (), env.observation_space.dtype
        self._action_space = env.action_space
        self._normalisers.share(env)
        attributes.restore(functools.partial(env.set_wrapper_attr, force=False))
        self._rows.append(TrackedEnv(env, seed))
        return self._rows[-1]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> TrackedEnv:
        return self._rows[row]

    def observe(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        observations, masks = np.empty((len(rows), *self._shape), self._dtype), []
        for n, index in enumerate(rows.tolist()):
            row = self._rows[index]
            observations[n] = row.observation
            masks.append(row.allowed)
        # A simulator that has blown up may terminate on a NaN, which is harmless because nothing is learnt from it.
        if not _is_finite(observations) and not _is_finite(observations[[not self[i].terminated for i in rows]]):
            raise UserError(f"{self[0].env.get_wrapper_attr('env_name')} gave an observation that is NaN or infinite")
        return observations, stack_masks(masks)

    def commands(self, actions: np.ndarray) -> Any:
        """The actions as the environments take them: a single choice as a plain int, any other in its space's type."""
        space = self._action_space
        return actions.tolist() if isinstance(space, gymnasium.spaces.Discrete) else actions.astype(space.dtype)

    def step(self, actions: np.ndarray, rows: np.ndarray) -> StepResult:
        commands, count = self.commands(actions), len(rows)
        rewards, scores = [0.0] * count, [0.0] * count  # Writing one number into a list is quicker than into an array.
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        for n, index in enumerate(rows.tolist()):
            if not (row := self._rows[index]).is_over:
                reward, ended, cut = row.step(commands[n])
                rewards[n], scores[n] = reward, row.info.get(SCORE, reward)
                if ended or cut:
                    terminated[n], truncated[n] = ended, cut
        return StepResult(np.array(rewards, float), np.array(scores, float), terminated, truncated)

    def reset(self, rows: np.ndarray) -> list[Episode]:
        return [episode for row in rows.tolist() if (episode := self._rows[row].restart())]

    def set_attr(self, name: str, value: Any) -> None:
        for row in self._rows:
            row.env.set_wrapper_attr(name, value)

    def get_attr(self, name: str) -> list[Any]:
        return [row.env.get_wrapper_attr(name) for row in self._rows]

    @property
    def mask_sizes(self) -> set[int]:
        """The `masks.Reader.sizes` of all rows."""
        return {size for row in self._rows for size in row.masks.sizes}

    def begin_unit(self, statistics: normalisation.Statistics | None) -> None:
        """Gives the normalising wrappers the run's statistics, which the chief sends with each unit of work."""
        if statistics:
            self._normalisers.load(statistics)
            if not self._has_begun:  # The first observations were normalised without these statistics.
                self.reset(np.arange(len(self)))
        self._has_begun = True

    def findings(self) -> dict[str, Any]:
        """What a unit of work returns for `GymnasiumSystem.take_in`."""
        return findings(self._normalisers, self.mask_sizes)


class OwnedEnvList(EnvList, WorkerEnvs):
    """An `EnvList` that builds its environments with `make`, and closes them. `seed` gives each row's seed."""

    def __init__(self, make: Callable[[], gymnasium.Env], seed: Callable[[int], int]) -> None:
        super().__init__()
        self._make, self._seed, self._opened = make, seed, contextlib.ExitStack()

    def resize(self, count: int) -> None:
        while len(self) < count:
            self.add(self._opened.enter_context(self._make()), self._seed(len(self)))

    def close(self) -> None:
        self._opened.close()


def findings(normalisers: normalisation.Normalisers, mask_sizes: Iterable[int]) -> dict[str, Any]:
    """What playing has revealed since a worker's last unit: its wrappers' statistics, and the sizes of its masks."""
    return {"statistics": normalisers.report(), "mask_sizes": sorted(set(mask_sizes))}


def stack_masks(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The masks as one array, in which a missing one allows everything. None if all are missing."""
    for example in masks:
        if example is not None:
            everything = np.ones_like(example)
            return np.array([everything if mask is None else mask for mask in masks])
    return None


def _is_finite(observations: np.ndarray) -> bool:
    if fields := observations.dtype.names:
        return all(_is_finite(observations[name]) for name in fields)
    return observations.dtype.kind != "f" or np.count_nonzero(np.isfinite(observations)) == observations.size
