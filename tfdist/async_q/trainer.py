"""`tfdist async_q`: the chief's side of the Q family, which hands out work and copies the target network."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from tfdist.async_q import defaults, environment
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.inference import STEP, AsyncQModel, global_step
from tfdist.async_q.legacy import directories
from tfdist.async_q.legacy.console import ReportHook, StepRateHook, Tally, play_mode
from tfdist.async_q.network import BACKGROUND, as_target, make_network
from tfdist.async_q.worker import (
    ONLINE,
    TARGET,
    UNTRAINED,
    AsyncQWorker,
    exploration_at,
    learning_rate_at,
    measure_background,
)
from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.console import log
from tfdist.envs.preprocessing.wrapper import describe_reading
from tfdist.nn.layout import Arrays
from tfdist.nn.optimizers import Adam, Optimizer, RMSProp
from tfdist.rl import episodes
from tfdist.rl.system import GymnasiumSystem
from tfdist.settings import Sources
from tfdist.training.budget import StepBudget
from tfdist.training.hooks import Hook, passed
from tfdist.training.saving import CheckpointSaverHook
from tfdist.training.session import Session
from tfdist.training.system import Report
from tfdist.training.train import train

_MOSTLY_RANDOM = 0.5


def train_or_play(sources: Sources[AsyncQConfig], hooks: Sequence[Hook] = ()) -> None:
    """Runs the command. Its `--run_dir` may be any folder above one of the original's nested runs."""
    config = sources.resolve()
    if not config.is_train:
        play_mode(sources)
        return
    if config.run_dir and config.job_name != "ps":
        sources = sources.giving(run_dir=str(directories.locate(config)))
    train(AsyncQ, sources, hooks=hooks)


class TargetCopyHook(Hook):
    """Copies the online network to the target network. The chief does it, so the period is in global steps."""

    def after_run(self, session: Session, report: Report) -> None:
        config = session.config
        if config.has_target and passed(session.step - report.steps, session.step, config.target_q_update_step):
            online = {name: x for group in session.system.trained for name, x in session.read(group).items()}
            session.assign(TARGET, as_target(online))


class ExplorationWarningHook(Hook):
    """Warns if `--max_seconds` has ended a run that still acts mostly at random. Schedules count steps, not time."""

    def end(self, session: Session) -> None:
        config = session.config
        (share,) = exploration_at(session.step, config.ep_start, np.zeros(1), config.learn_start, config.ep_end_t)
        if session.finished and session.step < config.max_step and share > _MOSTLY_RANDOM:
            log.warning(
                f"{share:.0%} of actions are still random, since exploration falls over "
                f"--ep_end_t={config.ep_end_t} steps. For a short run, give its length as --max_step."
            )


class AsyncQ(GymnasiumSystem[AsyncQConfig]):
    """Each worker pulls the networks, learns from its own actors and pushes its change, with no lock or barrier.

    Attributes:
        trained: The groups that make up the online network.
    """

    name = "async_q"
    config_class = AsyncQConfig
    model_class = AsyncQModel
    worker_class = AsyncQWorker
    step_rate_tag = "step/sec"

    def __init__(self, config: AsyncQConfig) -> None:
        super().__init__(config)
        self._budget = StepBudget()
        self.trained = [ONLINE, UNTRAINED] if config.network and make_network(config).untrained else [ONLINE]

    @classmethod
    def check(cls, config: AsyncQConfig) -> None:
        if not config.init_from:  # That checkpoint would have a say in which environment it is.
            environment.make_environment(config, training=False).close()

    @classmethod
    def derive(
        cls, config: AsyncQConfig, checkpoint: Checkpoint | None, sources: Sources[AsyncQConfig]
    ) -> AsyncQConfig:
        if checkpoint is not None:
            config = AsyncQModel.derive(config, checkpoint, sources)
        with environment.make_environment(config, training=False) as env:
            config = environment.fit_to_environment(config, env)
            config = defaults.for_environment(config, env, sources, is_new=checkpoint is None)
            log.info(describe_reading(env, config.state_shape))
        # A run that the original began stores no settings, and goes on with the original's schedules and optimiser.
        is_ours = checkpoint is None or checkpoint.command is not None
        config = defaults.with_recipe(config, sources, follow_budget=is_ours)
        defaults.warn_of_long_schedules(config)
        return config

    @classmethod
    def groups(cls, config: AsyncQConfig) -> Sequence[Group]:
        network = make_network(config)
        online = network.initial_weights(config.seed)
        optimizer: Optimizer = RMSProp(config.decay, config.momentum, config.epsilon)
        if config.optimizer == "adam":
            optimizer = Adam(config.momentum, config.decay, config.epsilon)
        trained = Group(
            ONLINE,
            {name: array for name, array in online.items() if name not in network.untrained},
            optimizer,
            apply_on_ps=config.exchange_period * config.updates_per_rollout == 1,
            slot_name="tfdist/optimizer/{variable}/{slot}",
            power_name="tfdist/optimizer/{power}",
            asynchronous=True,
            constraints=network.constraints,
        )
        others = {
            TARGET: as_target(online) if config.has_target else {},
            UNTRAINED: {name: online[name] for name in sorted(network.untrained)},
        }
        return [trained, *(Group(name, weights) for name, weights in others.items() if weights)]

    def measured_weights(self) -> Arrays:
        config = self.config
        online = {BACKGROUND: measure_background(config)} if config.has_background else {}
        return online | (as_target(online) if config.has_target else {})

    def restore(self, checkpoint: Checkpoint, resuming: bool) -> Checkpoint:
        """The original's checkpoints and PQN's have no target network, which then starts as a copy."""
        step, checkpoint = global_step(checkpoint), super().restore(checkpoint, resuming)
        checkpoint = checkpoint.replace(arrays={**as_target(checkpoint.arrays), **checkpoint.arrays})
        return checkpoint if checkpoint.command else checkpoint.replace(step=step, env_steps=step)

    def checkpoint_arrays(self, session: Session, arrays: Arrays) -> Arrays:
        arrays = super().checkpoint_arrays(session, arrays)
        return {**arrays, STEP: np.array(min(session.step, np.iinfo(np.int32).max), np.int32)}

    @property
    def last_step(self) -> int:
        return self.config.max_step

    def scheduled_rate(self, step: int, state: Mapping[str, Any]) -> float:
        rate = learning_rate_at(step, self.config.learning_rate, self.config.max_step)
        return self.scheduled(step).get("learning_rate", rate)

    def hooks(self) -> Sequence[Hook]:
        saver = CheckpointSaverHook(save_secs=self.config.save_secs, max_to_keep=self.config.max_to_keep)
        return [ReportHook(), TargetCopyHook(), ExplorationWarningHook(), StepRateHook(), saver]

    def step(self, session: Session) -> Report:
        config = self.config.shared_among(session.workers)
        reads = [TARGET] if config.has_target else []

        def submit(first: int, steps: int) -> Future[Any]:
            return session.submit(
                "learn",
                reads=reads,
                trains=self.trained,
                step=first,
                steps=steps,
                statistics=self.statistics,
                scheduled=self.scheduled(first),
            )

        result = self._budget.stream(session, submit, config.exchange_period * config.rollout_size, config.max_step)
        self.take_in(session, result["findings"])
        unit = Tally(**result["counts"])
        scalars = episodes.record(session.state, result["episodes"], recent=unit.returns)
        return Report(unit.steps, unit.steps, scalars, episodes.progress(session.state), unit)
