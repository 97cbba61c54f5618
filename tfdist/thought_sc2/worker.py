"""What a Thought-SC2 worker does in both games: run the policy, and update it with PPO's loss."""

import abc
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.nn.compiler import Compiler
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.ops import batch_moments, require_rank
from tfdist.nn.torso import SideEffects
from tfdist.process import stopwatch
from tfdist.rl.distributions import entropy, log_prob
from tfdist.rl.learner import Learner
from tfdist.rl.losses import clipped_surrogate, squared_error
from tfdist.thought_sc2 import input_scale
from tfdist.thought_sc2.config import AgentConfig
from tfdist.thought_sc2.legacy import show_decisions
from tfdist.thought_sc2.network import MASKS, make_network, old_name
from tfdist.thought_sc2.rollouts import Played, Series, make_shares

C = TypeVar("C", bound=AgentConfig)

TRAINED, FIXED, OLD = "policy", "fixed", "old_policy"


def ppo_loss(probs: tf.Tensor, values: tf.Tensor, batch: Params, config: AgentConfig) -> dict[str, tf.Tensor]:
    """The means of PPO's three terms over a minibatch, and the `total` that is minimised."""
    log_probs = log_prob(probs, batch["actions"])
    clip = tf.reduce_mean(clipped_surrogate(log_probs, batch["old_log_probs"], batch["advantages"], config.clip_range))
    value = value_loss(values, batch["returns"], config.corrected)
    mean_entropy = tf.reduce_mean(entropy(probs))
    total = clip + config.value_weight * value - config.entropy_weight * mean_entropy
    return {"clip": clip, "value": value, "entropy": mean_entropy, "total": total}


def value_loss(values: tf.Tensor, returns: tf.Tensor, corrected: bool) -> tf.Tensor:
    """The mean of (R_i - V_i)^2, or as the original has it, of (R_j - V_i)^2 over all pairs.

    The mean over pairs is the squared distance to the mean return plus the returns' variance, which costs N, not N^2.
    """
    require_rank(1, values=values, returns=returns)
    if corrected:
        return tf.reduce_mean(squared_error(values, returns))
    mean, variance, _ = batch_moments(returns, axes=[0])
    return tf.reduce_mean(tf.square(mean - values)) + variance


def minibatch_steps(samples: int, config: AgentConfig) -> int:
    """How many steps an update takes on a share of this size."""
    return config.epochs * (samples // min(samples, config.batch_size) + 1)


def drawn_rows(job: dict[str, Any], config: AgentConfig) -> np.ndarray:
    """A job's minibatches [steps, rows], drawn with replacement.

    A job is some steps on one share. It has the share's `samples` and `size`, a `seed`, and the steps' `rates`.
    """
    shape = (len(job["rates"]), min(job["size"], config.batch_size))
    return np.random.default_rng(job["seed"]).integers(job["size"], size=shape)


def can_rotate(jobs: list[dict[str, Any]], config: AgentConfig) -> bool:
    """Whether the jobs can take turns.

    That needs minibatches of one size, and a copy of all the samples in one array, for which minimaps are too large.
    """
    return len(jobs) == 1 or (min(job["size"] for job in jobs) >= config.batch_size and not config.add_image)


def rotation(jobs: list[dict[str, Any]]) -> np.ndarray:
    """An order of all the jobs' steps, laid end to end, in which each job takes one in turn."""
    return np.argsort(np.concatenate([np.arange(len(job["rates"])) for job in jobs]), kind="stable")


class AgentWorker(Worker[C], abc.ABC):
    """Plays games and learns from them. A subclass says where the games are played."""

    def __init__(self, config: C, context: WorkerContext, masked: bool = False) -> None:
        """With `masked`, each sample says which actions were allowed."""
        super().__init__(config, context)
        self._replicas = context.replicas
        self._network = make_network(config)
        compiler = Compiler(self._network, config.kernels)
        self._act = compiler.function(self._forward).get_concrete_function(*self._network.inputs.values())
        example = {name: np.zeros([1, *spec.shape[1:]], np.float32) for name, spec in self._network.inputs.items()}
        example |= dict.fromkeys(("old_log_probs", "advantages", "returns"), np.zeros(1, np.float32))
        self._mask_size = config.base_actions + config.act_space_add if masked else 0
        if masked:
            example[MASKS] = np.ones((1, self._mask_size), bool)
        self._learner = Learner(
            self._loss,
            compiler,
            self._replicas[TRAINED],
            self._replicas.get(FIXED),
            example={**example, "actions": np.zeros(1, np.int32)},
            batch_size=config.batch_size,
            report_gradient=config.gradient_histograms,
        )
        context.closing(self._learner)

    @abc.abstractmethod
    def _play(self, series: list[Series], difficulty: int) -> list[Played]:
        """All the games of the series, in order."""

    def collect(self, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """Plays each share's `games` from its `seed`."""
        with stopwatch.phase(stopwatch.SIMULATING):  # That includes the wait for games on other threads.
            config, batches = self.config, self._play([Series(**share) for share in shares], difficulty)
        if config.debug_mode or config.show_details:
            for played in batches:
                show_decisions(played)
        games, one_step = [share["games"] for share in shares], config.value_target == "one_step"
        return make_shares(batches, games, config.gamma, config.gae_lambda, one_step, self._mask_size)

    def predict(self, inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities and values for raw inputs, outside training. Each new size of batch is compiled."""
        inputs = input_scale.scaled(inputs, self.config.scale_inputs)
        probs, values = self._act(*(tf.constant(inputs[name], tf.float32) for name in self._network.inputs))
        return probs.numpy(), values.numpy()

    def update(self, jobs: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        """Takes `len(rates)` steps on each job's `samples`. Returns the last losses.

        The original's workers stepped on their shares at the same time. Taking turns mixes the shares in the same way,
        and no gradient is stale.
        """
        if not can_rotate(jobs, self.config):
            return [self.update([job]) for job in jobs][-1]
        firsts = np.cumsum([0, *(job["size"] for job in jobs)])
        rows = [first + drawn_rows(job, self.config) for job, first in zip(jobs, firsts, strict=False)]
        samples = {name: np.concatenate([job["samples"][name] for job in jobs]) for name in jobs[0]["samples"]}
        rates = np.concatenate([job["rates"] for job in jobs])
        indices = np.concatenate(rows)[rotation(jobs)]
        return self._learner.run(input_scale.scaled(samples, self.config.scale_inputs), indices, rates)

    def _forward(self, *inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        params = self._replicas[TRAINED].params() | (self._replicas[FIXED].params() if FIXED in self._replicas else {})
        return self._network(params, dict(zip(self._network.inputs, inputs, strict=True)))

    def _loss(self, params: Params, batch: Params, effects: SideEffects) -> tuple[tf.Tensor, Params]:
        config = self.config
        if config.use_bn or config.add_image:
            # In the original the old policy normalises by this minibatch too, which changes its probabilities.
            old = self._replicas[OLD].params()
            old_probs, _ = self._network({name: old[old_name(name)] for name in params}, batch, updates={})
            batch = {**batch, "old_log_probs": log_prob(old_probs, batch["actions"])}
        probs, values = self._network(params, batch, effects.updates)
        terms = ppo_loss(probs, values, batch, config)
        return terms["total"], terms
