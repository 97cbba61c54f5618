"""From the user's workloads to episodes for training and for validation."""

import dataclasses
import math

import numpy as np

from tfdist.console import log
from tfdist.errors import UserError
from tfdist.scheduler.config import SchedulerConfig
from tfdist.scheduler.simulator.simulation import too_slow_by_rounds
from tfdist.scheduler.workloads.sources import load_workloads
from tfdist.scheduler.workloads.workload import Workload

# This is mixed into the seed, so that `dl2_compare` and `evaluate` never generate a workload that was trained on.
_TRAINING_WORKLOADS = 0x7EA1
_GENERATED = 100
_MAX_VALIDATION = 32


def load_episodes(config: SchedulerConfig) -> tuple[list[Workload], list[Workload]]:
    """The episodes to train on, and those that only validate. The latter are evenly spread, whatever the seed."""
    workloads = load_workloads(config, [config.seed, _TRAINING_WORKLOADS], _GENERATED)
    episodes = [part for workload in workloads for part in _cut(workload, config.episode_jobs)]
    if refusal := too_slow_by_rounds(config, episodes):
        raise UserError(f"cannot train on {config.workload}: {refusal}")
    count = min(math.ceil(config.val_share * len(episodes)), _MAX_VALIDATION)
    if len(episodes) == 1:
        log.warning("there is one episode, so nothing is held out. Add workloads, or lower --episode_jobs.")
        return episodes, episodes[:count]
    held_out = [(2 * number + 1) * len(episodes) // (2 * count) for number in range(count)]
    log.info(f"Training on {len(episodes) - count:,} episodes, and validating on {count} others.")
    return [each for i, each in enumerate(episodes) if i not in held_out], [episodes[i] for i in held_out]


def _cut(workload: Workload, most_jobs: int) -> list[Workload]:
    """Runs of consecutive jobs, about equally many in each."""
    parts = []
    for rows in np.array_split(np.arange(len(workload)), math.ceil(len(workload) / most_jobs)):
        columns = ("ids", "submit_times", "gpus", "models", "lengths")
        jobs = {column: getattr(workload, column)[rows[0] : rows[-1] + 1] for column in columns}
        parts.append(dataclasses.replace(workload, **jobs))
    return parts
