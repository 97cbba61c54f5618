"""The built-in systems. This is the one list of them in the package.

To add one, give it a row in `_BUILT_IN`, and a case in `Trainer.settings` and in `Trainer.system`. A case imports its
code only when it is reached, so `--help` loads one command's settings, and never TensorFlow.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfdist.settings import Settings, Sources

if TYPE_CHECKING:
    from tfdist.checkpoint.names import Shapes
    from tfdist.rl.model import Model
    from tfdist.training.hooks import Hook
    from tfdist.training.system import System


@dataclasses.dataclass
class Trainer:
    """Trains one system, for the command of its name or for `tfdist.learn`.

    Attributes:
        summary: What `--help` says of it.
        landmarks: Variables by whose shapes an original's checkpoint is recognised although its names differ.
        validates: Whether it scores itself on traces drawn from `--val_seed`, and so has no `--eval_every`.
    """

    name: str
    summary: str
    landmarks: Shapes = dataclasses.field(default_factory=dict)
    validates: bool = False

    def settings(self) -> type[Settings]:
        """The class whose fields are its flags."""
        found: type[Settings]
        match self.name:
            case "thought_game":
                from tfdist.thought_sc2.config import ThoughtGameConfig as found
            case "source_game":
                from tfdist.thought_sc2.source_game.config import SourceGameConfig as found
            case "ppo":
                from tfdist.ppo.config import PPOConfig as found
            case "a3c":
                from tfdist.a3c.config import A3CConfig as found
            case "impala":
                from tfdist.impala.config import ImpalaConfig as found
            case "dqn":
                from tfdist.dqn.config import DQNConfig as found
            case "sac":
                from tfdist.sac.config import SACConfig as found
            case "async_q":
                from tfdist.async_q.config import AsyncQConfig as found
            case "unreal":
                from tfdist.unreal.config import UnrealConfig as found
            case "dl2":
                from tfdist.dl2_commands import DL2Flags as found
        return found

    def system(self) -> type[System[Any]]:
        """What it trains."""
        found: type[System[Any]]
        match self.name:
            case "thought_game":
                from tfdist.thought_sc2.thought_game import ThoughtGame as found
            case "source_game":
                from tfdist.thought_sc2.source_game.trainer import SourceGame as found
            case "ppo":
                from tfdist.ppo.trainer import PPO as found
            case "a3c":
                from tfdist.a3c.trainer import A3C as found
            case "impala":
                from tfdist.impala.trainer import IMPALA as found
            case "dqn":
                from tfdist.dqn.trainer import DQN as found
            case "sac":
                from tfdist.sac.trainer import SAC as found
            case "async_q":
                from tfdist.async_q.trainer import AsyncQ as found
            case "unreal":
                from tfdist.unreal.trainer import Unreal as found
            case "dl2":
                from tfdist.dl2.trainer import DL2 as found
        return found

    def model(self, stored: Mapping[str, Any]) -> type[Model[Any]] | None:
        """What plays a checkpoint with these settings. A user's own system may have nothing that does."""
        return getattr(self.system(), "model_class", None)

    def choose(self, sources: Sources[Any]) -> tuple[type[System[Any]], Sources[Any]]:
        """The system that these flags train, and the flags as its settings."""
        return self.system(), sources

    def train(self, sources: Sources[Any], hooks: Sequence[Hook] = ()) -> None:
        """Trains, or serves as one task of a cluster that does."""
        from tfdist.training.train import train

        train(*self.choose(sources), hooks=hooks)


class _AsyncQTrainer(Trainer):
    """It may play instead of training, as its original did."""

    def train(self, sources: Sources[Any], hooks: Sequence[Hook] = ()) -> None:
        from tfdist.async_q.trainer import train_or_play

        train_or_play(sources, hooks)


class _DL2Trainer(Trainer):
    """It has a system and a model for each of its two simulators."""

    def model(self, stored: Mapping[str, Any]) -> type[Model[Any]] | None:
        if stored.get("general_cluster"):
            from tfdist.scheduler.inference import SchedulerModel

            return SchedulerModel
        return super().model(stored)

    def choose(self, sources: Sources[Any]) -> tuple[type[System[Any]], Sources[Any]]:
        from tfdist import dl2_commands

        return dl2_commands.choose(sources)


class CustomTrainer(Trainer):
    """The trainer of a class that a user hands to `tfdist.main` or `tfdist.learn`."""

    def __init__(self, system: type[System[Any]]) -> None:
        super().__init__(system.name, summary=(system.__doc__ or "").strip().split("\n")[0])
        self._system = system

    def settings(self) -> type[Settings]:
        return self._system.config_class

    def system(self) -> type[System[Any]]:
        return self._system


_BUILT_IN = (
    Trainer(
        "thought_game",
        "Train Thought-SC2's PPO agent in the thought game.",
        {"MiniPolicyNN/policy/policy_net/controller/DenseLayer1/weights": (None, None)},
    ),
    Trainer("source_game", "Transfer that agent to StarCraft II, or to a stand-in for it."),
    Trainer("ppo", "Train PPO on any Gymnasium environment."),
    Trainer("a3c", "Train A3C on any Gymnasium environment."),
    Trainer("impala", "Train IMPALA on any Gymnasium environment, with actors that never wait for each other."),
    Trainer("dqn", "Train DQN from a replay, on any Gymnasium environment with one discrete action."),
    Trainer("sac", "Train SAC from a replay, on any Gymnasium environment with bounded continuous actions."),
    _AsyncQTrainer(
        "async_q",
        "Train or play asynchronous Q-learning: one-step Q, Sarsa, n-step Q or PQN.",
        {"prediction/l1/w": (8, 8, None, 16)},
    ),
    Trainer("unreal", "Train UNREAL: A3C with auxiliary tasks.", {"net_-1/base_conv/W_base_conv1": (8, 8, 3, 16)}),
    _DL2Trainer(
        "dl2",
        "Train the DL2 cluster scheduler.",
        {"value_net/value_output/W": (None, 1), "policy_net/dense_net_1/W": (None, None)},
        validates=True,
    ),
)
TRAINERS = {trainer.name: trainer for trainer in _BUILT_IN}
