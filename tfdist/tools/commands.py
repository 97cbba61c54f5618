"""The commands that work on any system's runs. As in `systems.py`, they import late."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from tfdist.settings import ReadingSettings, Settings
from tfdist.settings.arguments import Parsed
from tfdist.systems import Command
from tfdist.tools.config import CompareFlags, EvaluateFlags, InspectFlags, ScriptEvaluateFlags

if TYPE_CHECKING:
    from tfdist.training.system import System


class EvaluateCommand(Command):
    """Play a checkpoint or a run. Flags of the command that trained it override its stored settings."""

    name = "evaluate"
    positional = ("PATH",)
    takes_model_flags = True

    def settings(self) -> type[Settings]:
        return EvaluateFlags

    def run(self, line: Parsed[Any]) -> None:
        from tfdist.tools.evaluate import evaluate

        evaluate(line.settings, line.positional[0], line.unknown)


class InspectCommand(Command):
    """Say what a checkpoint is."""

    name = "inspect"
    positional = ("PATH",)
    takes_model_flags = True

    def settings(self) -> type[Settings]:
        return InspectFlags

    def run(self, line: Parsed[Any]) -> None:
        from tfdist.tools.inspect import inspect

        inspect(line.settings, line.positional[0], line.unknown)


class ExportCommand(Command):
    """Write a checkpoint's policy as a SavedModel."""

    name = "export"
    positional = ("PATH", "DIR")
    takes_model_flags = True

    def settings(self) -> type[Settings]:
        return ReadingSettings

    def run(self, line: Parsed[Any]) -> None:
        from tfdist.tools.export import export

        export(line.settings, line.positional[0], line.positional[1], line.unknown)


class CompareCommand(Command):
    """Compare the runs at or below some folders. Those that differ only in their seed form a group."""

    name = "compare"
    positional = ("RUN_DIR...",)

    def settings(self) -> type[Settings]:
        return CompareFlags

    def run(self, line: Parsed[Any]) -> None:
        from tfdist.tools.compare import compare

        compare(line.settings, line.positional)


TOOLS = (EvaluateCommand(), InspectCommand(), ExportCommand(), CompareCommand())


# A user's script offers these two, since only the script has the code of its system.
@dataclasses.dataclass
class ScriptEvaluateCommand(EvaluateCommand):
    """Evaluate a checkpoint or a run."""

    system: type[System[Any]]

    def settings(self) -> type[Settings]:
        return ScriptEvaluateFlags

    def run(self, line: Parsed[Any]) -> None:
        from tfdist.tools.evaluate import evaluate_system

        evaluate_system(self.system, line.settings, line.positional[0], line.unknown)


@dataclasses.dataclass
class ScriptExportCommand(ExportCommand):
    """Write a checkpoint's policy as a SavedModel."""

    system: type[System[Any]]

    def run(self, line: Parsed[Any]) -> None:
        from tfdist.tools.export import export_system

        export_system(self.system, line.settings, line.positional[0], line.positional[1], line.unknown)
