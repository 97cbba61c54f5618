"""The hooks that stop a run, guard it against NaNs, print and record its values, and profile it."""

import collections
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist.console import log, show
from tfdist.process import private_network
from tfdist.training.hooks import Hook, passed
from tfdist.training.session import NotFiniteError, Report, Session


class StopAtStepHook(Hook):
    """Stops when the global step reaches a total, so that running a finished job again does nothing."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step

    def after_create_session(self, session: Session) -> None:
        if session.step >= self._last_step:
            log.info(
                f"The run is at step {session.step:,} and its budget is {self._last_step:,}: nothing is left to do."
            )
            session.request_stop()

    def after_run(self, session: Session, report: Report) -> None:
        if session.step >= self._last_step:
            session.request_stop()


class StopAfterTimeHook(Hook):
    """Stops when `session.seconds`, the training time over all launches, reaches a total."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def after_create_session(self, session: Session) -> None:
        self.after_run(session, Report())

    def after_run(self, session: Session, report: Report) -> None:
        if session.seconds >= self._seconds:
            session.request_stop()


class NanGuardHook(Hook):
    """Stops the run at the first reported scalar that is not finite. Every save checks the weights as well."""

    def after_run(self, session: Session, report: Report) -> None:
        for tag, value in report.scalars.items():
            if not math.isfinite(value):
                raise NotFiniteError(tag, session.step)


class LoggingHook(Hook):
    """Prints the latest reported values, those named or all, every so many global steps."""

    def __init__(self, tags: Sequence[str] | None = None, every_steps: int = 1) -> None:
        self._tags = tags
        self._every_steps = every_steps
        self._latest: dict[str, Any] = {}

    def after_run(self, session: Session, report: Report) -> None:
        self._latest.update({**report.scalars, **report.extras})
        if passed(session.step - report.steps, session.step, self._every_steps):
            values = [f"{tag}={value}" for tag, value in self._latest.items() if not self._tags or tag in self._tags]
            show(", ".join([f"step {session.step}", *values]))


class SummarySaverHook(Hook):
    """Writes the reported scalars, the step rate and a line of metrics: each iteration, or about every 10 s."""

    def after_create_session(self, session: Session) -> None:
        self._scalars: dict[str, list[float]] = collections.defaultdict(list)
        self._extras: dict[str, Any] = {}
        self._step, self._seconds = session.step, session.seconds
        session.summaries.flush()

    def after_run(self, session: Session, report: Report) -> None:
        for tag, value in report.scalars.items():
            self._scalars[tag].append(float(value))
        self._extras.update(report.extras)
        if session.system.iterations or session.seconds - self._seconds >= session.system.summary_secs:
            self.write(session)

    def end(self, session: Session) -> None:
        self.write(session)
        session.summaries.complete_line()

    def write(self, session: Session) -> None:
        """Writes what has been reported since the last time."""
        summaries, seconds = session.summaries, session.seconds
        if session.step > self._step:
            for tag, values in self._scalars.items():
                summaries.scalar(tag, sum(values) / len(values))
            summaries.scalar(session.system.step_rate_tag, (session.step - self._step) / (seconds - self._seconds))
            summaries.write_line({"env_steps": session.env_steps, "seconds": round(seconds, 3), **self._extras})
            self._scalars.clear()
            self._step, self._seconds = session.step, seconds
        summaries.flush()


class TimeSharesHook(Hook):
    """Writes the share of each phase in the workers' time, about every 10 s and at the end."""

    _SECONDS = 10.0

    def after_create_session(self, session: Session) -> None:
        self._written = session.seconds

    def after_run(self, session: Session, report: Report) -> None:
        if session.seconds - self._written >= self._SECONDS:
            self.end(session)

    def end(self, session: Session) -> None:
        self._written = session.seconds
        for phase, share in session._times.take_recent().items():
            session.summaries.point(f"time/{phase.replace(' ', '_')}", share)


class ProfilerHook(Hook):
    """Records one second of every task's ops, from a step on, into the folder of the events."""

    _SECONDS = 1.0

    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        self._thread: threading.Thread | None = None

    def before_run(self, session: Session) -> None:
        if session.step >= self._first_step and self._thread is None:
            self._thread = threading.Thread(target=self._record, args=(session,), daemon=True)
            self._thread.start()

    def end(self, session: Session) -> None:
        if self._thread:
            self._thread.join(timeout=10 * self._SECONDS)

    def _record(self, session: Session) -> None:
        directory = str(session.summaries.directory.resolve())
        try:
            if session.tasks:
                targets = ",".join(f"grpc://{task.address}" for task in session.tasks)
                trace = tf.profiler.experimental.client.trace  # It opens connections of its own.
                private_network.inside(lambda: trace(targets, directory, int(1000 * self._SECONDS)))
            else:
                with tf.profiler.experimental.Profile(directory):
                    time.sleep(self._SECONDS)
        except tf.errors.OpError as error:
            log.warning(f"no profile was recorded: {error.message}")
        else:
            log.info(f"Wrote a profile to {directory}/plugins/profile.")
