"""A worker of the real game. It keeps the samples that it has played, so that none passes through the chief."""

from typing import Any

import numpy as np

from tfdist.cluster.collectives import Peers
from tfdist.cluster.worker import WorkerContext
from tfdist.console import log
from tfdist.envs.wrappers.normalisation import Normalisers
from tfdist.nn.layout import Arrays
from tfdist.rl import data_parallel, findings
from tfdist.thought_sc2 import input_scale
from tfdist.thought_sc2.playing import Series
from tfdist.thought_sc2.samples import Played
from tfdist.thought_sc2.source_game import arenas
from tfdist.thought_sc2.source_game.config import SourceGameConfig
from tfdist.thought_sc2.worker import AgentWorker, can_rotate, drawn_rows, rotation


class SourceGameWorker(AgentWorker[SourceGameConfig]):
    """Plays in an arena, which it keeps from one iteration to the next."""

    def __init__(self, config: SourceGameConfig, context: WorkerContext) -> None:
        self._normalisers = Normalisers(learning=config.training)
        # First, so that a missing game is reported without the wait for the compiler.
        self._arena = context.closing(
            arenas.open_arena(config, label=f"worker {context.index}: ", prepare=self._normalisers.share)
        )
        if context.index == 0:
            log.info(arenas.describe_reading(config))
        super().__init__(config, context, masked=isinstance(self._arena, arenas.GymnasiumArena))
        loop = data_parallel.ParallelLoop(self._differentiate, self._apply, self._compiler, self._example)
        self._parallel_loop = context.closing(loop)
        self._kept: list[Arrays] = []

    def collect(self, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """The shares also bring the run's `statistics`, and the first takes this worker's `findings` back."""
        self._normalisers.load(shares[0]["statistics"])
        collected = super().collect([{name: share[name] for name in Series._fields} for share in shares], difficulty)
        collected[0]["findings"] = findings.of_worker(self._normalisers, self._arena.mask_sizes)
        return collected

    def _play(self, series: list[Series], difficulty: int) -> list[Played]:
        return self._arena.play(self.predict, series)  # It already has the run's one difficulty.

    def _learns_alone(self) -> bool:
        config, context = self.config, self.context
        is_chosen = data_parallel.learns_alone(context, config.learners, self.sharing_pays(context.count))
        return config.training and (config.exchange_period > 0 or is_chosen)

    def sharing_pays(self, workers: int) -> bool:
        """Whether that many workers are quicker learning together."""
        return data_parallel.pays(self._network, self.config.batch_size, workers)

    def collect_and_keep(self, peers: Peers, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """`collect`, of this worker's part of the shares. Their `samples` only say where they are: (rank, place)."""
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
        """A minibatch comes from one share, so the worker that keeps it deals its rows out."""
        steps = [
            (job["samples"], rows, rate)
            for job in jobs
            for rows, rate in zip(drawn_rows(job, self.config), job["rates"], strict=True)
        ]
        if can_rotate(jobs, self.config):
            steps = [steps[i] for i in rotation(jobs)]
        for (keeper, place), rows, rate in steps:
            hands = np.array_split(rows, peers.count)
            samples = self._kept[place] if peers.rank == keeper else {}
            part = peers.exchange([{name: array[hand] for name, array in samples.items()} for hand in hands])[keeper]
            weight = len(hands[peers.rank]) / len(rows)
            losses = self._parallel_loop.step(peers, input_scale.scaled(part, self.config.scale_inputs), weight, rate)
        return losses
