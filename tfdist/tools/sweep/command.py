"""The loop of `tfdist sweep`, which keeps the machine full of runs, and its summary."""

import contextlib
import dataclasses
import shlex
import signal
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tfdist import limits
from tfdist.cluster import schedulers
from tfdist.cluster.config import usable_cores
from tfdist.console import log, show, surviving_closed_output
from tfdist.errors import TfdistError
from tfdist.plotting import PlotFile
from tfdist.process import children, signals
from tfdist.settings import Sources
from tfdist.settings.fields import shell_flags
from tfdist.systems import TRAINERS
from tfdist.tools import compare
from tfdist.tools.experiments import FAILED, FINISHED, PRUNED, RunOutcome
from tfdist.tools.sweep import runs
from tfdist.tools.sweep.config import MAX_SEEDS
from tfdist.tools.sweep.plan import VAL_SEED, Plan, make_plan
from tfdist.tools.sweep.study import Study, SweepRun, open_study
from tfdist.training.hooks.best import lower_is_better

_POLL_SECONDS = 0.1
_PRUNE_SECONDS = 1.0
_SAVE_SECONDS = 120.0  # A run that is told to stop is killed after so long. It then resumes from an earlier checkpoint.
_FRESH_SEEDS = 5
_MOST_CAUSES = 3


def sweep(command: str, sources: Sources[Any]) -> None:
    """Trains the runs that are left of a study of the trainer `command`, and prints where it stands.

    Raises:
        TfdistError: The flags are wrong, or runs have failed and none has finished.
        SystemExit: A scheduler's signal has stopped the sweep. The status tells it that work is left.
    """
    plan = make_plan(command, sources)
    if plan.flags.plot and Path(plan.flags.plot).expanduser().parent == plan.folder:
        with contextlib.suppress(OSError):
            plan.folder.mkdir(parents=True)
    plot = PlotFile(plan.flags.plot, compare.INCHES) if plan.flags.plot else None
    needs = runs.check(plan)
    free = min(psutil.virtual_memory().available, limits.usable_memory())
    fitting = min(usable_cores() // needs.cores, free // needs.memory)
    slots = plan.flags.parallel_runs or max(fitting, 1)
    with open_study(plan) as study:
        log.info(
            f"{'A search' if plan.is_search else 'A grid'} of {plan.size} setting(s) with {plan.flags.seeds} seed(s) "
            f"each, in {plan.folder}. {slots} run(s) go at a time, each with up to {needs.cores} worker(s)."
        )
        stopped_by = _SweepLoop(plan, study, slots).run()
        states = _summarise(plan, study)
        if stopped_by:
            log.info("Stopped, with the runs saved. The same command goes on.")
            if status := schedulers.exit_status(stopped_by):
                raise SystemExit(status)
        elif study.is_hopeless() or (states[FAILED] and not states[FINISHED] and not states[None]):
            raise TfdistError(f"{states[FAILED]} run(s) have failed and none has finished, so the sweep ends.")
        elif states[None]:
            log.info(f"{states[None]} run(s) are in the hands of another sweep. Run this again for the whole summary.")
        if plot and states[FINISHED] and not stopped_by:
            compare.plot_by(plot, str(plan.folder), plan.tag, plan.plotted)


@dataclasses.dataclass
class _RunInProgress:
    """A run and its process. `deadline` is set once that has been told to stop."""

    run: SweepRun
    child: children.Child
    is_pruned: bool = False
    deadline: float | None = None

    def stop(self) -> None:
        if self.deadline is None:
            self.deadline = time.monotonic() + _SAVE_SECONDS
            self.child.send(signal.SIGTERM)
        elif time.monotonic() > self.deadline:
            self.child.end()


class _SweepLoop:
    """Starts runs while there are free slots, prunes them, and records how they end."""

    def __init__(self, plan: Plan, study: Study, slots: int) -> None:
        self._plan, self._study, self._slots = plan, study, slots
        self._active: list[_RunInProgress] = []
        self._signal: int | None = None
        self._next_pruning = 0.0

    def run(self) -> int | None:
        """Returns when no run is left for this sweep, or with the signal that has stopped it."""
        with signals.handling(self._on_signal, signals.STOP), surviving_closed_output():
            try:
                self._fill()
                while self._active:
                    time.sleep(_POLL_SECONDS)
                    self._prune()
                    for each in list(self._active):
                        if not each.child.is_alive:
                            self._record(each)
                            self._fill()
                        elif self._signal or each.is_pruned:
                            each.stop()
            finally:
                for each in self._active:
                    each.child.end()
        return self._signal

    def _on_signal(self, number: int) -> None:
        self._signal = self._signal or number

    def _fill(self) -> None:
        while not self._signal and len(self._active) < self._slots and (run := self._study.claim()):
            log.info(f"{'Resuming' if (run.folder / runs.LOG).exists() else 'Starting'} {run}.")
            self._active.append(_RunInProgress(run, runs.start(self._plan, run)))

    def _prune(self) -> None:
        if self._plan.flags.prune and time.monotonic() >= self._next_pruning:
            for each in self._active:
                each.is_pruned = each.is_pruned or self._study.should_prune(each.run)
            self._next_pruning = time.monotonic() + _PRUNE_SECONDS

    def _record(self, ended: _RunInProgress) -> None:
        run, child = ended.run, ended.child
        if not self._study.outcome(run):
            if ended.is_pruned:
                RunOutcome(PRUNED, {}).write(run.folder)
            elif not self._signal:
                RunOutcome(FAILED, {}, _cause(child)).write(run.folder)
        self._active.remove(ended)
        self._study.release(run)
        match self._study.outcome(run):
            case RunOutcome(state, scores, _) if state == FINISHED:
                log.info(f"Finished {run}: {self._plan.tag} {scores[self._plan.tag]:.5g}.")
            case RunOutcome(state, _, cause) if state == FAILED:
                log.warning(f"{run} has failed: {compare.printable(cause).rstrip('.')}. See {run.folder / runs.LOG}.")
            case RunOutcome():
                log.info(f"Pruned {run}.")


def _cause(child: children.Child) -> str:
    """In one line. The cause of a worker's failure is at the end of its traceback."""
    if child.result is None:
        return f"it {child.fate}"
    if not child.result:
        return "it stopped before its end, or its last evaluation failed"
    first, *rest = str(child.error).strip().splitlines() or [""]
    return " ".join([first[:300], *(line.strip()[:300] for line in rest[-1:])])


def _summarise(plan: Plan, study: Study) -> Counter[str | None]:
    """Prints the settings, the best first, and returns how many runs are in each state. None is for those not over."""
    sign = 1 if lower_is_better(plan.tag) else -1
    total: Counter[str | None] = Counter()
    rows = []
    for group in study.runs():
        states, scores = Counter(map(study.state, group)), study.scores(group)
        if study.state(group[0]) == PRUNED:  # Its other seeds are not owed, and any that did finish are no fair sample.
            states, scores = Counter({PRUNED: len(group)}), []
        total += states
        mean = statistics.fmean(scores) if scores else 0.0
        cells = [
            compare.printable(shell_flags(group[0].setting)) or plan.command,
            ", ".join(f"{count} {state or 'unfinished'}" for state, count in states.items()),
            compare.with_interval(mean, compare.bootstrap(np.array(scores), np.mean)) if scores else "",
        ]
        # A mean that lacks seeds is that of the survivors, so it ranks below all whole ones.
        rows.append(((len(scores) < len(group), not scores, sign * mean), cells, group[0]))
    rows.sort(key=lambda row: row[0])
    show(compare.aligned([[compare.heading(plan.tag), "runs", "mean [95%]"], *(cells for _, cells, _ in rows)]))
    if whole := [first for (is_partial, *_), _, first in rows if not is_partial]:
        _show_best(plan, whole[0], rivals=len(rows) - 1, ties=sum(rank == rows[0][0] for rank, *_ in rows[1:]))
    outcomes = filter(None, (study.outcome(run) for group in study.runs() for run in group))
    for cause, count in Counter(it.cause for it in outcomes if it.state == FAILED).most_common(_MOST_CAUSES):
        log.warning(f"{count} run(s) failed: {compare.printable(cause)}")
    if total[FAILED]:
        log.info(f"A run's output is in its {runs.LOG}. The same command tries those that failed again.")
    return total


def _show_best(plan: Plan, best: SweepRun, rivals: int, ties: int) -> None:
    # A resumed run's flags.txt has only the time that was left to it.
    limit = {name: x for name, x in {**plan.fixed, **best.setting}.items() if name == "max_seconds"}
    same = {"flagfile": best.folder / "flags.txt", **limit}
    tag = {"tag": plan.tag} if plan.flags.tag else {}
    beside = plan.folder.resolve() if plan.folder.name in ("", "..") else plan.folder
    if rivals:
        show(f"\nThe best setting is {shell_flags(best.setting)}{f', tied with {ties} more' if ties else ''}.")
    show(f"  Repeat its first run:  tfdist {plan.command} {shell_flags(same | {'run_dir': f'{beside}_again'})}")
    if rivals:
        fresh = {
            "seed": (plan.seed(plan.size - 1, 0) + MAX_SEEDS) % 2**31,
            "seeds": max(plan.flags.seeds, _FRESH_SEEDS),
        }
        if TRAINERS[plan.command].validates:
            fresh["val_seed"] = plan.fixed.get("val_seed", VAL_SEED) % 2**31 + 2
        flags = shell_flags(same | fresh | tag | {"run_dir": f"{beside}_best"})
        show(f"Its score is optimistic, since it was picked from {rivals + 1} settings by that very score.")
        show(f"  Measure it afresh:     tfdist sweep {plan.command} {flags}")
    by = shell_flags(({"by": plan.plotted} if plan.axes else {}) | tag)
    show(f"  See all runs:          tfdist compare {shlex.quote(str(plan.folder))} {by}".rstrip())
