"""Batched environments on simulators whose rows can only step together: a `VectorEnv`, or a game with several agents.

An empty row takes part in every step, as an episode of one step that is not `valid`. It shows the policy another row's
observation, so that a network never sees one that no environment has given.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from tfdist.envs import attributes
from tfdist.envs.batches.rows import BatchRow, BatchSimulator, RowRequest, require_same, simulator_of
from tfdist.envs.batches.vector import VectorSimulator
from tfdist.envs.structure import layers
from tfdist.envs.wrappers import normalisation
from tfdist.envs.wrappers.game_rules import SAME_GAME
from tfdist.envs.wrappers.masks import MASK, Reader
from tfdist.errors import UserError
from tfdist.rl.environments.base import BatchedEnv, EnvList, Episode, StepResult, WorkerEnvs, findings, stack_masks

Make = Callable[[], gymnasium.Env]


class WrappedRows(EnvList):
    """The rows of one simulator, each inside its own wrappers. Each method but `observe` works on all the rows.

    A step has three parts. The actions go down through the rows' `ActionWrapper`s. The simulator takes them all. Then
    each row is stepped like any environment, and finds its result waiting at the bottom.
    """

    def __init__(self, envs: Sequence[gymnasium.Env], normalisers: normalisation.Normalisers | None = None) -> None:
        """`envs` are the simulator's rows in order. Call `restart` before anything else."""
        super().__init__(normalisers=normalisers)
        for env in envs:
            self.add(env, None)
        self._bare: list[BatchRow] = [env.unwrapped for env in envs]  # type: ignore[misc]
        self.simulator = self._bare[0].simulator
        self.simulator.is_driven = True
        self._ahead = [
            [_ActionAhead(x, self.simulator.name) for x in layers(env) if _changes_actions(x)] for env in envs
        ]
        self._sent: list[Any] = [None] * len(envs)
        self._seeds: dict[int, int] = {}
        self._ended = np.zeros(len(envs), bool)  # The rows whose episode the last step has ended for good.

    def restart(self, seed: int | None) -> None:
        """Resets the whole simulator, and drops the episodes in progress."""
        self.simulator.reset(seed)
        if seed is not None:  # These seed the wrappers. An agent that joins later gets its seed then.
            self._seeds = {index: seed + index for index in range(len(self))}
        self._begin(self.simulator.playing)

    def step(self, actions: np.ndarray, rows: np.ndarray) -> StepResult:
        simulator, commands, valid = self.simulator, self.commands(actions), self.simulator.playing.copy()
        playing = valid.nonzero()[0].tolist()
        for index in playing:
            self._sent[index] = functools.reduce(lambda x, layer: layer.ahead(x), self._ahead[index], commands[index])
        rewards, terminated, truncated = (array.tolist() for array in simulator.step(self._sent))
        for index in playing:
            self._bare[index].due = self._sent[index], rewards[index], terminated[index], truncated[index]
        result = super().step(actions, rows)

        is_over, self._ended = result.terminated | result.truncated, valid & ~simulator.playing
        if any(self._bare[index].due for index in playing) or (self._ended & ~is_over).any():
            raise UserError(f"a wrapper skips a step or an ending of {simulator.name}, whose rows only step together")
        cut = [index for index in (is_over & ~self._ended).nonzero()[0] if not self[index].info.get(SAME_GAME)]
        if cut:
            self._ended[cut] = True
            simulator.cut(self._ended)
        return result._replace(terminated=result.terminated | ~valid, valid=valid)

    def reset(self, rows: np.ndarray) -> list[Episode]:
        episodes = [self[index].episode for index in self._ended.nonzero()[0].tolist()]
        self._ended[:] = False
        for index in self.simulator.playing.nonzero()[0].tolist():
            if self[index].is_over:  # Only a life is lost, and the wrapper that says so goes on with the same game.
                self[index].restart()
        self._begin(self.simulator.renew())
        return episodes

    def _begin(self, begun: np.ndarray) -> None:
        for index in begun.nonzero()[0].tolist():
            self._bare[index].is_fresh = True
            self[index].start(self._seeds.pop(index, None))
        playing = self.simulator.playing
        for index in (~playing).nonzero()[0].tolist():
            row = self[index]
            row.observation, row.allowed, row.is_over = self[int(playing.argmax())].observation, None, True


def _changes_actions(layer: gymnasium.Env) -> bool:
    return isinstance(layer, gymnasium.ActionWrapper)


class _ActionAhead:
    """Replaces the `action` of a wrapper, so that it runs once, before the batch steps. It may be random."""

    def __init__(self, layer: Any, name: str) -> None:
        self._action, self._name = layer.action, name
        vars(layer)["action"] = self

    def ahead(self, action: Any) -> Any:
        self._given, self._result = action, self._action(action)
        return self._result

    def __call__(self, action: Any) -> Any:
        require_same(self._given, action, self._name)
        return self._result


class ArrayRows(BatchedEnv):
    """`WrappedRows` in whole arrays, for a simulator whose wrappers would have nothing to do for each row."""

    def __init__(self, simulator: VectorSimulator, env: gymnasium.Env) -> None:
        """`env` is the first row. It only lends its spaces and its name."""
        self.simulator, simulator.is_driven = simulator, True
        self._space, self._masks = env.observation_space, Reader(env)
        self._scores, self._lengths = np.zeros(len(simulator)), np.zeros(len(simulator), int)
        self._allowed: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.simulator)

    @property
    def mask_sizes(self) -> set[int]:
        """As `EnvList.mask_sizes`."""
        return self._masks.sizes

    def restart(self, seed: int | None) -> None:
        """As `WrappedRows.restart`."""
        self.simulator.reset(seed)
        self._observations = self._read(self.simulator.observations)
        self._begin(self.simulator.playing)

    def observe(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        observations = self._observations[rows]
        if not np.isfinite(observations).all():
            raise UserError(f"{self.simulator.name} gave an observation that is NaN or infinite")
        return observations, None if self._allowed is None else self._allowed[rows]

    def step(self, actions: np.ndarray, rows: np.ndarray) -> StepResult:
        simulator, valid = self.simulator, self.simulator.playing.copy()
        rewards, terminated, truncated = simulator.step(actions.astype(simulator.action_space.dtype))
        if not np.isfinite(rewards).all():
            raise UserError(f"{simulator.name} gave a reward that is NaN or infinite")
        self._scores += rewards
        self._lengths += valid
        self._observations, self._allowed = self._read(simulator.observations), None
        for index in truncated.nonzero()[0].tolist():  # Learning bootstraps from these final observations.
            observation, info = simulator.seen(index)
            self._observations[index] = np.reshape(observation, self._observations.shape[1:])
            self._allow(index, self._masks.read_last(info) if MASK in info else None)
        self._read_masks(simulator.playing)
        return StepResult(rewards, rewards, terminated | ~valid, truncated, valid)

    def reset(self, rows: np.ndarray) -> list[Episode]:
        episodes = [
            Episode.ending_on(self.simulator.seen(index)[1], self._scores.item(index), self._lengths.item(index))
            for index in self.simulator.finished.nonzero()[0].tolist()
        ]
        self._begin(self.simulator.renew())
        return episodes

    def _begin(self, begun: np.ndarray) -> None:
        playing = self.simulator.playing
        self._scores[begun], self._lengths[begun] = 0, 0
        self._observations[begun] = self._read(self.simulator.observations)[begun]
        self._observations[~playing] = self._observations[playing.argmax()]
        if self._allowed is not None:
            self._allowed[begun | ~playing] = True
        self._read_masks(begun)

    def _read(self, observations: Any) -> np.ndarray:
        return np.array(observations, np.float32).reshape(len(self), *self._space.shape or ())

    def _read_masks(self, rows: np.ndarray) -> None:
        if MASK in self.simulator.infos:
            for index in rows.nonzero()[0].tolist():
                self._allow(index, self._masks.read(self.simulator.seen(index)[1]))
        elif rows.any():
            self._masks.sizes.add(0)

    def _allow(self, index: int, mask: np.ndarray | None) -> None:
        if mask is not None:
            if self._allowed is None:
                self._allowed = np.ones((len(self), len(mask)), bool)
            self._allowed[index] = mask


def _only_reshapes(env: gymnasium.Env, info: dict[str, Any]) -> bool:
    """Whether the row's wrappers pass everything on, except that they may reshape observations and make them floats.

    Those of tfdist's wrappers that may have nothing else to do say so by a method, which is given the first `info`.
    """
    *wrappers, bare = layers(env)
    is_plain = isinstance(bare.observation_space, gymnasium.spaces.Box) and env.observation_space.dtype == np.float32
    return is_plain and all(getattr(wrapper, "only_reshapes", lambda _: False)(info) for wrapper in wrappers)


def other_rows(simulator: BatchSimulator, make: Make, opened: contextlib.ExitStack) -> list[gymnasium.Env]:
    """The environments of the simulator's rows after the first. `opened` closes them."""
    envs = []
    for row in range(1, len(simulator)):
        with RowRequest(simulator=simulator, row=row).in_force():
            envs.append(opened.enter_context(make()))
    return envs


class LockstepEnvs(WorkerEnvs):
    """A worker's simulators side by side. Each step is for all their rows, and a new size starts them all afresh."""

    in_lockstep = True

    def __init__(self, make: Make, seed: Callable[[int], int], first: gymnasium.Env, request: RowRequest) -> None:
        """`first` is what `make` has given under the request: the first row of the first simulator."""
        self._make, self._seed, self._opened = make, seed, contextlib.ExitStack()
        self._first: tuple[gymnasium.Env, int] | None = self._opened.enter_context(first), request.seed
        simulator = simulator_of(first)
        assert simulator is not None
        self.has_gaps, self._asked = simulator.has_gaps, request.count
        self._fixed_size = 0 if simulator.is_resizable else len(simulator)
        self._parts: list[WrappedRows | ArrayRows] = []
        self._normalisers = normalisation.Normalisers()
        self._has_begun = False

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def rows_for(self, count: int) -> int:
        return count + -count % self._fixed_size if self._fixed_size else count

    def resize(self, count: int) -> None:
        if self._parts and len(self) != self.rows_for(count):
            self.close()
        while len(self) < self.rows_for(count):
            if self._first:
                (first, seed), self._first = self._first, None
            else:
                seed = self._seed(len(self))
                with RowRequest(self._asked if self._fixed_size else count, seed).in_force():
                    first = self._opened.enter_context(self._make())
            self._parts.append(self._started(first, seed))
        if len(self) != self.rows_for(count):
            raise UserError(f"{self._parts[0].simulator.name} must have the same number of rows whenever it is built")

    def observe(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if len(self._parts) == 1:
            return self._parts[0].observe(rows)
        parts, own = np.divmod(rows, self._fixed_size)
        starts = np.flatnonzero(np.diff(parts, prepend=-1))  # Neighbours that share a simulator are observed together.
        seen = [self._parts[n].observe(run) for n, run in zip(parts[starts], np.split(own, starts[1:]), strict=True)]
        masks = [mask for part, masks in seen for mask in ([None] * len(part) if masks is None else masks)]
        return np.concatenate([part for part, _ in seen]), stack_masks(masks)

    def step(self, actions: np.ndarray, rows: np.ndarray) -> StepResult:
        if len(rows) != len(self):
            raise ValueError(f"all {len(self)} rows must step together, and only {len(rows)} were given")
        own = rows[: len(self._parts[0])]
        if len(self._parts) == 1:
            return self._parts[0].step(actions, own)
        shares = actions.reshape(len(self._parts), -1, *actions.shape[1:])
        results = [part.step(share, own) for part, share in zip(self._parts, shares, strict=True)]
        return StepResult(*map(np.concatenate, zip(*results, strict=True)))

    def reset(self, rows: np.ndarray) -> list[Episode]:
        """Begins what episodes can begin, whichever rows are given. No row can be reset before its episode's end."""
        parts = np.unique(rows // len(self._parts[0])).tolist()
        return [episode for part in parts for episode in self._parts[part].reset(rows)]

    def set_attr(self, name: str, value: Any) -> None:
        for holder in self._holders(name):
            holder.set_attr(name, value)

    def get_attr(self, name: str) -> list[Any]:
        return [value for holder in self._holders(name) for value in holder.get_attr(name)]

    def call(self, name: str, *arguments: Any, **keywords: Any) -> list[Any]:
        return [result for holder in self._holders(name) for result in holder.call(name, *arguments, **keywords)]

    def begin_unit(self, statistics: normalisation.Statistics | None) -> None:
        if statistics:
            self._normalisers.load(statistics)
            if not self._has_begun:  # The first observations were normalised without these statistics.
                for part in self._parts:
                    part.restart(None)
        self._has_begun = True

    def findings(self) -> dict[str, Any]:
        return findings(self._normalisers, (size for part in self._parts for size in part.mask_sizes))

    def close(self) -> None:
        self._parts = []
        self._opened.close()

    def _started(self, first: gymnasium.Env, seed: int) -> WrappedRows | ArrayRows:
        simulator = simulator_of(first)
        assert simulator is not None
        attributes.restore(lambda name, value: simulator.set_attr(name, value) if simulator.has_attr(name) else None)
        if isinstance(simulator, VectorSimulator) and _only_reshapes(first, {}):
            arrays = ArrayRows(simulator, first)
            arrays.restart(seed)
            if _only_reshapes(first, simulator.seen(0)[1]):
                return arrays
        wrapped = WrappedRows([first, *other_rows(simulator, self._make, self._opened)], self._normalisers)
        wrapped.restart(seed)
        return wrapped

    def _holders(self, name: str) -> list[Any]:
        """The simulators, or their rows if the attribute belongs to a wrapper around each."""
        part = self._parts[0]
        is_a_wrappers = isinstance(part, WrappedRows) and any(
            hasattr(layer, name) and not hasattr(gymnasium.Wrapper, name) for layer in [*layers(part[0].env)][:-1]
        )
        return self._parts if is_a_wrappers else [part.simulator for part in self._parts]
