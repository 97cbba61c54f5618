"""The hooks that turn reports into summaries, lines of metrics and a progress bar."""

import collections
import sys
import time
from typing import Any

from tqdm import tqdm

from tfdist.console import log, shows_progress
from tfdist.training import notebook
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report

_PERIOD_SECONDS = 10.0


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


class ProgressHook(Hook):
    """A progress bar on a terminal or in a notebook. In a log, the same as a line every 10 s."""

    def after_create_session(self, session: Session) -> None:
        self._values: dict[str, Any] = {}
        self._first = (session.step, session.env_steps, session.seconds)
        self._shown = float("-inf")
        self._bar = None
        self._draw = notebook.open_bar()
        if not self._draw and sys.stderr.isatty() and shows_progress() and not session.should_stop:
            layout = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(
                total=session.system.last_step,
                initial=session.step,
                dynamic_ncols=True,
                bar_format=layout if session.system.last_step else None,
            )

    def after_run(self, session: Session, report: Report) -> None:
        self._values.update(report.extras or {tag.split("/")[-1]: value for tag, value in report.scalars.items()})
        if time.monotonic() - self._shown < (_PERIOD_SECONDS if self._bar is None and not self._draw else 0.2):
            return
        self._shown = time.monotonic()
        self._show(session)

    def end(self, session: Session) -> None:
        if session.step > self._first[0]:
            self._show(session)
        if self._bar is not None:
            self._bar.leave = not session.restarting
            self._bar.close()

    def _show(self, session: Session) -> None:
        steps = session.env_steps - self._first[1] if session.env_steps else session.step - self._first[0]
        rate = steps / (session.seconds - self._first[2])
        values = [f"{key} {_short(value)}" for key, value in list(self._values.items())[:4]]
        details = ", ".join([f"{rate:{',.0f' if rate >= 10 else '.2g'}} steps/s", *values])
        total = session.system.last_step
        line = f"step {session.step:,}{f' of {total:,}' if total else ''}: {details}"
        if self._draw:
            self._draw(session.step, total, line)
        elif self._bar is None:
            log.info(line)
        else:
            self._bar.set_postfix_str(details, refresh=False)
            self._bar.update(min(session.step, total or session.step) - self._bar.n)


def _short(value: object) -> str:
    """Three digits, but a score in the thousands in full."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
