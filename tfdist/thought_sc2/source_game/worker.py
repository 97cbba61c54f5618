"""A worker of the real game. It keeps the samples that it has played, so that none passes through the chief."""

from typing import Any

import numpy as np

from tfdist.cluster.collectives import Peers
from tfdist.cluster.worker import WorkerContext
from tfdist.console import log
from tfdist.envs.wrappers.normalisation import Normalisers
from tfdist.nn.layout import Arrays
from tfdist.rl import data_parallel, environments
from tfdist.thought_sc2 import input_scale
from tfdist.thought_sc2.rollouts import Played, Series
from tfdist.thought_sc2.source_game import arenas
from tfdist.thought_sc2.source_game.config import SourceGameConfig
from tfdist.thought_sc2.worker import AgentWorker, can_rotate, drawn_rows, rotation


class SourceGameWorker(AgentWorker[SourceGameConfig]):
    """Plays in an arena, which it keeps from one iteration to the next."""

    def __init__(self, config: SourceGameConfig, context: WorkerContext) -> None:
        self._normalisers = Normalisers(learning=config.training)
        # The arena is opened first, so that a missing game is reported before the network is compiled.
        self._arena = context.closing(arenas.open_arena(config, self._normalisers, label=f"worker {context.index}: "))
        if context.index == 0:
            log.info(arenas.describe_reading(config))
        super().__init__(config, context, masked=isinstance(self._arena, arenas.GymnasiumArena))
        self._kept: list[Arrays] = []
        learns_alone = data_parallel.learns_alone(context, config.learners, self.sharing_pays(context.count))
        if config.training and (config.exchange_period > 0 or learns_alone):  # It expects calls of `update`.
            self._learner.warm_up()

    def collect(self, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """Each share also has the run's `statistics`, and the first result also has this worker's `findings`."""
        self._normalisers.load(shares[0]["statistics"])
        collected = super().collect([{name: share[name] for name in Series._fields} for share in shares], difficulty)
        collected[0]["findings"] = environments.findings(self._normalisers, self._arena.mask_sizes)
        return collected

    def _play(self, series: list[Series], difficulty: int) -> list[Played]:
        return self._arena.play(self.predict, series)  # The difficulty never changes, and the arena has it.

    def sharing_pays(self, workers: int) -> bool:
        """Whether that many workers would take a step sooner by sharing its minibatch than one would alone."""
        return data_parallel.pays(self._network, self.config.batch_size, workers)

    def collect_and_keep(self, peers: Peers, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """Plays this worker's part of the shares, and keeps their samples.

        In the results, `samples` is only their address: this worker's rank, and the share's place among its own.
        """
        self._kept = []
        own = [shares[i] for i in np.array_split(range(len(shares)), peers.count)[peers.rank]]
        collected = self.collect(own, difficulty) if own else []
        if self.config.training:
            self._kept = [share["samples"] for share in collected]
        return [{**share, "samples": (peers.rank, place)} for place, share in enumerate(collected)]

    def update_kept(self, peers: Peers, jobs: list[dict[str, Any]], learners: str) -> dict[str, np.ndarray] | None:
        """`update`, on the shares that the workers have kept. The first worker returns the losses."""
        losses = None
        if learners == "all":
            losses = self._update_together(peers, jobs)
        elif kept := peers.gather(self._kept):
            losses = self.update([{**job, "samples": kept[job["samples"][0]][job["samples"][1]]} for job in jobs])
        data_parallel.push_once(peers, self.context)
        return losses if peers.rank == 0 else None

    def _update_together(self, peers: Peers, jobs: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        """Each minibatch comes from one share, so the worker that keeps the share sends every worker a shard of it."""
        steps = [
            (job["samples"], rows, rate)
            for job in jobs
            for rows, rate in zip(drawn_rows(job, self.config), job["rates"], strict=True)
        ]
        if can_rotate(jobs, self.config):
            steps = [steps[i] for i in rotation(jobs)]
        for (keeper, place), rows, rate in steps:
            shards = np.array_split(rows, peers.count)
            samples = self._kept[place] if peers.rank == keeper else {}
            part = peers.exchange([{name: array[own] for name, array in samples.items()} for own in shards])[keeper]
            weight = len(shards[peers.rank]) / len(rows)
            losses = self._learner.update_together(
                peers, input_scale.scaled(part, self.config.scale_inputs), weight, rate
            )
        return losses
