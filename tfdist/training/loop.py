"""The monitored loop of one coordinator: restore, step with hooks until told to stop, save."""

import contextlib
import dataclasses
import shlex
import signal
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.cluster import processes
from tfdist.cluster.executors import Executor
from tfdist.cluster.supervisor import Outcome
from tfdist.console import say, show
from tfdist.errors import TfdistError, UserError
from tfdist.training import hooks as standard
from tfdist.training import restoring, saving
from tfdist.training.config import TrainingConfig
from tfdist.training.flags_file import FlagsHook
from tfdist.training.reporting import ProgressHook, SummarySaverHook
from tfdist.training.run_directory import RunDirectory
from tfdist.training.session import Abandoned, Interruption, NotFiniteError, Session
from tfdist.training.system import System


@dataclasses.dataclass(frozen=True)
class Launch:
    """What stays the same for all the coordinators of one launch.

    Attributes:
        workers: How many there are when none is missing.
        token: Tells a worker whether it is greeted by the launch that it already works for.
        first_seconds: A shared double: the run's training time when this launch began to train; negative until then.
    """

    system: type[System[Any]]
    config: TrainingConfig
    directory: RunDirectory
    hooks: Sequence[standard.Hook]
    workers: int
    token: str
    first_seconds: Any

    @property
    def has_trained(self) -> bool:
        return self.first_seconds.value >= 0


def run(launch: Launch, connect: Callable[[], Executor]) -> Outcome:
    """Trains until the run ends, a signal arrives, or this coordinator must make way for another."""
    interruption = Interruption()

    def on_signal(number: int) -> None:
        interruption.request(restart=number == processes.LEAVE_SIGNAL)

    with processes.handling(on_signal, *processes.STOP_SIGNALS):
        with contextlib.suppress(Abandoned):
            # Until there is something to save, the leave signal kills: a call to a dead task cannot be interrupted.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [processes.LEAVE_SIGNAL])
            session, hooks = _create_session(launch, connect, interruption)
            with processes.handling(on_signal, processes.LEAVE_SIGNAL):
                _step_until_stopped(session, hooks)
            if not session.restarting:
                _print_summary(session)
            if session.finished:
                if not _is_out_of_time(launch, session):
                    launch.directory.mark_finished()
                return Outcome.FINISHED
        return Outcome.DISCONNECTED if interruption.restart else Outcome.STOPPED


def _is_out_of_time(launch: Launch, session: Session) -> bool:
    """Whether `--max_seconds` ended the launch before the budget did, so that the next one has to go on."""
    limit, last_step = launch.config.max_seconds, session.system.last_step
    if limit is None or (last_step is not None and session.step >= last_step):
        return False
    return session.seconds >= launch.first_seconds.value + limit


def _create_session(
    launch: Launch, connect: Callable[[], Executor], interruption: Interruption
) -> tuple[Session, list[standard.Hook]]:
    system, groups, start, resumed = restoring.restore(
        launch.system, launch.config, launch.directory, recovering=launch.has_trained
    )
    hooks = _all_hooks(launch, system, start)
    for hook in hooks:
        hook.begin()
    executor = connect()
    worker = {
        "settings": system.config.as_dict(),
        "count": launch.workers,
        "entropy": [system.config.seed, start.step],
        "run": launch.token,
    }
    greetings = executor.greet({"command": system.name, "launched": launch.config.as_dict(), "worker": worker})
    executor.create(groups, start.arrays)
    if conflicts := sorted(filter(None, (done.result() for done in interruption.wait(greetings, every=True)))):
        if not launch.has_trained:
            raise UserError(". ".join(conflicts))
        say(f"{'. '.join(conflicts)}. Going on without it.")  # It leaves, and the next coordinator does not see it.
        interruption.request(restart=True)
        raise Abandoned
    session = Session(system, executor, launch.directory, start, resumed, interruption)
    for hook in hooks:
        hook.after_create_session(session)
    if not launch.has_trained:
        launch.first_seconds.value = start.seconds
    return session, hooks


def _all_hooks(launch: Launch, system: System[Any], start: Checkpoint) -> list[standard.Hook]:
    """The guard comes first, so that no hook saves a NaN; the saver last, so that it saves what the others did."""
    config, own = system.config, [*system.hooks(), *launch.hooks]
    savers = [hook for hook in own if isinstance(hook, saving.CheckpointSaverHook)] or [saving.CheckpointSaverHook()]
    hooks = [standard.NanGuardHook(), *(hook for hook in own if hook not in savers)]
    if system.last_step is not None:
        hooks.append(standard.StopAtStepHook(system.last_step))
    if config.max_seconds is not None:
        first_seconds = launch.first_seconds.value if launch.has_trained else start.seconds
        hooks.append(standard.StopAfterTimeHook(first_seconds + config.max_seconds))
    if config.profile_step is not None and not launch.has_trained:
        hooks.append(standard.ProfilerHook(config.profile_step))
    return [*hooks, FlagsHook(), SummarySaverHook(), ProgressHook(), savers[-1]]


def _step_until_stopped(session: Session, hooks: Sequence[standard.Hook]) -> None:
    session._start_clock()
    try:
        while not session.should_stop or session.in_flight:
            for hook in hooks:
                hook.before_run(session)
            report = session.system.step(session)
            session.step += int(report.steps)
            session.env_steps += int(report.env_steps)
            for hook in hooks:
                hook.after_run(session, report)
    except Abandoned:
        pass
    except (NotFiniteError, tf.errors.OpError):
        raise
    except Exception:
        with contextlib.suppress(TfdistError, tf.errors.OpError):  # The steps before the failure are worth keeping.
            _end(session, hooks)
        raise
    _end(session, hooks)


def _end(session: Session, hooks: Sequence[standard.Hook]) -> None:
    for hook in hooks:
        hook.end(session)


def _print_summary(session: Session) -> None:
    run_dir = shlex.quote(str(session.run_dir))
    show(
        f"{'Finished' if session.finished else 'Stopped'} at step {session.step:,}, after {session.env_steps:,} "
        f"environment steps in {session.seconds:,.1f} s. Saved in {run_dir}."
    )
    show(f"  See the curves:  tensorboard --logdir {shlex.quote(str(session.summaries.directory))}")
    if command := session.system.evaluation_command(run_dir):
        show(f"  Try the result:  {command}")
