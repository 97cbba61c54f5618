"""What a Thought-SC2 worker does in both games: run the policy, and update it on shares of the samples."""

import abc
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.nn.compiler import Compiler
from tfdist.nn.layout import Arrays, Params
from tfdist.rl.distributions import log_prob
from tfdist.rl.minibatches import MinibatchLoop
from tfdist.thought_sc2 import input_scale, losses
from tfdist.thought_sc2.config import AgentConfig
from tfdist.thought_sc2.legacy.console import show_decisions
from tfdist.thought_sc2.network import MASKS, make_network, old_name
from tfdist.thought_sc2.playing import Series
from tfdist.thought_sc2.samples import Played, make_share

C = TypeVar("C", bound=AgentConfig)

TRAINED, FIXED, OLD = "policy", "fixed", "old_policy"


def minibatch_steps(samples: int, config: AgentConfig) -> int:
    """How many steps an update takes on a share of this size."""
    return config.epochs * (samples // min(samples, config.batch_size) + 1)


def drawn_rows(job: dict[str, Any], config: AgentConfig) -> np.ndarray:
    """A job's minibatches [steps, rows], drawn with replacement from its share."""
    shape = (len(job["rates"]), min(job["size"], config.batch_size))
    return np.random.default_rng(job["seed"]).integers(job["size"], size=shape)


def can_rotate(jobs: list[dict[str, Any]], config: AgentConfig) -> bool:
    """A loop takes minibatches of one size, from one copy of all its samples, for which minimaps are too large."""
    return len(jobs) == 1 or (min(job["size"] for job in jobs) >= config.batch_size and not config.add_image)


def rotation(jobs: list[dict[str, Any]]) -> np.ndarray:
    """An order of all the jobs' steps, laid end to end, in which each job takes one in turn."""
    return np.argsort(np.concatenate([np.arange(len(job["rates"])) for job in jobs]), kind="stable")


class AgentWorker(Worker[C], abc.ABC):
    """A subclass says where the games are played."""

    def __init__(self, config: C, context: WorkerContext, masked: bool = False) -> None:
        """`masked` says that the samples have masks."""
        super().__init__(config, context)
        self._replicas = context.replicas
        self._network = make_network(config)
        self._compiler = compiler = Compiler(self._network, config.kernels)
        self._act = compiler.function(self._forward).get_concrete_function(*self._network.inputs.values())
        example = {name: np.zeros([1, *spec.shape[1:]], np.float32) for name, spec in self._network.inputs.items()}
        example |= dict.fromkeys(("old_log_probs", "advantages", "returns"), np.zeros(1, np.float32))
        if masked:
            example[MASKS] = np.ones((1, config.base_actions + config.act_space_add), bool)
        self._example = {**example, "actions": np.zeros(1, np.int32)}
        self._loop = MinibatchLoop(self._step, compiler, self._example, config.batch_size, warm_up=self._learns_alone())

    def _learns_alone(self) -> bool:
        """Whether this worker expects to be given `update`."""
        return True

    @abc.abstractmethod
    def _play(self, series: list[Series], difficulty: int) -> list[Played]: ...

    def collect(self, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """Plays each share's `games` from its `seed`."""
        played = self._play([Series(**share) for share in shares], difficulty)
        if self.config.debug_mode or self.config.show_details:
            for games in played:
                show_decisions(games)
        return [make_share(games, self.config) for games in played]

    def predict(self, inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities and values for raw inputs, with the moving statistics. Each batch size compiles."""
        inputs = input_scale.scaled(inputs, self.config.scale_inputs)
        probs, values = self._act(*(tf.constant(inputs[name], tf.float32) for name in self._network.inputs))
        return probs.numpy(), values.numpy()

    def update(self, jobs: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        """Takes `len(rates)` steps on each job's `samples`. Returns the last losses.

        The jobs take their steps in rotation, which is what the original's workers did at once, without the staleness.
        """
        if not can_rotate(jobs, self.config):
            return [self.update([job]) for job in jobs][-1]
        firsts = np.cumsum([0, *(job["size"] for job in jobs)])
        rows = [first + drawn_rows(job, self.config) for job, first in zip(jobs, firsts, strict=False)]
        samples = {name: np.concatenate([job["samples"][name] for job in jobs]) for name in jobs[0]["samples"]}
        rates = np.concatenate([job["rates"] for job in jobs])
        return self._loop.run(
            input_scale.scaled(samples, self.config.scale_inputs), np.concatenate(rows)[rotation(jobs)], rates
        )

    def _fixed(self) -> Params:
        return self._replicas[FIXED].params() if FIXED in self._replicas else {}

    def _forward(self, *inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        params = {**self._replicas[TRAINED].params(), **self._fixed()}
        return self._network(params, dict(zip(self._network.inputs, inputs, strict=True)))

    def _step(self, batch: Params, rate: tf.Tensor) -> Params:
        return self._apply(self._differentiate(batch), rate)

    def _differentiate(self, batch: Params) -> tuple[Params, tf.Tensor, Params]:
        """The losses, their gradient, and batch norm's new statistics."""
        config, policy = self.config, self._replicas[TRAINED]
        trained, fixed = policy.params(), self._fixed()
        if config.use_bn or config.add_image:
            # The old policy normalises by this minibatch too, so what it said while playing no longer holds.
            twins = self._replicas[OLD].params()
            old = {name: twins[old_name(name)] for name in (*trained, *fixed)}
            old_probs, _ = self._network(old, batch, updates={})
            batch = {**batch, "old_log_probs": log_prob(old_probs, batch["actions"])}
        updates: dict[str, tf.Tensor] = {}
        with tf.GradientTape() as tape:
            tape.watch(trained)
            probs, values = self._network({**trained, **fixed}, batch, updates)
            terms = losses.loss_terms(probs, values, batch, config.clip_range, config.corrected)
            terms["total"] = losses.total(terms, config.value_weight, config.entropy_weight)
        return terms, policy.layout.pack(tape.gradient(terms["total"], trained)), updates

    def _apply(self, differentiated: tuple[Params, tf.Tensor, Params], rate: tf.Tensor) -> Params:
        terms, gradient, updates = differentiated
        self._replicas[TRAINED].apply(gradient, rate)
        if updates:
            self._replicas[FIXED].assign({**self._fixed(), **updates})
        return {**terms, "gradient": gradient} if self.config.gradient_histograms else terms
