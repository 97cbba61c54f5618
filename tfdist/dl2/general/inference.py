"""A policy for the general cluster outside training."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.console import log
from tfdist.dl2 import loading
from tfdist.dl2.compare_config import CompareConfig
from tfdist.dl2.config import DL2Config
from tfdist.dl2.general import acting
from tfdist.dl2.general.network import JobNetwork
from tfdist.envs.gpu_cluster.loading import load_workloads
from tfdist.envs.gpu_cluster.metrics import Outcome, summarise
from tfdist.envs.gpu_cluster.settings import LEARNED
from tfdist.envs.gpu_cluster.simulation import Scheduler, simulate, too_slow_by_rounds
from tfdist.envs.gpu_cluster.workload import Workload
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays, Params
from tfdist.rl import evaluation
from tfdist.rl.model import Model, Serving, Trial
from tfdist.settings.fields import shell_flags

_CLUSTER = ("nodes", "gpus_per_node", "round_seconds", "restart_seconds")


def scheduler_of(config: DL2Config, weights: Arrays) -> Scheduler:
    """The policy with these weights."""
    policy = acting.Policy(*(np.array(weights[name], np.float32) for name in JobNetwork(config).shapes))
    return functools.partial(acting.decide, policy)


def run_policy(config: DL2Config, weights: Arrays, workloads: Sequence[Workload]) -> list[Outcome]:
    """The policy on each workload."""
    return [simulate(config, workload, LEARNED, scheduler_of(config, weights)) for workload in workloads]


def load_scheduler(path: str, settings: CompareConfig) -> Scheduler:
    """The policy of `dl2_compare --checkpoint`."""
    checkpoint = loading.read(path, settings)
    loading.require_general(checkpoint)
    trained = DL2Config.from_dict(checkpoint.settings)
    scheduler = scheduler_of(trained, _weights_of(checkpoint, trained))
    log.info(f"Loaded {checkpoint.path}.")
    if others := {name: old for name, (old, _) in trained.differences(settings.as_dict()).items() if name in _CLUSTER}:
        log.warning(f"this policy was trained with {shell_flags(others)}.")
    _warn_if_seen(trained, settings.workload)
    return scheduler


class GeneralModel(Model[DL2Config]):
    """The network that bids for a job."""

    system = "dl2"
    config_class = DL2Config

    def __init__(self, checkpoint: Checkpoint, config: DL2Config) -> None:
        super().__init__(checkpoint, config.resolved())
        self._network = JobNetwork(self.config)
        self._weights = _weights_of(checkpoint, self.config)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return False  # The original has no such policy.

    def predict(self, features: npt.ArrayLike) -> dict[str, np.ndarray]:
        """For [jobs, features], each job's bid: its `weight`, `power` and `keep`."""
        features, names = np.asarray(features, np.float32), self._network.features
        if features.shape[1:] != (len(names),):
            raise UserError(f"features have the shape {list(features.shape)}, and this network takes [N, {len(names)}]")
        return self._run(features=features)

    def describe(self) -> dict[str, Any]:
        return {
            "variant": "general cluster, blind" if self.config.blind else "general cluster",
            "inputs": ",".join(self._network.features),
            "hidden_layers": [self.config.hidden_units],
            "parameters": self._network.size,
        }

    def evaluate(self, trial: Trial) -> dict[str, Any]:
        """An episode is a workload, its return minus the hours of all JCTs, and its length its rounds."""
        if trial.record or trial.env_name or trial.difficulty is not None or trial.max_steps:
            raise UserError(
                "DL2 has no --video, --env_name or --difficulty, and plays each --workload to its end. "
                "tfdist dl2_compare --plot draws its work."
            )
        config = self.config
        _warn_if_seen(DL2Config.from_dict(self.checkpoint.settings), config.workload)
        workloads = load_workloads(config, trial.seed, trial.episodes or 10)[: trial.episodes]
        if refusal := too_slow_by_rounds(config, workloads):
            raise UserError(refusal)
        outcomes = run_policy(config, self._weights, workloads)
        rows = [(-each.jobs["jct"].sum() / 3600, np.ptp(each.bin_edges) / config.round_seconds, 0) for each in outcomes]
        return evaluation.summarise(rows, "tfdist/GpuCluster-v0", **summarise(outcomes))

    def serving(self) -> Serving:
        return Serving(self._bids, {"features": tf.TensorSpec([None, len(self._network.features)])}, self._weights)

    def _bids(self, weights: Params, features: tf.Tensor) -> Params:
        weight, power, keep = tf.unstack(tf.exp(self._network.log_bids(weights, features)), axis=1)
        return {"weight": weight, "power": power, "keep": keep}


def _weights_of(checkpoint: Checkpoint, config: DL2Config) -> dict[str, np.ndarray]:
    return checkpoint.take(JobNetwork(config).blank_weights())


def _warn_if_seen(trained: DL2Config, workload: str | None) -> None:
    if trained.generates or not workload:
        return
    seen, played = (Path(path).expanduser().resolve() for path in (str(trained.workload), workload))
    if played.exists() and (seen.is_relative_to(played) or played.is_relative_to(seen)):
        log.warning(f"this policy was trained on {trained.workload}. Judge it on other jobs, with another --workload.")
