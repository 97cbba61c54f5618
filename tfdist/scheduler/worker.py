"""A worker on the general cluster. Its episodes come with each unit, so only the chief needs the user's files.

RL explores in the weights, not in the actions.
One job's bid moves the mean JCT far less than chance does, and its effect can come hours later. A change of the weights
moves all bids alike for a whole episode. So each episode is played twice, with the weights moved by +noise and by
-noise, and the difference gives the policy gradient (Sehnke et al. 2010; Salimans et al. 2017, arXiv 1703.03864).
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.nn.compiler import Compiler
from tfdist.nn.layout import Params
from tfdist.nn.ops import require_rank
from tfdist.nn.torso import SideEffects
from tfdist.process import stopwatch
from tfdist.rl.learner import Learner
from tfdist.rl.losses import squared_error
from tfdist.scheduler import policy
from tfdist.scheduler.config import SchedulerConfig
from tfdist.scheduler.policy import POLICY, JobNetwork
from tfdist.scheduler.simulator.cluster import JOB, GpuCluster, new_cluster, over, start_cluster, step_to_event
from tfdist.scheduler.simulator.heuristics import allocate_bids, heuristic_bids, work_left
from tfdist.scheduler.workloads.workload import generate_workload

# The arrays of a cluster that has not run yet, in a form that a message can hold.
Episode = Mapping[str, np.ndarray]


def as_episode(cluster: GpuCluster) -> Episode:
    """Packs a cluster that has not run yet, to send it to a worker."""
    return {"jobs": cluster.jobs.view(np.uint8), "rates": cluster.rates}


class SchedulerWorker(Worker[SchedulerConfig]):
    """Imitates the heuristic on its copy of the weights, and plays episodes for RL."""

    def __init__(self, config: SchedulerConfig, context: WorkerContext) -> None:
        super().__init__(config, context)
        self._network = JobNetwork(config.blind, config.num_neurons_per_fcn)
        self._replica = context.replicas[POLICY]
        self._batch_size = config.mini_batch_size or 256
        self._learner = Learner(self._imitation_loss, Compiler(self._network, config.kernels), self._replica)
        # This compiles the decision loop before the clock starts.
        self.explore([as_episode(new_cluster(config, generate_workload(context.rng, config.capacity)))], [0])

    def imitate(self, episodes: Sequence[Episode], seed: int, rates: Sequence[float]) -> dict[str, Any]:
        """Watches the heuristic, and takes a step at each of the learning `rates` on minibatches of its bids."""
        known, features, bids = not self.config.blind, [], []
        with stopwatch.phase(stopwatch.PLAYING):
            for cluster in map(self._start, episodes):
                while not over(cluster):
                    works = work_left(cluster, known)
                    features.append(policy.observe(cluster, works, known))
                    bids.append(heuristic_bids(works, known))
                    step_to_event(cluster, allocate_bids(cluster, works, bids[-1]))
        inputs, targets = np.concatenate(features), np.log(np.concatenate(bids))
        # Only the ratios of the jobs' weights matter, so they are scaled until a job of one GPU-hour has the weight 1.
        targets[:, 0] -= np.log(heuristic_bids(np.array([3600.0]), known)[0, 0])
        batches = np.random.default_rng(seed).integers(len(inputs), size=(len(rates), self._batch_size))
        losses = [
            self._learner.update((inputs[rows], targets[rows].astype(np.float32)), rate)["loss"]
            for rows, rate in zip(batches, rates, strict=True)
        ]
        return {"loss": float(np.mean(losses)), "rounds": len(features)}

    @stopwatch.phase(stopwatch.PLAYING)
    def explore(self, episodes: Sequence[Episode], seeds: Sequence[int]) -> np.ndarray:
        """Plays each episode with its seed's noise added to the weights, and with it subtracted.

        Returns:
            [episode, added or subtracted, 3] the mean JCT, the return and the rounds.
        """
        layout, weights = self._replica.layout, self._replica.weights.numpy()
        results = np.zeros((len(episodes), 2, 3))
        for pair, episode, seed in zip(results, episodes, seeds, strict=True):
            change = self.config.perturbation_std * noise(seed, layout.size)
            for result, moved in zip(pair, (weights + change, weights - change), strict=True):
                cluster = self._start(episode)
                policy.play(policy.BidWeights(*layout.unpack_arrays(moved).values()), cluster)
                jobs, now = cluster.jobs, cluster.now
                ends = np.where(jobs["finished"], jobs["end_time"], now["round"] * cluster.rules.round_seconds)
                jcts = ends - jobs["submit_time"]
                result[:] = jcts.mean(), -jcts.sum() / 3600, now["round"] - now["first_round"]
        return results

    def _start(self, episode: Episode) -> GpuCluster:
        return start_cluster(self.config, episode["jobs"].view(JOB), episode["rates"])

    def _imitation_loss(self, params: Params, batch: Sequence[tf.Tensor], _: SideEffects) -> tuple[tf.Tensor, Params]:
        features, log_bids = batch
        errors = squared_error(self._network.log_bids(params, features), log_bids)
        loss = tf.reduce_mean(errors / tf.square(policy.BID_SCALES))
        return loss, {"loss": loss}


def noise(seed: int, size: int) -> np.ndarray:
    """A direction among the weights. Only its seed travels between the chief and a worker."""
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def search_gradient(noises: np.ndarray, jcts: np.ndarray) -> np.ndarray:
    """The direction in which the logarithm of the mean JCT rises. Light and heavy workloads therefore count alike.

    Args:
        noises: [pairs, weights].
        jcts: [pairs, 2] the mean JCT with the noise added, and with it subtracted.

    Returns:
        The mean of difference * noise, with the differences scaled to a root mean square of 1.
    """
    require_rank(2, noises=noises, jcts=jcts)
    differences = np.log(jcts[:, 0] / jcts[:, 1])
    scale = np.sqrt(np.mean(differences**2)) + 1e-12
    return np.mean(differences[:, None] / scale * noises, axis=0)
