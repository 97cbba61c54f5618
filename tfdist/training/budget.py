"""Shares a budget of global steps among asynchronous units of work."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tfdist.training.session import Session


class StepBudget:
    """Counts the steps that the units in flight are to take, so that together they do not pass the end."""

    def __init__(self) -> None:
        self._promised: dict[Future[Any], int] = {}

    def stream(self, session: Session, submit: Callable[[int, int], Future[Any]], size: int, end: int) -> Any:
        """`session.stream`, for units that return a dictionary.

        Args:
            session: The run. Its step must be before `end`.
            submit: Starts a unit, given the global step at which it begins and how many steps it is to take.
            size: The most steps of one unit. What a unit does not take is handed out again.
            end: The global step to reach.
        """

        def next_unit() -> Future[Any] | None:
            first = session.step + sum(self._promised.values())
            if first >= end:
                return None
            steps = min(size, end - first)
            unit = submit(first, steps)
            self._promised[unit] = steps
            return unit

        result = session.stream(next_unit)
        del self._promised[next(unit for unit in self._promised if unit.done() and unit.result() is result)]
        return result
