"""What only playing reveals of an environment, and a trained policy needs: its masks, and its wrappers' statistics.

With each unit of work the chief sends the run's statistics, and the worker returns its findings.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium

from tfdist.checkpoint import Checkpoint
from tfdist.envs import normalising
from tfdist.nn.layout import Arrays
from tfdist.rl.model import MASK_SIZES
from tfdist.rl.monitoring import ModelSystem
from tfdist.rl.rollouts import Actor
from tfdist.training.session import Session
from tfdist.training.system import C


def of_worker(normalisers: normalising.Normalisers, mask_sizes: Iterable[int]) -> dict[str, Any]:
    """A worker's findings since its last unit."""
    return {"statistics": normalisers.report(), "mask_sizes": sorted(set(mask_sizes))}


class Actors(list[Actor]):
    """A worker's actors, which share the moments of any normalising wrappers."""

    def __init__(self) -> None:
        super().__init__()
        self._normalisers = normalising.Normalisers()
        self._has_begun = False

    def add(self, env: gymnasium.Env, seed: int) -> Actor:
        """One more."""
        self._normalisers.share(env)
        self.append(Actor(env, seed))
        return self[-1]

    def begin_unit(self, statistics: normalising.Statistics | None) -> None:
        """Takes up the run's statistics."""
        if statistics:
            self._normalisers.load(statistics)
            if not self._has_begun:  # Their first observations were normalised without those.
                for actor in self:
                    actor.restart()
        self._has_begun = True

    def findings(self) -> dict[str, Any]:
        """What a unit returns for `GymnasiumSystem.take_in`."""
        return of_worker(self._normalisers, (size for actor in self for size in actor.masks.sizes))


class GymnasiumSystem(ModelSystem[C]):
    """A system that plays a user's environment, and saves its workers' findings with the run.

    Attributes:
        statistics: Those of the normalising wrappers. They are among a checkpoint's arrays, since like weights they may
            be large, and go along into a run that starts from it.
    """

    def __init__(self, config: C) -> None:
        super().__init__(config)
        self.statistics: normalising.Statistics = {}

    def take_in(self, session: Session, findings: Mapping[str, Any]) -> None:
        """Adds one worker's findings to the run's."""
        self.statistics = normalising.pooled(self.statistics, findings["statistics"])
        if any(sizes := sorted({*session.state.get(MASK_SIZES, ()), *findings["mask_sizes"]})):
            session.state[MASK_SIZES] = sizes

    def restore(self, checkpoint: Checkpoint, resuming: bool) -> Checkpoint:
        self.statistics = normalising.from_arrays(checkpoint.arrays)
        return super().restore(checkpoint, resuming)

    def checkpoint_arrays(self, session: Session, arrays: Arrays) -> Arrays:
        return {**super().checkpoint_arrays(session, arrays), **normalising.as_arrays(self.statistics)}
