"""PPO's unit of work, which every worker runs at once: collect a rollout, and learn from all the rollouts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster.peers import Peers
from tfdist.cluster.worker import WorkerContext
from tfdist.envs import normalising
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.torso import SideEffects
from tfdist.ppo.config import GymConfig
from tfdist.rl import data_parallel
from tfdist.rl.actor_critic import moments
from tfdist.rl.actor_critic.network import ActorCritic
from tfdist.rl.actor_critic.worker import WEIGHTS, ActorCriticWorker, Step
from tfdist.rl.losses import clipped_surrogate, squared_error
from tfdist.rl.minibatches import MinibatchLoop
from tfdist.rl.rollouts import Episode

_LARGEST_CHUNK = 64


def sequence_batches(
    rng: np.random.Generator, envs: Sequence[int], steps: int, length: int, batch_size: int, epochs: int
) -> np.ndarray:
    """`shuffled_batches` of whole sequences, from workers with so many environments of `steps` rows each.

    Where `length` does not divide the steps, an environment's last sequence overlaps the one before it.
    """
    offsets = np.minimum(np.arange(0, steps, length), steps - length)
    firsts = (steps * np.arange(sum(envs))[:, None] + offsets).ravel()
    chosen = data_parallel.shuffled_batches(rng, [len(offsets) * n for n in envs], batch_size // length, epochs)
    return (firsts[chosen][..., None] + np.arange(length)).reshape(len(chosen), -1)


def possible_learners(learners: str, network: ActorCritic) -> str:
    """The flag `--learners`. A torso with batch normalisation has to see each minibatch whole, on one worker."""
    return "one" if learners != "overlap" and network.torso and network.torso.mixes_rows else learners


class GymWorker(ActorCriticWorker[GymConfig]):
    """Holds its share of the environments, and does an iteration's update or its part of it."""

    def __init__(self, config: GymConfig, context: WorkerContext) -> None:
        super().__init__(config, context, envs=math.ceil(config.num_envs / context.count))
        samples, length = config.num_envs * config.rollout_steps, config.whole_steps
        self._batch_size = min(config.batch_size, samples) // length * length
        example, torso = self.example(length), self.network.torso
        # The weights that collected the rollout, for a torso whose old policy has to be computed again.
        self._old = tf.Variable(context.replicas[WEIGHTS].weights) if torso and not torso.is_repeatable else None
        learners = possible_learners(config.learners, self.network)
        differentiate = functools.partial(self.differentiate, length=length)
        apply = functools.partial(self.apply, max_norm=config.max_grad_norm)
        self._loop = MinibatchLoop(
            lambda batch, rate: apply(differentiate(batch), rate),
            self.compiler,
            example,
            self._batch_size,
            chunk=min(_LARGEST_CHUNK, math.ceil(config.epochs * samples / self._batch_size)),
            warm_up=data_parallel.learns_alone(context, learners, self.sharing_pays(context.count)),
        )
        self._parallel_loop = context.closing(data_parallel.ParallelLoop(differentiate, apply, self.compiler, example))
        # With overlap: a rollout that has not been learnt from yet, as the arguments of `_update`.
        self._waiting: tuple[Arrays, tf.Tensor | None, list[int], int, int] | None = None

    def differentiate(self, batch: Params, length: int, seeds: tf.Tensor | None = None) -> Step:
        """Dropout and batch normalisation make the policy in training another than the one that acted.

        The ratio should measure only what the update has changed. So the old weights go through the same pass, with
        the same units dropped and the same minibatch, and take the place of the heads that acting gave.
        """
        if self._old is not None:
            old, effects = self.context.replicas[WEIGHTS].layout.unpack(self._old.read_value()), SideEffects()
            batch = {**batch, "old_heads": self.network({**old, **self.params()[1]}, batch, length, effects).head}
            seeds = effects.seeds
        return super().differentiate(batch, length, seeds)

    def loss(self, batch: Params, head: tf.Tensor, values: tf.Tensor, std: Any) -> tuple[tf.Tensor, Params]:
        config = self.config
        log_probs = self.distribution.log_prob(head, batch["actions"])
        old_log_probs = self.distribution.log_prob(batch["old_heads"], batch["actions"])
        clip = tf.reduce_mean(clipped_surrogate(log_probs, old_log_probs, batch["advantages"], config.clip_range))
        value = tf.reduce_mean(squared_error(values / std, batch["returns"] / std))
        entropy = tf.reduce_mean(self.distribution.entropy(head))
        log_ratio = log_probs - old_log_probs
        change = tf.exp(log_ratio) - 1
        return clip + config.value_weight * value - config.entropy_weight * entropy, {
            "loss/clip": clip,
            "loss/value": value,
            "policy/entropy": entropy,
            "policy/approx_kl": tf.reduce_mean(change - log_ratio),
            "policy/clip_fraction": tf.reduce_mean(tf.cast(tf.abs(change) > config.clip_range, tf.float32)),
        }

    def sharing_pays(self, workers: int) -> bool:
        """Whether that many workers are quicker learning together."""
        return data_parallel.pays(self.network, self._batch_size, workers)

    def iterate(
        self,
        peers: Peers,
        learners: str,
        steps: int,
        steps_before: int,
        learning_rate: float,
        statistics: normalising.Statistics | None = None,
    ) -> Any:
        """Collects this worker's share of the rollout, and learns if it is among the `learners`."""
        self.actors.begin_unit(statistics)
        idle = 1 if learners == "overlap" else 0
        envs = [0] * idle + [len(share) for share in np.array_split(range(self.config.num_envs), peers.count - idle)]
        samples, scalars = self.example(0), {}
        episodes: list[Episode] = []
        if envs[peers.rank]:
            samples, episodes = self.collect(envs[peers.rank], steps)
        self.predictor.refresh()
        collector = None if self._old is None else self.context.replicas[WEIGHTS].weights.read_value()
        waiting, self._waiting = self._waiting, None
        if waiting and learners == "overlap":
            scalars = self._update(Peers(), *waiting, learning_rate)

        if learners == "all" or peers.count == 1:
            scalars = self._update(peers, samples, collector, envs, steps, steps_before, learning_rate)
        elif parts := peers.gather(samples):
            samples = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(samples)}
            if learners == "overlap":
                self._waiting = samples, collector, envs, steps, steps_before
            else:
                scalars = self._update(Peers(), samples, collector, envs, steps, steps_before, learning_rate)
        data_parallel.push_once(peers, self.context)
        return {"episodes": episodes, "scalars": scalars, "findings": self.actors.findings()}

    def _update(
        self,
        learners: Peers,
        samples: Arrays,
        collector: tf.Tensor | None,
        envs: list[int],
        steps: int,
        steps_before: int,
        learning_rate: float,
    ) -> dict[str, Any]:
        """Runs every epoch. Returns scalars by tag, most of them from the last minibatch."""
        if self._old is not None:
            self._old.assign(collector)
        config, scalars = self.config, {"train/learning_rate": learning_rate}
        rollout = data_parallel.statistics(learners, {"advantages": samples["advantages"], **moments.measured(samples)})
        _, mean, variance = rollout["advantages"]
        if rollout["returns"].variance > 0:
            scalars["train/explained_variance"] = 1 - variance / rollout["returns"].variance
        # The moments move first, so that saved weights have been trained with the moments saved beside them.
        self.follow_moments(rollout, steps_before)
        samples = {**samples, "advantages": (samples["advantages"] - float(mean)) / (math.sqrt(variance) + 1e-10)}

        rng = np.random.default_rng([config.seed, steps_before])
        batches = sequence_batches(rng, envs, steps, config.whole_steps, self._batch_size, config.epochs)
        rates = np.full(len(batches), learning_rate)
        if learners.count == 1:
            return scalars | self._loop.run(samples, batches, rates)
        return scalars | self._parallel_loop.run(learners, samples, [steps * n for n in envs], batches, rates)
