"""Sample Factory's PPO with the settings of `tfdist ppo`.

    PYTHONPATH=. PATH/bin/python benchmarks/ppo_sample_factory.py --preset=cartpole --max_seconds=10

Other flags are those of `tfdist ppo`. That Python needs sample-factory, which takes NumPy 1 and Gymnasium 0.29 and so
cannot share a virtualenv with tfdist. Prints one JSON line.
"""

import argparse
import contextlib
import importlib.metadata
import json
import logging
import statistics
import tempfile
import time
from typing import Any

import gymnasium
from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.algo.utils.misc import ExperimentStatus
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner
from sample_factory.utils.utils import log

from tfdist.ppo.config import PPOConfig
from tfdist.settings import arguments

WARM_UP_ITERATIONS = 2

log.setLevel(logging.WARNING)  # Here, so that the processes which it spawns are quiet too.


class Clock(AlgoObserver):
    """Times the iterations after the warm-up, and ends the run after `seconds` of them."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self.marks: list[tuple[int, float]] = []

    def on_training_step(self, runner: Runner, training_iteration_since_resume: int) -> None:
        if training_iteration_since_resume >= WARM_UP_ITERATIONS and runner.env_steps:
            self.marks.append((runner.env_steps[0], time.perf_counter()))
            if self._seconds is not None and self.marks[-1][1] - self.marks[0][1] >= self._seconds:
                runner.cfg.train_for_env_steps = 0


def make_env(name: str, *_: Any, **__: Any) -> gymnasium.Env:
    """Sample Factory's form of `gymnasium.make`."""
    return gymnasium.make(name)


def flags_for(config: PPOConfig, asynchronous: bool) -> list[str]:
    """Its names for our settings. Its value clipping is put out of reach, and its flags offer no linear annealing."""
    settings = {
        "env": config.env_name,
        "seed": config.seed,
        "device": "cpu",
        "async_rl": asynchronous,
        "serial_mode": not asynchronous,
        "batched_sampling": False,
        "num_workers": 1,
        "worker_num_splits": 2 if asynchronous else 1,
        "num_envs_per_worker": config.num_envs,
        "set_workers_cpu_affinity": False,
        "decorrelate_envs_on_one_worker": False,
        "train_for_env_steps": config.total_steps,
        "rollout": config.rollout_steps,
        "batch_size": config.batch_size,
        "num_batches_per_epoch": config.num_envs * config.rollout_steps // config.batch_size,
        "num_epochs": config.epochs,
        "use_rnn": False,
        "nonlinearity": "tanh",
        "actor_critic_share_weights": False,
        "adaptive_stddev": False,
        "normalize_input": config.normalize_observations,
        "normalize_returns": config.normalize_returns,
        "value_bootstrap": True,
        "learning_rate": config.learning_rate,
        "adam_eps": config.adam_epsilon,
        "max_grad_norm": config.max_grad_norm,
        "gamma": config.gamma,
        "gae_lambda": config.gae_lambda,
        "ppo_clip_ratio": config.clip_range,
        "ppo_clip_value": 1e9,
        "value_loss_coeff": config.value_weight,
        "exploration_loss_coeff": config.entropy_weight,
    }
    layers = ["--encoder_mlp_layers", *map(str, config.hidden_sizes)]
    return [*(f"--{name}={value}" for name, value in settings.items()), *layers]


def main() -> None:
    """Trains in a temporary folder."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--asynchronous", action="store_true", help="sample and learn in processes of their own")
    options, flags = parser.parse_known_args()
    config = arguments.parse(PPOConfig, flags, "ppo").settings
    register_env(config.env_name, make_env)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        argv = flags_for(config, options.asynchronous)
        _, runner = make_runner(parse_full_cfg(parse_sf_args(argv)[0], argv))
        runner.register_observer(clock := Clock(config.max_seconds))
        if runner.init() != ExperimentStatus.SUCCESS or runner.run() != ExperimentStatus.SUCCESS:
            raise SystemExit("Sample Factory failed")
    (first, began), (last, ended) = clock.marks[0], clock.marks[-1]
    figures = {
        "peer": f"Sample Factory {importlib.metadata.version('sample-factory')}",
        "steps": last,
        "rate": round((last - first) / (ended - began)),
        "recent_return": round(statistics.fmean(runner.policy_avg_stats["reward"][0]), 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
