"""PPO's units of work: collect a rollout, and learn from all the rollouts of an iteration."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.nn.compiling import Compiler
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.optimizers import clip_by_norm
from tfdist.ppo import environment, moments
from tfdist.ppo.config import GymConfig
from tfdist.ppo.network import ActorCritic
from tfdist.rl.losses import clipped_surrogate, squared_error
from tfdist.rl.minibatches import MinibatchLoop
from tfdist.rl.returns import generalised_advantages, standardise
from tfdist.rl.rollouts import Actor, Rollout, collect

WEIGHTS, MOMENTS = "weights", "moments"
_LARGEST_CHUNK = 64


def shuffled_batches(rng: np.random.Generator, samples: int, batch_size: int, epochs: int) -> np.ndarray:
    """The rows [minibatches, batch_size] of `epochs` shuffled passes.

    Where the sizes do not divide, a minibatch runs on into the next pass. So all are full, and fit one XLA program.
    """
    passes = rng.permuted(np.tile(np.arange(samples), (epochs, 1)), axis=1)
    return np.resize(passes, (math.ceil(passes.size / batch_size), batch_size))


class GymWorker(Worker[GymConfig]):
    """Holds its share of the environments, and can do an iteration's update."""

    def __init__(self, config: GymConfig, context: WorkerContext) -> None:
        super().__init__(config, context)
        self._replicas = context.replicas
        self._network = ActorCritic(config)
        self._distribution = distribution = self._network.distribution
        compiler = Compiler(self._network, config.kernels)
        self._forward = compiler.predictor(self._network, lambda: moments.for_acting(self._arrays()))
        samples = config.num_envs * config.rollout_steps
        self._batch_size = min(config.batch_size, samples)
        example = {
            "observations": np.zeros((1, *config.observation_shape), self._network.observations.dtype.as_numpy_dtype),
            "actions": np.zeros((1, len(config.action_bounds)), distribution.dtype),
            "old_heads": np.zeros((1, distribution.width), np.float32),
            **dict.fromkeys(("advantages", "returns"), np.zeros(1, np.float32)),
        }
        chunk = min(_LARGEST_CHUNK, math.ceil(config.epochs * samples / self._batch_size))
        self._loop = MinibatchLoop(self._step, compiler, example, self._batch_size, chunk)

        self._actors: list[Actor] = []
        self._reserve(math.ceil(config.num_envs / context.count))

    def collect(self, envs: int, steps: int) -> dict[str, Any]:
        """Steps that many of this worker's environments. Its share changes as other workers come and go."""
        self._forward.refresh()
        self._reserve(envs)
        rollout = collect(self._actors[:envs], self._policy, steps)
        return {"samples": self._samples(rollout), "episodes": [list(episode) for episode in rollout.episodes]}

    def update(self, samples: Arrays, steps_before: int, learning_rate: float) -> dict[str, Any]:
        """Runs every epoch. Returns scalars by tag, most of them from the last minibatch."""
        config, scalars = self.config, {"train/learning_rate": learning_rate}
        if (spread := samples["returns"].var()) > 0:
            scalars["train/explained_variance"] = 1 - samples["advantages"].var() / spread
        if replica := self._replicas.get(MOMENTS):
            # The moments move first, so that saved weights have been trained with the moments saved beside them.
            replica.assign(moments.merged(replica.arrays(), steps_before, samples))
        samples = {**samples, "advantages": standardise(samples["advantages"])}
        rng = np.random.default_rng([config.seed, steps_before])
        batches = shuffled_batches(rng, len(samples["actions"]), self._batch_size, config.epochs)
        return scalars | self._loop.run(samples, batches, np.full(len(batches), learning_rate))

    def collect_and_update(self, envs: int, steps: int, **schedule: Any) -> dict[str, Any]:
        """A whole iteration, for a worker that is alone: the samples need no trip to the chief."""
        rollout = self.collect(envs, steps)
        return {"episodes": rollout["episodes"], "scalars": self.update(rollout["samples"], **schedule)}

    def _reserve(self, envs: int) -> None:
        while len(self._actors) < envs:
            env = self.context.closing(environment.make_environment(self.config))
            self._actors.append(Actor(env, int(self.context.rng.integers(2**31))))

    def _policy(self, observations: np.ndarray) -> tuple[np.ndarray, Arrays]:
        heads, values = self._forward(observations)
        actions = self._distribution.choose(heads, self.context.rng)
        return self._distribution.for_env(actions), {"old_heads": heads, "actions": actions, "values": values}

    def _samples(self, rollout: Rollout) -> Arrays:
        config, values, ends = self.config, rollout.extras["values"], rollout.terminated | rollout.truncated
        # After a real ending nothing follows. After a time limit the task would have gone on from its last observation.
        next_values = np.where(ends, 0, [*values[1:], self._forward(rollout.observations[-1])[1]])
        if finals := rollout.final_observations:
            next_values[rollout.truncated] = self._forward(np.stack(list(finals.values())))[1]
        advantages = generalised_advantages(rollout.rewards, values, next_values, config.gamma, config.gae_lambda, ends)
        samples = {
            "observations": rollout.observations[:-1],
            "old_heads": rollout.extras["old_heads"],
            "actions": rollout.extras["actions"],
            "advantages": advantages.astype(np.float32),
            "returns": (advantages + values).astype(np.float32),
        }
        return {name: array.reshape(-1, *array.shape[2:]) for name, array in samples.items()}

    def _arrays(self) -> Arrays:
        return {name: array for replica in self._replicas.values() for name, array in replica.snapshot().items()}

    def _step(self, batch: Params, rate: tf.Tensor) -> Params:
        config, replica = self.config, self._replicas[WEIGHTS]
        trained = replica.params()
        params = {**trained, **(self._replicas[MOMENTS].params() if MOMENTS in self._replicas else {})}
        _, std = moments.mean_and_std(params, moments.RETURNS)
        old_log_probs = self._distribution.log_prob(batch["old_heads"], batch["actions"])
        with tf.GradientTape() as tape:
            tape.watch(trained)
            head, values = self._network(params, batch["observations"])
            log_probs = self._distribution.log_prob(head, batch["actions"])
            clip = tf.reduce_mean(clipped_surrogate(log_probs, old_log_probs, batch["advantages"], config.clip_range))
            value = tf.reduce_mean(squared_error(values / std, batch["returns"] / std))
            entropy = tf.reduce_mean(self._distribution.entropy(head))
            total = clip + config.value_weight * value - config.entropy_weight * entropy
        gradient, norm = clip_by_norm(replica.layout.pack(tape.gradient(total, trained)), config.max_grad_norm)
        replica.apply(gradient, rate)
        log_ratio = log_probs - old_log_probs
        change = tf.exp(log_ratio) - 1
        return {
            "loss/clip": clip,
            "loss/value": value,
            "policy/entropy": entropy,
            "policy/approx_kl": tf.reduce_mean(change - log_ratio),
            "policy/clip_fraction": tf.reduce_mean(tf.cast(tf.abs(change) > config.clip_range, tf.float32)),
            "train/gradient_norm": norm,
        }
