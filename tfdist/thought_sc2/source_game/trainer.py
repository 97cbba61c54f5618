"""`tfdist source_game`: PPO in StarCraft II or a stand-in for it, usually from a thought-game policy."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.worker import WorkerContext
from tfdist.console import say, show
from tfdist.envs.making import find_spec
from tfdist.envs.settings import EnvSettings
from tfdist.envs.starcraft.settings import STARCRAFT, StarCraftSettings
from tfdist.envs.starcraft.spaces import ACTION_NAMES
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.settings import suggest
from tfdist.thought_sc2 import playing
from tfdist.thought_sc2.legacy import checkpoints
from tfdist.thought_sc2.samples import Played, make_share
from tfdist.thought_sc2.source_game import arenas, transfer
from tfdist.thought_sc2.source_game.config import SourceGameConfig
from tfdist.thought_sc2.trainer import WIN_RATE_TAG, AgentTrainer, IterationLogHook, keep_best_hook
from tfdist.thought_sc2.worker import AgentWorker
from tfdist.training.hooks import Hook
from tfdist.training.launch import train
from tfdist.training.session import Session
from tfdist.training.system import Report

_INITIAL_TYPES = ("original", "normal", "xavier", "he", "zeros")
# A resumed run keeps these. A new one that only borrows the weights takes the defaults, as in the original.
_OF_THE_RUN = {"env_name", "training", *EnvSettings.flags(), *StarCraftSettings.flags()}


def decayed_rates(minibatches: np.ndarray, config: SourceGameConfig) -> np.ndarray:
    """With added inputs, the rate falls as the square root of what is left of `decay_steps`."""
    left = np.ones(minibatches.shape)
    if config.ob_space_add and config.decay_steps:
        left = np.sqrt(1 - np.minimum(minibatches / config.decay_steps, 1))
    floor = config.final_rate_fraction
    return (config.learning_rate * (floor + (1 - floor) * left)).astype(np.float32)


class SourceGameWorker(AgentWorker[SourceGameConfig]):
    """Plays in an arena, which it keeps from one iteration to the next."""

    def __init__(self, config: SourceGameConfig, context: WorkerContext) -> None:
        # First, so that a missing game is reported without the wait for the compiler.
        self._arena = context.closing(arenas.open_arena(config, label=f"worker {context.index}: "))
        if context.index == 0:
            say(self._arena.reading)
        super().__init__(config, context)

    def collect(self, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """Plays each share's `games` from its `seed`. The arena already has the run's one difficulty."""
        played = self._arena.play(self.predict, [arenas.Series(**share) for share in shares])
        if self.config.debug_mode:
            show(playing.describe_decisions(played[0], ACTION_NAMES))
        return [self._share(games) for games in played]

    def _share(self, played: Played) -> dict[str, Any]:
        share = make_share(played, self.config)
        samples = share["samples"]
        if not self.config.training:
            return {**share, "samples": {"actions": samples["actions"]}}
        return {
            **share,
            "samples": samples | {name: samples[name].astype(x.dtype) for name, x in played.inputs.items()},
        }


class KeepLatestHook(Hook):
    """Saves `latest` after every iteration."""

    def after_run(self, session: Session, report: Report) -> None:
        session.save("latest")


class WinRatesHook(Hook):
    """At the end, prints the best, the last and the mean of the iterations' win rates."""

    def after_run(self, session: Session, report: Report) -> None:
        rate, rates = report.scalars[WIN_RATE_TAG], session.state.get("win_rates", {"best": 0.0, "sum": 0.0})
        session.state["win_rates"] = {"best": max(rates["best"], rate), "last": rate, "sum": rates["sum"] + rate}

    def end(self, session: Session) -> None:
        if (rates := session.state.get("win_rates")) and not session.restarting:
            show(
                f"Win rate: best {rates['best']:.3f}, last {rates['last']:.3f}, mean {rates['sum'] / session.step:.3f}."
            )


class SourceGame(AgentTrainer[SourceGameConfig]):
    """The real-game trainer."""

    name = "source_game"
    config_class = SourceGameConfig
    worker_class = SourceGameWorker

    @classmethod
    def restore_prefix(cls, config: SourceGameConfig) -> str:
        return "latest" if config.load_latest else "mini"

    @classmethod
    def warm_start(cls, config: SourceGameConfig) -> Checkpoint | None:
        if (checkpoint := super().warm_start(config)) is None:
            return None
        if (
            config.load_latest
            and checkpoint.path.name == "mini"
            and Path(config.restore_model_path).expanduser().is_dir()
        ):
            raise UserError(f"--load_latest: {config.restore_model_path} has `mini`, but no `latest`")
        if transfer.is_transfer(config):
            return transfer.transfer(checkpoint, _without_idle_image(config))
        settings = {name: value for name, value in checkpoint.settings.items() if name not in _OF_THE_RUN}
        return checkpoint.replace(settings=settings)

    @classmethod
    def configure(cls, config: SourceGameConfig, checkpoint: Checkpoint | None) -> SourceGameConfig:
        if config.debug_mode or not config.on_server:
            limit = SourceGameConfig.max_agent_steps
            config = config.replace(parallel=1, thread_num=1, num_for_update=1, max_iters=1, max_agent_steps=limit)
        _warn_of_doubtful_flags(config)
        config = _without_idle_image(config)
        if checkpoint is None:
            return config
        if checkpoint.command != cls.name:  # The runtime only inherits from this command's own checkpoints.
            config = config.inherit(checkpoint.settings)
        return checkpoints.match(config, checkpoints.modernise(checkpoint))

    def restore(self, checkpoint: Checkpoint, resuming: bool) -> Checkpoint:
        training = self.config.training
        if resuming and checkpoint.settings.get("training", training) != training:
            raise UserError(
                f"{checkpoint.path.parent} is a run with --training={not training}, and the two kinds of curve do not "
                f"mix. Choose another --run_dir, with --restore_from=source --restore_model_path={checkpoint.path}"
            )
        return super().restore(checkpoint, resuming)

    @property
    def last_step(self) -> int:
        return self.config.max_iters

    def hooks(self) -> Sequence[Hook]:
        savers = [keep_best_hook(), KeepLatestHook()] if self.config.training else []
        return [IterationLogHook(), WinRatesHook(), *savers]

    def difficulty(self, session: Session) -> int:
        return self.config.level

    def learning_rates(self, minibatches: np.ndarray) -> np.ndarray:
        return decayed_rates(minibatches, self.config)

    def collection_units(self, session: Session) -> int:
        # One share of minimaps is about 100 MB, and a message must stay below 2 GB.
        return self.config.parallel if self.config.add_image else session.workers

    def update(self, session: Session, shares: Sequence[Arrays]) -> tuple[dict[str, Any], int]:
        return super().update(session, shares) if self.config.training else ({}, 0)

    def step(self, session: Session) -> Report:
        report = super().step(session)
        rate = float(self.learning_rates(np.array(session.state["minibatches"])))
        return dataclasses.replace(report, extras={**report.extras, "learning_rate": rate})

    def run_jobs(self, session: Session, jobs: list[dict[str, Any]]) -> dict[str, Any]:
        if self.config.add_image and not self.config.exchange_period:  # A message each, for the same reason.
            for job in jobs[:-1]:
                super().run_jobs(session, [job])
            jobs = jobs[-1:]
        return super().run_jobs(session, jobs)


def _without_idle_image(config: SourceGameConfig) -> SourceGameConfig:
    """The tower is only built beside added inputs."""
    return config if config.ob_space_add else config.replace(add_image=False)


def _warn_of_doubtful_flags(config: SourceGameConfig) -> None:
    if config.add_image and not config.ob_space_add:
        say("Warning: --add_image has no effect with --ob_space_add=0.")
    if config.initial_type not in _INITIAL_TYPES:
        hint = suggest(config.initial_type, _INITIAL_TYPES)
        say(f"Warning: --initial_type={config.initial_type} makes every fresh weight zero.{hint}")
    if find_spec(config.env_name).id == STARCRAFT and config.agent_race != "P":
        say(f"Warning: the macros build Protoss units, so --agent_race={config.agent_race} will hardly play.")


def main(config: SourceGameConfig) -> None:
    """Runs the command."""
    train(SourceGame, config)
