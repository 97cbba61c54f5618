"""What only playing reveals of an environment, and a trained policy needs: its masks, and its wrappers' statistics.

With each unit of work the chief sends the run's statistics, and the worker returns its findings.
"""

from collections.abc import Iterable
from typing import Any

import gymnasium

from tfdist.envs.wrappers import normalisation
from tfdist.rl.rollouts import Actor


def of_worker(normalisers: normalisation.Normalisers, mask_sizes: Iterable[int]) -> dict[str, Any]:
    """A worker's findings since its last unit."""
    return {"statistics": normalisers.report(), "mask_sizes": sorted(set(mask_sizes))}


class Actors(list[Actor]):
    """A worker's actors, which share the moments of any normalising wrappers."""

    def __init__(self) -> None:
        super().__init__()
        self._normalisers = normalisation.Normalisers()
        self._has_begun = False

    def add(self, env: gymnasium.Env, seed: int) -> Actor:
        """One more."""
        self._normalisers.share(env)
        self.append(Actor(env, seed))
        return self[-1]

    def begin_unit(self, statistics: normalisation.Statistics | None) -> None:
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
