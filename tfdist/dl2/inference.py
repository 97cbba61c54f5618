"""A DL2 checkpoint outside training."""

from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.dl2 import checkpoints
from tfdist.dl2.checkpoints import step_in_name
from tfdist.dl2.config import POLICY, VALUE, DL2ModelConfig
from tfdist.dl2.decisions.actor import run_policy
from tfdist.dl2.network import network_of
from tfdist.dl2.simulator.settings import SIZE_FLAGS
from tfdist.dl2.simulator.simulation import mean_figures
from tfdist.dl2.simulator.traces import generate_traces
from tfdist.errors import UserError
from tfdist.nn.layout import Params
from tfdist.rl import evaluation
from tfdist.rl.model import Model, PredictSignature, Trial
from tfdist.settings import Sources


class DL2Model(Model[DL2ModelConfig]):
    """A policy, a critic, or both."""

    system = "dl2"
    config_class = DL2ModelConfig

    def __init__(self, checkpoint: Checkpoint, config: DL2ModelConfig) -> None:
        super().__init__(checkpoint, config)
        scopes = [scope for scope in (POLICY, VALUE) if checkpoints.holds(checkpoint, scope)]
        self._networks = {scope: network_of(self.config, scope) for scope in scopes}
        blank = {name: zeros for network in self._networks.values() for name, zeros in network.blank_weights().items()}
        self._weights = checkpoints.using(checkpoint, scopes).take(blank)

    @classmethod
    def derive(cls, config: DL2ModelConfig, checkpoint: Checkpoint, sources: Sources[DL2ModelConfig]) -> DL2ModelConfig:
        config = sources.fill(config.resolved(sources), when="sched_window_size", widens_window=False)
        if checkpoint.command:  # Imitation shuffles the columns to learn from them; a policy plays them in order.
            return config.replace(job_order_shuffle=False) if "job_order_shuffle" in config.sl_defaults else config
        config = checkpoints.adopt(config, checkpoint, sources)
        # A window of 20 tells that the original trained on its small cluster.
        if (
            config.sched_window_size == 20
            and (small := sources.fill(config, unless=SIZE_FLAGS, large_scale=False)) != config
        ):
            return checkpoints.adopt(small.resolved(sources), checkpoint, sources)
        return config

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoints.holds(checkpoint, POLICY) or checkpoints.holds(checkpoint, VALUE)

    def predict(self, states: npt.ArrayLike) -> dict[str, np.ndarray]:
        """For [N, rows, window] states, a policy's unmasked `probs` [N, actions] and a critic's `values` [N, 1]."""
        states = np.asarray(states, np.float32)
        if states.shape[1:] != self.config.state_shape:
            rows, columns = self.config.state_shape
            raise UserError(
                f"states have the shape {list(states.shape)}, and this network takes [N, {rows}, {columns}]"
            )
        return {name: tensor.numpy() for name, tensor in self._outputs(self._weights, tf.constant(states)).items()}

    def describe(self) -> dict[str, Any]:
        config = self.config
        variants = ("bidding", "nn_shortcut_conn", "job_central_representation", "attribute_central_representation")
        facts = {
            "networks": ", ".join(self._networks),
            "variant": next((name for name in variants if getattr(config, name)), "dense"),
            "state": list(config.state_shape),
            "inputs": ",".join(config.inputs),
            "actions": config.num_actions,
            "hidden_layers": [config.hidden_units] * config.num_fcn_layers,
            "parameters": sum(array.size for array in self._weights.values()),
        }
        step = step_in_name(self.checkpoint)
        return facts if step is None else facts | {"step": step}

    def evaluate(self, trial: Trial) -> dict[str, Any]:
        """An episode is a generated trace, and its return the mean reward of a slot: the sum is the number of jobs."""
        if trial.record or trial.difficulty is not None:
            raise UserError("DL2 has no --video or --difficulty. tfdist dl2_compare --plot draws its work.")
        if POLICY not in self._networks:
            raise UserError(f"{self.checkpoint.path} is a critic, which cannot schedule. Name a policy's checkpoint.")
        traces = generate_traces(self.config, trial.seed, trial.episodes or 10)
        settings = self.config.replace(max_ts_len=trial.max_steps or self.config.max_ts_len)
        if settings.bidding and settings.widens_window:
            settings = settings.replace(sched_window_size=checkpoints.widest_window(traces))
        outcomes = run_policy(settings, self._weights, traces, trial.seed)  # A trace that does not end is an error.
        rows = [(outcome.reward, len(outcome.slots), False) for outcome in outcomes]
        return evaluation.summarise(rows, "tfdist/ClusterScheduling-v0", **mean_figures(outcomes))

    def serving(self) -> PredictSignature:
        return PredictSignature(
            self._outputs, {"states": tf.TensorSpec([None, *self.config.state_shape])}, self._weights
        )

    def _outputs(self, weights: Params, states: tf.Tensor) -> Params:
        outputs = {}
        if POLICY in self._networks:
            outputs["probs"] = tf.nn.softmax(self._networks[POLICY].logits(weights, states))
        if VALUE in self._networks:
            outputs["values"] = self._networks[VALUE].values(weights, states)[:, None]
        return outputs
