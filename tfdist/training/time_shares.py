"""Where a run's time goes: the sum of its workers' stopwatches."""

import collections
import multiprocessing
from collections.abc import Mapping
from typing import Any

from tfdist.process.stopwatch import ACTING, EVALUATING, LEARNING, PLAYING, SIMULATING, WAITING

_WORKING = "working"
_PHASES = (SIMULATING, ACTING, PLAYING, LEARNING, EVALUATING, WAITING)


class TimeShares:
    """The seconds that the workers of one launch have spent in each phase. Coordinators share them in memory.

    Args:
        is_marked: The workers mark their phases. If not, their units count as "working" until one uses a collector.
    """

    def __init__(self, is_marked: bool) -> None:
        self._is_marked = is_marked
        self._totals = multiprocessing.RawArray("d", len(_PHASES))
        self._start_up: collections.Counter[str] = collections.Counter()
        self._recent: collections.Counter[str] = collections.Counter()
        self._evaluated = 0.0

    def note_evaluation(self, seconds: float) -> None:
        """Says that a lone worker, which takes turns with the evaluations, has just waited that long for one."""
        self._evaluated += seconds

    def add(self, seconds: dict[str, Any], is_start_up: bool) -> None:
        """Takes the times of one unit."""
        if evaluated := min(self._evaluated, seconds.get(WAITING, 0.0)):
            seconds = {
                **seconds,
                EVALUATING: seconds.get(EVALUATING, 0.0) + evaluated,
                WAITING: seconds[WAITING] - evaluated,
            }
        self._evaluated = 0.0
        (self._start_up if is_start_up else self._recent).update(seconds)

    def take_recent(self) -> dict[str, float]:
        """Each phase's share of the time since the last call, by name. It is empty during start-up."""
        recent, self._recent = self._recent, collections.Counter()
        for index, phase in enumerate(_PHASES):
            self._totals[index] += recent[phase]
        return self._shares(recent)

    def describe(self) -> str:
        """The shares that `take_recent` has seen, as whole percentages that add up to 100."""
        shares, note = self._shares(dict(zip(_PHASES, self._totals, strict=True))), "after start-up"
        if not shares:
            shares, note = self._shares(self._start_up), "with compiling, since the run was so short"
        percents = {phase: int(100 * share) for phase, share in shares.items()}
        for phase in sorted(shares, key=lambda phase: -(100 * shares[phase] % 1))[: 100 - sum(percents.values())]:
            percents[phase] += 1
        return f"{', '.join(f'{n}% {phase}' for phase, n in percents.items())} ({note})" if shares else ""

    def _shares(self, seconds: Mapping[str, float]) -> dict[str, float]:
        if not (total := sum(seconds.values())):
            return {}
        seen = {phase for phase, spent in zip(_PHASES, self._totals, strict=True) if spent or seconds.get(phase)}
        names = {} if self._is_marked or SIMULATING in seen else {LEARNING: _WORKING}
        shown = [phase for phase in _PHASES if phase in seen or phase == WAITING]
        return {names.get(phase, phase): seconds.get(phase, 0.0) / total for phase in shown}
