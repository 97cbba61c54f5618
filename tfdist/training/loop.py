"""The monitored loop of one coordinator: restore, step with hooks until told to stop, save."""

import contextlib
import dataclasses
import shlex
import signal
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.cluster import processes
from tfdist.cluster.executors import Executor
from tfdist.cluster.groups import Group
from tfdist.cluster.supervisor import Outcome
from tfdist.console import say, show
from tfdist.errors import TfdistError, UserError
from tfdist.training import hooks as standard
from tfdist.training import saving
from tfdist.training.config import TrainingConfig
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
                return Outcome.FINISHED
        return Outcome.DISCONNECTED if interruption.restart else Outcome.STOPPED


def _create_session(
    launch: Launch, connect: Callable[[], Executor], interruption: Interruption
) -> tuple[Session, list[standard.Hook]]:
    system, groups, start, resumed = _restore(launch)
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
    launch.directory.write_flags(system.name, system.config.replace(given=launch.config.given))
    session = Session(system, executor, launch.directory, start, resumed, interruption)
    for hook in hooks:
        hook.after_create_session(session)
    if not launch.has_trained:
        launch.first_seconds.value = start.seconds
    return session, hooks


def _restore(launch: Launch) -> tuple[System[Any], Sequence[Group], Checkpoint, bool]:
    """The system, its groups, the values and counters that they start from, and whether those are the run's own."""
    system_class, config, path = launch.system, launch.config, launch.directory.path
    own = saving.newest(launch.directory, system_class.checkpoint_name)
    if own and own.command not in (None, system_class.name):
        raise UserError(f"{path} is a run of {own.command}, not of {system_class.name}: choose another --run_dir")
    found = own or system_class.warm_start(config)
    if found and found.command == system_class.name:
        config = config.inherit(found.settings)
    system = system_class(system_class.configure(config, found))
    groups = system_class.groups(system.config)
    weights = {name: array for group in groups for name, array in group.weights.items()}
    slots = {name: array for group in groups for name, array in group.optimizer_state().items()}
    if found is None:
        say(f"Starting from fresh weights in {path}.")
        return system, groups, Checkpoint(path, weights | slots), False

    start = system.restore(own or found.replace(step=0, env_steps=0, seconds=0.0, state={}), resuming=own is not None)
    stored_slots = {name: array for name, array in slots.items() if name in start.arrays}
    arrays = slots | start.take(weights | stored_slots)
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise UserError(f"the checkpoint {found.path} cannot be trained on: {broken[0]} is NaN or infinite")
    say(f"Resuming from {found.path} at step {start.step:,}." if own else f"Starting from {found.path} in {path}.")
    if len(stored_slots) < len(slots):
        say(f"The optimiser starts afresh{' for some variables' if stored_slots else ''}.")
    changes = system.config.differences(own.settings) if own and not launch.has_trained else {}
    if changes:
        say("Changed since: " + ", ".join(f"--{name} {old} -> {new}" for name, (new, old) in changes.items()) + ".")
    return system, groups, start.replace(arrays=arrays), own is not None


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
    return [*hooks, SummarySaverHook(), ProgressHook(), savers[-1]]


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
