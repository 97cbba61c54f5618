"""The child processes of a sweep: one that checks its settings, and one for each run.

The sweep's own process runs no op and builds no environment, so that it can fork them.
"""

import contextlib
import ctypes
import functools
import io
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.cluster import tensorflow_setup
from tfdist.cluster.config import CORES_VARIABLE
from tfdist.console import muted
from tfdist.errors import TfdistError, UserError
from tfdist.process import children, hangs, signals
from tfdist.settings import Sources, arguments
from tfdist.settings.fields import flag_text, shell_flags
from tfdist.systems import TRAINERS
from tfdist.tools import experiments
from tfdist.tools.experiments import FINISHED, RunOutcome
from tfdist.tools.sweep.plan import Plan
from tfdist.tools.sweep.study import SweepRun
from tfdist.training import startup
from tfdist.training.run_directory import RunDirectory
from tfdist.training.system import System

LOG = "log.txt"
_PROCESS_BYTES = 600_000_000  # About what a task takes, beside the things that its settings' `memory_needs` lists.


class RunNeeds(ctypes.Structure):
    """The most that any run of a sweep takes, in memory that the checking child shares."""

    _fields_ = (("cores", ctypes.c_int), ("memory", ctypes.c_int64))


def check(plan: Plan) -> RunNeeds:
    """Takes each setting as far as its first weights. Of a search's, it takes every value and the ends of each range.

    Raises:
        TfdistError: The trainer refuses one.
    """
    TRAINERS[plan.command].system()  # Every fork then has it imported.
    needs = multiprocessing.RawValue(RunNeeds)
    child = children.Child("tfdist-check", functools.partial(_check, plan, needs), fork=tensorflow_setup.can_fork())
    try:
        while child.is_alive:
            child.wait(1)
    finally:
        child.end()
    if child.result is None:
        raise TfdistError(f"no run has started, since the check of the settings {child.fate}")
    if child.result:
        raise child.error
    return needs


def start(plan: Plan, run: SweepRun) -> children.Child:
    """Trains or resumes the run. If it reaches its end, the child writes its outcome."""
    run.folder.mkdir(parents=True, exist_ok=True)
    train = functools.partial(_train, plan.command, plan.run_flags(run.number, run.setting, run.index))
    return children.Child("tfdist-run", train, fork=tensorflow_setup.can_fork())


def _check(plan: Plan, needs: RunNeeds) -> int:
    who, timeout = "The check of the settings", plan.fixed.get("step_timeout")
    with (
        tensorflow_setup.as_command(),
        muted(),
        contextlib.redirect_stdout(io.StringIO()),
        hangs.watching(who, timeout, hangs.exiting(who)),
        tempfile.TemporaryDirectory() as empty,
    ):
        tensorflow_setup.show_gpu(None)
        for setting in plan.diagonal if plan.is_search else plan.grid:
            try:
                sources, cores = _sized(plan.command, plan.run_flags(0, setting, 0) | {"run_dir": empty})
                system, sources = TRAINERS[plan.command].choose(sources)
                system.check(startup.preview(system, sources, machines=1))
                directory = RunDirectory(Path(empty), Path(empty))
                restored = startup.restore(system, sources, directory, None, recovering=False)
            except UserError as error:
                raise UserError(f"with {shell_flags(setting)}: {error}" if setting else str(error)) from None
            needs.cores, needs.memory = max(needs.cores, cores), max(needs.memory, _memory(restored.system))
    return 0


def _memory(system: System[Any]) -> int:
    config = system.config
    processes = config.num_workers + config.num_ps + 1 if config.num_workers else 1
    return processes * _PROCESS_BYTES + sum((config.memory_needs() | system.undivided_memory(config)).values())


def _sized(command: str, flags: Mapping[str, Any]) -> tuple[Sources[Any], int]:
    """A run's sources, and its cores, to which this process is then held.

    Results depend on the number of workers, so by default that is what one core would get, on any machine.
    """
    import tfdist.envs.registration  # noqa: F401  (A spawned child starts without it.)

    os.environ[CORES_VARIABLE] = "1"
    for name in ("TF_CONFIG", "SLURM_STEP_NUM_TASKS"):  # Under `srun` each task is a sweep, and no part of a cluster.
        os.environ.pop(name, None)
    argv = [f"--{name}={flag_text(value)}" for name, value in flags.items()]
    sources: Sources[Any] = arguments.parse(TRAINERS[command].settings(), argv, command).sources
    config = sources.resolve()
    cores = config.num_workers or config.num_threads or config.default_workers()
    os.environ[CORES_VARIABLE] = str(cores)
    return sources if config.num_workers else sources.giving(num_workers=0, num_threads=cores), cores


def _train(command: str, flags: Mapping[str, Any]) -> int:
    folder, limit = Path(flags["run_dir"]).absolute(), flags.get("max_seconds")
    output = (folder / LOG).open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout = sys.stderr = output
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*signals.STOP, signals.LEAVE])
    with tensorflow_setup.as_command():
        if limit is not None:  # A trainer counts from its launch, which would give a resumed run more time.
            with contextlib.suppress(UserError):
                flags = {**flags, "max_seconds": max(limit - experiments.read_run(folder).seconds, 0)}
        TRAINERS[command].train(_sized(command, flags)[0])
    run = experiments.read_run(folder)
    is_over = run.finished or (limit is not None and run.seconds >= limit)
    owes_evaluation = flags.get("eval_every") and not any(
        tag.startswith("eval/") and run.end(tag) >= run.env_steps for tag in run.curves
    )
    if is_over and not owes_evaluation:
        RunOutcome(FINISHED, {tag: run.score(tag) for tag in run.curves}).write(folder)
    return 0
