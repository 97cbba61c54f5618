"""What a Thought-SC2 worker does in both games: run the policy, and update it on shares of the samples."""

from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.nn.layout import Arrays, Params
from tfdist.rl import losses
from tfdist.rl.minibatches import MinibatchLoop
from tfdist.thought_sc2 import architecture, network, scaling
from tfdist.thought_sc2.config import AgentConfig

C = TypeVar("C", bound=AgentConfig)

TRAINED, FIXED, OLD = "policy", "fixed", "old_policy"


def loss_terms(outputs: network.Outputs, batch: Params, config: AgentConfig) -> dict[str, tf.Tensor]:
    """Thought-SC2's loss, as `total`, and its parts."""
    log_probs = losses.log_prob(outputs.probs, batch["actions"])
    clip = losses.clip_loss(log_probs, batch["old_log_probs"], batch["advantages"], config.clip_range)
    value = losses.value_loss(outputs.values, batch["returns"], config.corrected)
    entropy = losses.entropy(outputs.probs)
    total = clip + config.value_weight * value - config.entropy_weight * entropy
    return {"clip": clip, "value": value, "entropy": entropy, "total": total}


def minibatch_steps(samples: int, config: AgentConfig) -> int:
    """How many steps an update takes on a share of this size."""
    return config.epochs * (samples // min(samples, config.batch_size) + 1)


class AgentWorker(Worker[C]):
    """A subclass adds `collect(shares, ...)`, which plays games and returns `samples.Share`s."""

    def __init__(self, config: C, context: WorkerContext) -> None:
        super().__init__(config, context)
        self._replicas = context.replicas
        self._specs = specs = network.input_specs(config)
        heavy = config.add_image  # XLA's convolutions are slower on a CPU, and a chunk of images is large.
        act = tf.function(self._forward, autograph=False, jit_compile=not heavy)
        self._act = act.get_concrete_function(*specs.values())
        self._loop = MinibatchLoop(self._step, config.batch_size, chunk=1 if heavy else 64, jit_compile=not heavy)
        blank = {name: np.zeros([1, *spec.shape[1:]], np.float32) for name, spec in specs.items()}
        blank |= {name: np.zeros(1, np.float32) for name in ("old_log_probs", "advantages", "returns")}
        if not heavy:  # Compiles. The replicas are loaded afresh before every unit.
            self._loop.run(
                {**blank, "actions": np.zeros(1, np.int32)}, np.zeros((1, config.batch_size), int), np.zeros(1)
            )

    def predict(self, inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities and values for raw float32 inputs, with the moving statistics. Each batch size compiles."""
        inputs = scaling.scaled(inputs, self.config)
        probs, values = self._act(*(tf.constant(inputs[name]) for name in self._specs))
        return probs.numpy(), values.numpy()

    def update(self, jobs: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        """Takes `len(rates)` steps on each job's `samples`, drawn with replacement. Returns the last losses.

        The jobs take their steps in rotation, which is what the original's workers did at once, without the staleness.
        """
        size = self.config.batch_size
        counts = [len(job["samples"]["actions"]) for job in jobs]
        if len(jobs) > 1 and min(counts) < size:  # Minibatches of different sizes cannot share a loop.
            return [self.update([job]) for job in jobs][-1]
        rows = [
            first + np.random.default_rng(job["seed"]).integers(count, size=(len(job["rates"]), min(count, size)))
            for job, count, first in zip(jobs, counts, np.cumsum([0, *counts]), strict=False)
        ]
        rotation = np.argsort(np.concatenate([np.arange(len(steps)) for steps in rows]), kind="stable")
        samples = {name: np.concatenate([job["samples"][name] for job in jobs]) for name in jobs[0]["samples"]}
        rates = np.concatenate([job["rates"] for job in jobs])
        return self._loop.run(scaling.scaled(samples, self.config), np.concatenate(rows)[rotation], rates)

    def _fixed(self) -> Params:
        return self._replicas[FIXED].params() if FIXED in self._replicas else {}

    def _forward(self, *inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        params = {**self._replicas[TRAINED].params(), **self._fixed()}
        outputs = network.forward(params, dict(zip(self._specs, inputs, strict=True)), self.config)
        return outputs.probs, outputs.values

    def _step(self, batch: Params, rate: tf.Tensor) -> Params:
        config, policy = self.config, self._replicas[TRAINED]
        trained, fixed = policy.params(), self._fixed()
        if config.use_bn or config.add_image:
            # The old policy normalises by this minibatch too, so what it said while playing no longer holds.
            twins = self._replicas[OLD].params()
            old = {name: twins[architecture.old_name(name)] for name in (*trained, *fixed)}
            old_probs = network.forward(old, batch, config, training=True).probs
            batch = {**batch, "old_log_probs": losses.log_prob(old_probs, batch["actions"])}
        with tf.GradientTape() as tape:
            tape.watch(trained)
            outputs = network.forward({**trained, **fixed}, batch, config, training=True)
            terms = loss_terms(outputs, batch, config)
        gradient = policy.layout.pack(tape.gradient(terms["total"], trained))
        policy.apply(gradient, rate)
        if outputs.moved:
            self._replicas[FIXED].assign({**fixed, **outputs.moved})
        return {**terms, "gradient": gradient} if config.gradient_histograms else terms
