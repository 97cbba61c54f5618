"""A worker's share of the actors, and the unit of work that trains with them."""

import collections
import math
from typing import Any

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.envs.wrappers import normalisation
from tfdist.rl.findings import Actors
from tfdist.rl.rollouts import allowed_for
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import make_environment, make_hosted_environment
from tfdist.unreal.experience import Experience
from tfdist.unreal.learner import Learner, Rows

GROUP = "network"
_FILL_STEPS = 1000  # Over all actors in one unit, so that a stop need not wait for the buffers to fill.
_PROBE_STEPS = 100


class UnrealWorker(Worker[UnrealConfig]):
    """Runs rounds: the actors roll out side by side on one snapshot of the weights, then each makes its update."""

    def __init__(self, config: UnrealConfig, context: WorkerContext) -> None:
        super().__init__(config, context)
        share = max(1, len(range(context.index, config.parallel_size, context.count)))
        self._width = min(share, config.exchange_period)
        make = make_hosted_environment if config.num_workers == 0 and context.count > 1 else make_environment
        self._actors = Actors()
        experiences = [
            Experience(config, context.closing(make(config)), rng, self._actors.add) for rng in context.rng.spawn(share)
        ]
        self._learner = Learner(config, context.replicas[GROUP])
        # On an empty batch, so that compiling counts as start-up. Every unit overwrites the replica first.
        self._learner.apply(self._learner.gradient(experiences[0].batch(), step=0)[0], learning_rate=0.0)
        self._experiences = collections.deque(experiences)
        self._probed = experiences[0] if context.index == 0 else None

    def train(self, step: int, statistics: normalisation.Statistics | None = None) -> dict[str, Any]:
        """Makes `exchange_period` updates from the global step `step`, or goes on filling the replay buffers.

        Returns:
            `steps` taken for learning; the numbers of each of the `updates`; the `episodes` that ended, as (steps so
            far, score, length, success); `probes` of the first actor, as (its own steps, probabilities, value); how
            many buffers were `filled`, and how many records they `dropped`; and the actors' `findings`.
        """
        self._actors.begin_unit(statistics)
        result: dict[str, Any] = {"steps": 0, "updates": [], "episodes": [], "probes": [], "filled": 0}
        dropped = sum(experience.dropped for experience in self._experiences)
        if all(experience.ready for experience in self._experiences):
            while (left := self.config.exchange_period - len(result["updates"])) > 0:
                self._round(min(left, self._width), step, result)
        else:
            result["filled"] = self._fill()
        result["findings"] = self._actors.findings()
        return result | {"dropped": sum(experience.dropped for experience in self._experiences) - dropped}

    def _act(self, experiences: list[Experience]) -> Rows:
        allowed = allowed_for([experience.actor for experience in experiences])
        return self._learner.act([experience.inputs() for experience in experiences], allowed)

    def _fill(self) -> int:
        """Returns how many buffers this filled."""
        self._learner.synchronise()
        experiences = [experience for experience in self._experiences if not experience.ready][: self._width]
        for _ in range(math.ceil(_FILL_STEPS / len(experiences))):
            if not (filling := [experience for experience in experiences if not experience.ready]):
                break
            outputs = self._act(filling)
            for experience, (probabilities, _, c, h) in zip(filling, outputs, strict=True):
                experience.fill(probabilities, (c, h))
        return sum(experience.ready for experience in experiences)

    def _round(self, size: int, step: int, result: dict[str, Any]) -> None:
        experiences = list(self._experiences)[:size]
        self._experiences.rotate(-size)
        self._learner.synchronise()
        for experience in experiences:
            experience.begin_rollout()
        while rolling := [experience for experience in experiences if experience.rolling]:
            outputs = self._act(rolling)
            for experience, (probabilities, value, c, h) in zip(rolling, outputs, strict=True):
                if experience is self._probed and experience.steps % _PROBE_STEPS == 0:
                    result["probes"].append((experience.steps, probabilities, value))
                experience.act(probabilities, (c, h))
        updates = []  # Like the original's threads, each takes its gradient at the weights that it acted with.
        for experience in experiences:
            batch = experience.batch()
            now = step + result["steps"] * self.context.count  # As if the other workers have come as far as this one.
            updates.append((*self._learner.gradient(batch, now), self.config.learning_rate(now)))
            result["steps"] += int(batch.rollout.length)
            if experience.episode is not None:
                result["episodes"].append((result["steps"], *experience.episode))
        for gradient, terms, learning_rate in updates:
            result["updates"].append({**terms, "gradient_norm": self._learner.apply(gradient, learning_rate)})
