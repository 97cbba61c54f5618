"""The `tfdist` command: a command's name leads to its flags, and its flags to its function."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import tfdist
from tfdist.cluster.tensorflow_setup import as_command
from tfdist.console import log, show
from tfdist.errors import ReportedError, TfdistError, UserError
from tfdist.settings import Settings, arguments, suggest

if TYPE_CHECKING:
    from tfdist.training.hooks import Hook
    from tfdist.training.system import System

_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", "--helpfull"}


@dataclasses.dataclass(frozen=True)
class Command:
    """Where a command lives. Its code is named, not imported, so that `--help` needs no TensorFlow.

    Attributes:
        function: Called with the settings, then the positional arguments.
        model_flags: The function also gets `model_flags`: those flags that its settings do not have.
    """

    summary: str
    settings: str
    function: str
    positional: tuple[str, ...] = ()
    model_flags: bool = False


COMMANDS = {
    "thought_game": Command(
        "Train Thought-SC2's PPO agent in the thought game.",
        "tfdist.thought_sc2.config:ThoughtGameConfig",
        "tfdist.thought_sc2.thought_game:main",
    ),
    "source_game": Command(
        "Transfer that agent to StarCraft II, or to a stand-in for it.",
        "tfdist.thought_sc2.source_game.config:SourceGameConfig",
        "tfdist.thought_sc2.source_game.trainer:main",
    ),
    "ppo": Command("Train PPO on any Gymnasium environment.", "tfdist.ppo.config:GymConfig", "tfdist.ppo.trainer:main"),
    "a3c": Command("Train A3C on any Gymnasium environment.", "tfdist.a3c.config:A3CConfig", "tfdist.a3c.trainer:main"),
    "async_q": Command(
        "Train or play asynchronous Q-learning: one-step Q, Sarsa, n-step Q or PQN.",
        "tfdist.async_q.config:AsyncQConfig",
        "tfdist.async_q.trainer:main",
    ),
    "unreal": Command(
        "Train UNREAL: A3C with auxiliary tasks.", "tfdist.unreal.config:UnrealConfig", "tfdist.unreal.trainer:main"
    ),
    "dl2": Command("Train the DL2 cluster scheduler.", "tfdist.tools.dl2:DL2Flags", "tfdist.tools.dl2:train"),
    "dl2_compare": Command(
        "Run a workload through every scheduler.", "tfdist.tools.dl2:DL2CompareFlags", "tfdist.tools.dl2:compare"
    ),
    "evaluate": Command(
        "Play a checkpoint or a run. Flags of the command that trained it override its stored settings.",
        "tfdist.tools.config:Evaluation",
        "tfdist.tools.commands:evaluate",
        ("PATH",),
        model_flags=True,
    ),
    "inspect": Command(
        "Say what a checkpoint is.",
        "tfdist.tools.config:Inspection",
        "tfdist.tools.commands:inspect",
        ("PATH",),
        model_flags=True,
    ),
    "export": Command(
        "Write a checkpoint's policy as a SavedModel.",
        "tfdist.settings.reading:ReadingSettings",
        "tfdist.tools.commands:export",
        ("PATH", "DIR"),
        model_flags=True,
    ),
    "compare": Command(
        "Compare the runs at or below some folders. Those that differ only in their seed form a group.",
        "tfdist.tools.config:Comparison",
        "tfdist.tools.comparing:compare",
        ("RUN_DIR...",),
    ),
    "display": Command(
        "Watch an UNREAL agent and its auxiliary heads.",
        "tfdist.unreal.config:DisplayConfig",
        "tfdist.unreal.viewers.display:main",
    ),
    "visualize": Command(
        "Draw an UNREAL agent's filters.",
        "tfdist.unreal.config:VisualizeConfig",
        "tfdist.unreal.viewers.visualize:main",
    ),
}
# What `tfdist.main` adds to a user's script. Their functions are also given the system.
_SCRIPT_COMMANDS = {
    "evaluate": Command(
        "Evaluate a checkpoint or a run.",
        "tfdist.tools.config:OwnEvaluation",
        "tfdist.tools.own_systems:evaluate",
        ("PATH",),
        model_flags=True,
    ),
    "export": dataclasses.replace(COMMANDS["export"], function="tfdist.tools.own_systems:export"),
}


def run(argv: Sequence[str] | None = None) -> int:
    """Runs one `tfdist` command line and returns its exit status."""
    return _exit_status(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def main(system: type[System[Any]], *, hooks: Sequence[Hook] = ()) -> NoReturn:
    """Makes a script the command-line trainer of `system`, with every flag of its settings, and exits at the end.

    The script also takes `evaluate PATH` and `export PATH DIR`, if the system defines `evaluate` and `serving`.
    """

    def train() -> None:
        if (name := "".join(sys.argv[1:2])) in _SCRIPT_COMMANDS:
            _run_command(name, _SCRIPT_COMMANDS[name], sys.argv[2:], sys.argv[0], system=system)
            return
        usage = f"{sys.argv[0]} [flags]"
        summary = (system.__doc__ or "").strip().split("\n")[0]
        if parsed := _parse(system.config_class, sys.argv[1:], system.name, usage, summary):
            with as_command():
                tfdist.train(system, parsed.settings, hooks=hooks)

    sys.exit(_exit_status(train))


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
        show(f"tfdist {tfdist.__version__}")
    elif name in COMMANDS:
        _run_command(name, COMMANDS[name], argv[1:])
    else:
        raise UserError(f"there is no command {argv[0]!r}.{suggest(name, COMMANDS)} tfdist --help lists them all.")


def _run_command(name: str, command: Command, argv: list[str], program: str = "tfdist", **extra: Any) -> None:
    usage = " ".join([program, name, *command.positional, "[flags]"])
    settings_class = pkgutil.resolve_name(command.settings)
    if parsed := _parse(settings_class, argv, name, usage, command.summary, command.positional, command.model_flags):
        extra |= {"model_flags": parsed.unknown} if command.model_flags else {}
        with as_command():
            importlib.import_module("tfdist.envs.registration")
            pkgutil.resolve_name(command.function)(parsed.settings, *parsed.positional, **extra)


def _parse(
    settings_class: type[Settings],
    argv: list[str],
    name: str,
    usage: str,
    summary: str,
    positional: tuple[str, ...] = (),
    keep_unknown: bool = False,
) -> arguments.Parsed[Any] | None:
    """Parses a command line, or shows the help that it asks for and returns None."""
    if _HELP_FLAGS.intersection(argv):
        show(arguments.help_text(settings_class, name, usage, summary))
        return None
    parsed = arguments.parse(settings_class, argv, name, keep_unknown=keep_unknown)
    if (extra := parsed.positional[len(positional) :]) and not "".join(positional).endswith("..."):
        raise UserError(f"unexpected argument {extra[0]!r}; a flag is written --name=value. Usage: {usage}")
    if missing := positional[len(parsed.positional) :]:
        raise UserError(f"{missing[0]} is missing. Usage: {usage}")
    return parsed


def _overview() -> str:
    commands = [f"  {name:<14}{command.summary.split('. ')[0].rstrip('.')}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: tfdist COMMAND [flags]", "", *commands, "", "tfdist COMMAND --help lists its flags."])
