"""`tfdist async_q`."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from tfdist.async_q import environment
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.legacy import checkpoints, directories
from tfdist.async_q.legacy.play import play_mode
from tfdist.async_q.legacy.report import ReportHook, Statistics, StepRateHook
from tfdist.async_q.network import QNetwork, as_target
from tfdist.async_q.worker import ONLINE, TARGET, AsyncQWorker
from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.console import say
from tfdist.envs.wrappers import describe_reading
from tfdist.nn.layout import Arrays
from tfdist.nn.optimizers import RMSProp
from tfdist.rl import episodes
from tfdist.training import restoring
from tfdist.training.budget import StepBudget
from tfdist.training.hooks import Hook, passed
from tfdist.training.launch import train
from tfdist.training.saving import CheckpointSaverHook
from tfdist.training.session import Session
from tfdist.training.system import Report, System


def main(config: AsyncQConfig) -> None:
    """Trains, or with `--is_train=False` plays."""
    if not config.is_train:
        play_mode(config)
        return
    if config.job_name != "ps":
        if config.run_dir:
            config = config.replace(run_dir=str(directories.locate(config)))
        # One that cannot work is refused before it has a folder and a cluster.
        environment.make_environment(restoring.preview(AsyncQ, config), training=False).close()
    train(AsyncQ, config)


class TargetCopyHook(Hook):
    """Copies the online network to the target network. Only the chief does, so a joining worker changes nothing."""

    def after_run(self, session: Session, report: Report) -> None:
        if passed(session.step - report.steps, session.step, session.config.target_q_update_step):
            session.assign(TARGET, as_target(session.read(ONLINE)))


class AsyncQ(System[AsyncQConfig]):
    """Each worker pulls both networks, learns from its own actors and pushes its change, with no lock or barrier."""

    name = "async_q"
    config_class = AsyncQConfig
    worker_class = AsyncQWorker
    step_rate_tag = "step/sec"

    def __init__(self, config: AsyncQConfig) -> None:
        super().__init__(config)
        self._budget = StepBudget()

    @classmethod
    def configure(cls, config: AsyncQConfig, checkpoint: Checkpoint | None) -> AsyncQConfig:
        if checkpoint is not None:
            config = checkpoints.fit_to_checkpoint(config, checkpoint)
        with environment.make_environment(config, training=False) as env:
            config = environment.fit_to_environment(config, env)
            if checkpoint is None:
                config = environment.with_suitable_defaults(config, env)
            say(describe_reading(env, config.state_shape))
        return config

    @classmethod
    def groups(cls, config: AsyncQConfig) -> Sequence[Group]:
        online = QNetwork.of(config).initial_weights(config.seed)
        optimizer = RMSProp(config.decay, config.momentum, config.epsilon)
        slot_name = "tfdist/optimizer/{variable}/{slot}"
        return [
            Group(ONLINE, online, optimizer, apply_on_ps=config.exchange_period == 1, slot_name=slot_name),
            Group(TARGET, as_target(online)),
        ]

    def restore(self, checkpoint: Checkpoint, resuming: bool) -> Checkpoint:
        if checkpoint.command is not None:
            return checkpoint
        step = checkpoints.global_step(checkpoint)
        arrays = {**checkpoint.arrays, **as_target(checkpoint.arrays)}
        return checkpoint.replace(arrays=arrays, step=step, env_steps=step)

    def checkpoint_arrays(self, session: Session, arrays: Arrays) -> Arrays:
        return {**arrays, checkpoints.STEP: np.array(min(session.step, np.iinfo(np.int32).max), np.int32)}

    @property
    def last_step(self) -> int:
        return self.config.max_step

    def hooks(self) -> Sequence[Hook]:
        saver = CheckpointSaverHook(save_secs=self.config.save_secs, max_to_keep=self.config.max_to_keep)
        return [ReportHook(), TargetCopyHook(), StepRateHook(), saver]

    def step(self, session: Session) -> Report:
        config = self.config

        def submit(first: int, steps: int) -> Future[Any]:
            updates = math.ceil(steps / config.train_frequency)
            return session.submit("learn", reads=[TARGET], trains=[ONLINE], step=first, updates=updates)

        result = self._budget.stream(session, submit, config.exchange_period * config.train_frequency, config.max_step)
        unit = Statistics(**result["statistics"])
        scalars = episodes.record(session.state, result["episodes"], recent=unit.returns)
        return Report(unit.steps, unit.steps, scalars, episodes.progress(session.state), unit)

    def evaluation_command(self, run_dir: str) -> str:
        return f"tfdist evaluate {run_dir}"
