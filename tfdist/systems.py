"""The built-in systems, and the commands that belong to them. This is the one list of them in the package.

Each entry imports its code inside its methods. So `--help` loads only one command's settings, and never TensorFlow.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tfdist.settings import Settings, Sources
from tfdist.settings.arguments import Parsed

if TYPE_CHECKING:
    from tfdist.checkpoint.names import Shapes
    from tfdist.rl.model import Model
    from tfdist.training.hooks import Hook
    from tfdist.training.system import System


class Command(abc.ABC):
    """What `tfdist NAME` does. The first line of a subclass's docstring is its summary for `--help`.

    Attributes:
        positional: The names of its positional arguments. A last one that ends in "..." may be repeated.
        takes_model_flags: It also accepts the flags of whichever command trained its checkpoint.
    """

    name: str
    positional: tuple[str, ...] = ()
    takes_model_flags: bool = False

    @property
    def summary(self) -> str:
        return (self.__doc__ or "").strip().split("\n")[0]

    @abc.abstractmethod
    def settings(self) -> type[Settings]:
        """The class whose fields are its flags."""

    @abc.abstractmethod
    def run(self, line: Parsed[Any]) -> None:
        """Does the work."""


class Trainer(Command):
    """A command that trains a system.

    Attributes:
        landmarks: Variables by whose shapes an original's checkpoint is recognised although its names differ.
    """

    landmarks: ClassVar[Shapes] = {}

    @abc.abstractmethod
    def system(self) -> type[System[Any]]:
        """What it trains."""

    def model(self, stored: Mapping[str, Any]) -> type[Model[Any]] | None:
        """What plays a checkpoint with these settings. A user's own system may have nothing that does."""
        return getattr(self.system(), "model_class", None)

    def train(self, sources: Sources[Any], hooks: Sequence[Hook] = ()) -> None:
        """Trains, or serves as one task of a cluster that does."""
        from tfdist.training.train import train

        train(self.system(), sources, hooks=hooks)

    def run(self, line: Parsed[Any]) -> None:
        self.train(line.sources)


class CustomTrainer(Trainer):
    """The trainer of a class that a user hands to `tfdist.main` or `tfdist.learn`."""

    def __init__(self, system: type[System[Any]]) -> None:
        self.name, self.__doc__, self._system = system.name, system.__doc__, system

    def settings(self) -> type[Settings]:
        return self._system.config_class

    def system(self) -> type[System[Any]]:
        return self._system


class ThoughtGameCommand(Trainer):
    """Train Thought-SC2's PPO agent in the thought game."""

    name = "thought_game"
    landmarks: ClassVar[Shapes] = {"MiniPolicyNN/policy/policy_net/controller/DenseLayer1/weights": (None, None)}

    def settings(self) -> type[Settings]:
        from tfdist.thought_sc2.config import ThoughtGameConfig

        return ThoughtGameConfig

    def system(self) -> type[System[Any]]:
        from tfdist.thought_sc2.thought_game import ThoughtGame

        return ThoughtGame


class SourceGameCommand(Trainer):
    """Transfer that agent to StarCraft II, or to a stand-in for it."""

    name = "source_game"

    def settings(self) -> type[Settings]:
        from tfdist.thought_sc2.source_game.config import SourceGameConfig

        return SourceGameConfig

    def system(self) -> type[System[Any]]:
        from tfdist.thought_sc2.source_game.trainer import SourceGame

        return SourceGame


class PPOCommand(Trainer):
    """Train PPO on any Gymnasium environment."""

    name = "ppo"

    def settings(self) -> type[Settings]:
        from tfdist.ppo.config import PPOConfig

        return PPOConfig

    def system(self) -> type[System[Any]]:
        from tfdist.ppo.trainer import PPO

        return PPO


class A3CCommand(Trainer):
    """Train A3C on any Gymnasium environment."""

    name = "a3c"

    def settings(self) -> type[Settings]:
        from tfdist.a3c.config import A3CConfig

        return A3CConfig

    def system(self) -> type[System[Any]]:
        from tfdist.a3c.trainer import A3C

        return A3C


class AsyncQCommand(Trainer):
    """Train or play asynchronous Q-learning: one-step Q, Sarsa, n-step Q or PQN."""

    name = "async_q"
    landmarks: ClassVar[Shapes] = {"prediction/l1/w": (8, 8, None, 16)}

    def settings(self) -> type[Settings]:
        from tfdist.async_q.config import AsyncQConfig

        return AsyncQConfig

    def system(self) -> type[System[Any]]:
        from tfdist.async_q.trainer import AsyncQ

        return AsyncQ

    def train(self, sources: Sources[Any], hooks: Sequence[Hook] = ()) -> None:
        from tfdist.async_q.trainer import train_or_play

        train_or_play(sources, hooks)


class UnrealCommand(Trainer):
    """Train UNREAL: A3C with auxiliary tasks."""

    name = "unreal"
    landmarks: ClassVar[Shapes] = {"net_-1/base_conv/W_base_conv1": (8, 8, 3, 16)}

    def settings(self) -> type[Settings]:
        from tfdist.unreal.config import UnrealConfig

        return UnrealConfig

    def system(self) -> type[System[Any]]:
        from tfdist.unreal.trainer import Unreal

        return Unreal


class DL2Command(Trainer):
    """Train the DL2 cluster scheduler."""

    name = "dl2"
    landmarks: ClassVar[Shapes] = {"value_net/value_output/W": (None, 1), "policy_net/dense_net_1/W": (None, None)}

    def settings(self) -> type[Settings]:
        from tfdist.dl2_commands import DL2Flags

        return DL2Flags

    def system(self) -> type[System[Any]]:
        from tfdist.dl2.trainer import DL2

        return DL2

    def model(self, stored: Mapping[str, Any]) -> type[Model[Any]] | None:
        from tfdist.scheduler.inference import SchedulerModel

        return SchedulerModel if stored.get("general_cluster") else super().model(stored)

    def train(self, sources: Sources[Any], hooks: Sequence[Hook] = ()) -> None:
        from tfdist.dl2_commands import train

        train(sources, hooks)


class DL2CompareCommand(Command):
    """Run a workload through every scheduler."""

    name = "dl2_compare"

    def settings(self) -> type[Settings]:
        from tfdist.dl2_commands import DL2CompareFlags

        return DL2CompareFlags

    def run(self, line: Parsed[Any]) -> None:
        from tfdist.dl2_commands import compare

        compare(line.sources)


class DisplayCommand(Command):
    """Watch an UNREAL agent and its auxiliary heads."""

    name = "display"

    def settings(self) -> type[Settings]:
        from tfdist.unreal.config import DisplayConfig

        return DisplayConfig

    def run(self, line: Parsed[Any]) -> None:
        from tfdist.unreal.viewers import display

        display(line.sources)


class VisualizeCommand(Command):
    """Draw an UNREAL agent's filters."""

    name = "visualize"

    def settings(self) -> type[Settings]:
        from tfdist.unreal.config import VisualizeConfig

        return VisualizeConfig

    def run(self, line: Parsed[Any]) -> None:
        from tfdist.unreal.viewers import visualize

        visualize(line.sources)


SYSTEM_COMMANDS = (
    *(ThoughtGameCommand(), SourceGameCommand(), PPOCommand(), A3CCommand(), AsyncQCommand(), UnrealCommand()),
    *(DL2Command(), DL2CompareCommand(), DisplayCommand(), VisualizeCommand()),
)
TRAINERS = {command.name: command for command in SYSTEM_COMMANDS if isinstance(command, Trainer)}
