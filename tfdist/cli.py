"""The `tfdist` command, and `tfdist.main`, which gives a user's script the same command line."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from tfdist.cluster.tensorflow_setup import as_command
from tfdist.console import log, show
from tfdist.errors import ReportedError, TfdistError, UserError
from tfdist.settings import ReadingSettings, Settings, arguments, suggest
from tfdist.settings.arguments import Parsed
from tfdist.systems import SYSTEM_COMMANDS, Command, CustomTrainer
from tfdist.tools.config import CompareFlags, EvaluateFlags, InspectFlags, ScriptEvaluateFlags
from tfdist.version import __version__

if TYPE_CHECKING:
    from tfdist.training.hooks import Hook
    from tfdist.training.system import System

_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", "--helpfull"}


class Tool(Command):
    """A command that works on any system's runs. Its function gives its name and its summary, and imports late."""

    def __init__(self, function: Callable[..., None], flags: type[Settings], *positional: str, **extra: Any) -> None:
        self.name, self.__doc__, self.positional = function.__name__.lstrip("_"), function.__doc__, positional
        self.takes_model_flags = issubclass(flags, ReadingSettings)
        self._flags, self._function = flags, functools.partial(function, **extra)

    def settings(self) -> type[Settings]:
        return self._flags

    def run(self, line: Parsed[Any]) -> None:
        self._function(line)


def _evaluate(line: Parsed[Any], system: type[System[Any]] | None = None) -> None:
    """Play a checkpoint or a run. Flags of the command that trained it override its stored settings."""
    from tfdist.tools.evaluate import evaluate

    evaluate(line, system)


def _inspect(line: Parsed[Any]) -> None:
    """Say what a checkpoint is."""
    from tfdist.tools.inspect import inspect

    inspect(line)


def _export(line: Parsed[Any], system: type[System[Any]] | None = None) -> None:
    """Write a checkpoint's policy as a SavedModel."""
    from tfdist.tools.export import export

    export(line, system)


def _compare(line: Parsed[Any]) -> None:
    """Compare the runs at or below some folders. Those that differ only in their seed form a group."""
    from tfdist.tools.compare import compare

    compare(line.settings, line.positional)


_TOOLS = (
    Tool(_evaluate, EvaluateFlags, "PATH"),
    Tool(_inspect, InspectFlags, "PATH"),
    Tool(_export, ReadingSettings, "PATH", "DIR"),
    Tool(_compare, CompareFlags, "RUN_DIR..."),
)
COMMANDS = {command.name: command for command in (*SYSTEM_COMMANDS, *_TOOLS)}


def run(argv: Sequence[str] | None = None) -> int:
    """Runs one `tfdist` command line and returns its exit status."""
    return _exit_status(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def main(system: type[System[Any]], *, hooks: Sequence[Hook] = ()) -> NoReturn:
    """Makes a script the command-line trainer of `system`, with every flag of its settings, and exits at the end.

    The script also takes `evaluate PATH` and `export PATH DIR`, if the system defines `evaluate` and `serving`.
    """
    trainer, (program, *argv) = CustomTrainer(system), sys.argv
    tools = {
        "evaluate": Tool(_evaluate, ScriptEvaluateFlags, "PATH", system=system),
        "export": Tool(_export, ReadingSettings, "PATH", "DIR", system=system),
    }

    def work() -> None:
        if argv and argv[0] in tools:
            _run(tools[argv[0]], argv[1:], f"{program} {argv[0]}")
        elif line := _parse(trainer, argv, program):
            with as_command():
                trainer.train(line.sources, hooks)

    sys.exit(_exit_status(work))


def _exit_status(work: Callable[[], None]) -> int:
    try:
        work()
    except TfdistError as error:
        if not isinstance(error, ReportedError):
            log.error(f"tfdist: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        log.error("tfdist: interrupted")
        return 130
    except BrokenPipeError:  # As in `tfdist dl2 --help | head`.
        sys.stdout = None
        return 141
    return 0


def _dispatch(argv: list[str]) -> None:
    if argv[:1] == ["help"]:
        argv = [*argv[1:], "--help"]
    if not argv:
        raise UserError(f"name a command.\n{_overview()}")
    name = argv[0].replace("-", "_")
    if argv[0] in _HELP_FLAGS:
        show(_overview())
    elif argv[0] == "--version":
        show(f"tfdist {__version__}")
    elif name in COMMANDS:
        _run(COMMANDS[name], argv[1:], f"tfdist {name}")
    else:
        raise UserError(f"there is no command {argv[0]!r}.{suggest(name, COMMANDS)} tfdist --help lists them all.")


def _run(command: Command, argv: list[str], program: str) -> None:
    if line := _parse(command, argv, program):
        with as_command():
            import tfdist.envs.registration  # noqa: F401  (Not earlier, since Gymnasium would slow --help down.)

            command.run(line)


def _parse(command: Command, argv: list[str], program: str) -> Parsed[Any] | None:
    """Parses a command line, or shows the help that it asks for and returns None."""
    wanted, synopsis = command.positional, " ".join([program, *command.positional, "[flags]"])
    if _HELP_FLAGS.intersection(argv):
        show(
            arguments.help_text(command.settings(), command.name, synopsis, command.summary, full="--helpfull" in argv)
        )
        return None
    line = arguments.parse(command.settings(), argv, command.name, keep_unknown=command.takes_model_flags)
    if (extra := line.positional[len(wanted) :]) and not "".join(wanted).endswith("..."):
        raise UserError(f"unexpected argument {extra[0]!r}; a flag is written --name=value. Usage: {synopsis}")
    if missing := wanted[len(line.positional) :]:
        raise UserError(f"{missing[0]} is missing. Usage: {synopsis}")
    return line


def _overview() -> str:
    commands = [f"  {name:<14}{command.summary.split('. ')[0].rstrip('.')}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: tfdist COMMAND [flags]", "", *commands, "", "tfdist COMMAND --help lists its flags."])
