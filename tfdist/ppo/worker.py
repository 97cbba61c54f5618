"""PPO's unit of work, which every worker runs at once: collect a rollout, and learn from all the rollouts."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster.peers import Peers
from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.nn.compiling import Compiler
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.optimizers import clip_by_norm
from tfdist.ppo import environment, moments
from tfdist.ppo.config import GymConfig
from tfdist.ppo.network import ActorCritic
from tfdist.rl import data_parallel
from tfdist.rl.losses import clipped_surrogate, squared_error
from tfdist.rl.minibatches import MinibatchLoop
from tfdist.rl.returns import generalised_advantages
from tfdist.rl.rollouts import Actor, Episode, Rollout, collect

WEIGHTS, MOMENTS = "weights", "moments"
_LARGEST_CHUNK = 64


class GymWorker(Worker[GymConfig]):
    """Holds its share of the environments, and does an iteration's update or its part of it."""

    def __init__(self, config: GymConfig, context: WorkerContext) -> None:
        super().__init__(config, context)
        self._replicas = context.replicas
        self._network = ActorCritic(config)
        self._distribution = distribution = self._network.distribution
        compiler = Compiler(self._network, config.kernels)
        self._forward = compiler.predictor(self._network, lambda: moments.for_acting(self._arrays()))
        samples = config.num_envs * config.rollout_steps
        self._batch_size = min(config.batch_size, samples)
        self._example = example = {
            "observations": np.zeros((1, *config.observation_shape), self._network.observations.dtype.as_numpy_dtype),
            "actions": np.zeros((1, len(config.action_bounds)), distribution.dtype),
            "old_heads": np.zeros((1, distribution.width), np.float32),
            **dict.fromkeys(("advantages", "returns"), np.zeros(1, np.float32)),
        }
        chunk = min(_LARGEST_CHUNK, math.ceil(config.epochs * samples / self._batch_size))
        self._loop = MinibatchLoop(self._step, compiler, example, self._batch_size, chunk, warm_up=context.index == 0)
        self._parallel_loop = context.closing(
            data_parallel.ParallelLoop(self._differentiate, self._apply, compiler, example)
        )

        self._waiting: tuple[Arrays, list[int], int] | None = None  # With overlap: a rollout not yet learnt from.
        self._actors: list[Actor] = []
        self._reserve(math.ceil(config.num_envs / context.count))

    def sharing_pays(self, workers: int) -> bool:
        """Whether that many workers are quicker learning together."""
        return data_parallel.pays(self._network, self._batch_size, workers)

    def iterate(self, peers: Peers, learners: str, steps: int, steps_before: int, learning_rate: float) -> Any:
        """Collects this worker's share of the rollout, and learns if it is among the `learners`."""
        idle = 1 if learners == "overlap" else 0
        envs = [0] * idle + [len(share) for share in np.array_split(range(self.config.num_envs), peers.count - idle)]
        sizes = [steps * share for share in envs]
        samples, scalars = {name: array[:0] for name, array in self._example.items()}, {}
        episodes: list[Episode] = []
        if envs[peers.rank]:
            samples, episodes = self.collect(envs[peers.rank], steps)
        self._forward.refresh()
        waiting, self._waiting = self._waiting, None
        if waiting and learners == "overlap":
            scalars = self._update(Peers(), *waiting, learning_rate)

        if learners == "all" or peers.count == 1:
            scalars = self._update(peers, samples, sizes, steps_before, learning_rate)
        elif parts := peers.gather(samples):
            samples = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(samples)}
            if learners == "overlap":
                self._waiting = samples, sizes, steps_before
            else:
                scalars = self._update(Peers(), samples, sizes, steps_before, learning_rate)
        if peers.rank > 0:  # All that learnt have taken the same steps, and the ps must add them once.
            for replica in self._replicas.values():
                replica.push_nothing()
        return {"episodes": episodes, "scalars": scalars}

    def collect(self, envs: int, steps: int) -> tuple[dict[str, np.ndarray], list[Episode]]:
        """Steps that many of this worker's environments. Its share changes as other workers come and go."""
        self._forward.refresh()
        self._reserve(envs)
        rollout = collect(self._actors[:envs], self._policy, steps)
        return self._samples(rollout), rollout.episodes

    def _update(
        self, learners: Peers, samples: Arrays, sizes: list[int], steps_before: int, learning_rate: float
    ) -> dict[str, Any]:
        """Runs every epoch. Returns scalars by tag, most of them from the last minibatch."""
        config, scalars = self.config, {"train/learning_rate": learning_rate}
        measured = {name: samples[name] for name in ("advantages", "returns")}
        if not config.images:
            measured["observations"] = samples["observations"].reshape(-1, math.prod(config.observation_shape))
        rollout = data_parallel.statistics(learners, measured)
        _, mean, variance = rollout["advantages"]
        if rollout["returns"].variance > 0:
            scalars["train/explained_variance"] = 1 - variance / rollout["returns"].variance
        if replica := self._replicas.get(MOMENTS):
            # The moments move first, so that saved weights have been trained with the moments saved beside them.
            replica.assign(moments.merged(replica.arrays(), steps_before, rollout))
        samples = {**samples, "advantages": (samples["advantages"] - float(mean)) / (math.sqrt(variance) + 1e-10)}

        rng = np.random.default_rng([config.seed, steps_before])
        batches = data_parallel.shuffled_batches(rng, sizes, self._batch_size, config.epochs)
        rates = np.full(len(batches), learning_rate)
        if learners.count == 1:
            return scalars | self._loop.run(samples, batches, rates)
        return scalars | self._parallel_loop.run(learners, samples, sizes, batches, rates)

    def _reserve(self, envs: int) -> None:
        while len(self._actors) < envs:
            env = self.context.closing(environment.make_environment(self.config))
            self._actors.append(Actor(env, int(self.context.rng.integers(2**31))))

    def _policy(self, observations: np.ndarray) -> tuple[np.ndarray, Arrays]:
        heads, values = self._forward(observations)
        actions = self._distribution.choose(heads, self.context.rng)
        return self._distribution.for_env(actions), {"old_heads": heads, "actions": actions, "values": values}

    def _samples(self, rollout: Rollout) -> dict[str, np.ndarray]:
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
        return self._apply(self._differentiate(batch), rate)

    def _differentiate(self, batch: Params) -> tuple[Params, Params]:
        """The gradients and the report, which are all means over the batch."""
        config, trained = self.config, self._replicas[WEIGHTS].params()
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
        log_ratio = log_probs - old_log_probs
        change = tf.exp(log_ratio) - 1
        return tape.gradient(total, trained), {
            "loss/clip": clip,
            "loss/value": value,
            "policy/entropy": entropy,
            "policy/approx_kl": tf.reduce_mean(change - log_ratio),
            "policy/clip_fraction": tf.reduce_mean(tf.cast(tf.abs(change) > config.clip_range, tf.float32)),
        }

    def _apply(self, means: tuple[Params, Params], rate: tf.Tensor) -> Params:
        replica, (gradients, report) = self._replicas[WEIGHTS], means
        gradient, norm = clip_by_norm(replica.layout.pack(gradients), self.config.max_grad_norm)
        replica.apply(gradient, rate)
        return {**report, "train/gradient_norm": norm}
