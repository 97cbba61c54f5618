"""Divides a worker's time among simulating, acting, learning and waiting.

The worker's thread is always in exactly one phase, so the phases add up to its whole time. Between units of work it
waits. Inside a unit it learns, except where some code marks another `phase`. A mark on any other thread has no effect.
"""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, TypeVar

S = TypeVar("S")
T = TypeVar("T")

SIMULATING, ACTING, LEARNING, WAITING = "simulating", "acting", "learning", "waiting"
EVALUATING = "evaluating"
PLAYING = "simulating and acting"  # For a compiled loop that does both, inside which no clock can be read.


class Stopwatch:
    """The times of one worker, from when it is built.

    Attributes:
        acted: The seconds of the present phase that a policy has taken. Adding to it is cheaper than two switches.
    """

    def __init__(self) -> None:
        self.acted = 0.0
        self._phase, self._since = WAITING, perf_counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._methods: set[str] = set()
        self._was_start_up = True

    @contextlib.contextmanager
    def unit(self, method: str, is_first_step: bool) -> Iterator[dict[str, Any]]:
        """Times a unit. Afterwards the dictionary has the `seconds` of each phase since the last, and `is_start_up`.

        Workers may compile in their first call of a method, and the chief does in its first step. Such a unit is
        start-up, and so is the wait on either side of it, which is left out.
        """
        is_start_up = is_first_step or method not in self._methods
        self.switch(LEARNING)
        if is_start_up or self._was_start_up:
            self._seconds.clear()
        self._methods.add(method)
        self._was_start_up = is_start_up
        times, token = {"is_start_up": is_start_up, "seconds": self._seconds}, _current.set(self)
        try:
            yield times
        finally:
            _current.reset(token)
            self.switch(WAITING)
            self._seconds = collections.defaultdict(float)

    def switch(self, phase: str) -> str:
        """Begins a phase, and returns the one that this ends."""
        ended, now = self._phase, perf_counter()
        self._seconds[ended] += now - self._since - self.acted
        if self.acted:
            self._seconds[ACTING] += self.acted
        self._phase, self._since, self.acted = phase, now, 0.0
        return ended


_current = contextvars.ContextVar("stopwatch", default=Stopwatch())  # noqa: B039 (nobody reads the default's times)


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Counts a block as that phase. As a decorator, it counts each call of a function."""
    stopwatch = _current.get()
    outer = stopwatch.switch(name)
    try:
        yield
    finally:
        stopwatch.switch(outer)


def as_acting(policy: Callable[[S], T]) -> Callable[[S], T]:
    """Counts each call of the policy as acting. It costs a tenth of what `phase` does, since it runs at every step."""

    def timed(seen: S) -> T:
        began = perf_counter()
        decision = policy(seen)
        _current.get().acted += perf_counter() - began
        return decision

    return timed
