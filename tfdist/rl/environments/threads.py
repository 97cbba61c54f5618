"""`--env_threads`: simulators that spend their time waiting, each on a thread, so that they wait at the same time."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

import gymnasium
import numpy as np

from tfdist.cluster import host
from tfdist.console import muted
from tfdist.errors import UserError
from tfdist.process import watchdog
from tfdist.process.helper_thread import HelperThread, close_all, results
from tfdist.rl.environments.base import EnvList, Episode, StepResult, TrackedEnv, WorkerEnvs
from tfdist.rl.environments.independent_rows import IndependentEnvs
from tfdist.rl.evaluation import DEFAULT_EPISODES
from tfdist.rl.model import Trial

T = TypeVar("T")


class ThreadedEnvs(EnvList, WorkerEnvs, IndependentEnvs):
    """An `EnvList` in which row n belongs to thread n % `threads`. Only that thread ever calls its environment."""

    def __init__(self, make: Callable[[], gymnasium.Env], seed: Callable[[int], int], threads: int) -> None:
        """`make` builds an environment, and `seed` gives each row's seed."""
        super().__init__()
        self._make, self._seed, self._most_threads = make, seed, threads
        self._threads: list[HelperThread] = []

    def submit(self, row: int, job: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._thread_of(row).submit(_as_environment, job, *arguments)

    def resize(self, count: int) -> None:
        self._threads += [HelperThread() for _ in range(len(self._threads), min(count, self._most_threads))]
        # The first is built alone. It shows any mistake, and the others share the moments of its wrappers.
        if count and not self._rows:
            results([self.submit(0, lambda seed: self.add(self._open(0), seed), self._seed(0))])
        self._rows += results([self.submit(row, self._build, row, self._seed(row)) for row in range(len(self), count)])

    def step(self, actions: np.ndarray, rows: np.ndarray) -> StepResult:
        step = super().step
        each = results([self.submit(row, step, actions[n : n + 1], rows[n : n + 1]) for n, row in enumerate(rows)])
        if len(each) == 1:  # This is how a collector steps them, so it is kept quick.
            return each[0]
        return StepResult(*map(np.concatenate, zip(*(result[:4] for result in each), strict=True)))

    def reset(self, rows: np.ndarray) -> list[Episode]:
        return [game for game in results([self.submit(row, self[row].restart) for row in rows.tolist()]) if game]

    def set_attr(self, name: str, value: Any) -> None:
        self._ask_each(lambda env: env.set_wrapper_attr(name, value))

    def get_attr(self, name: str) -> list[Any]:
        return self._ask_each(lambda env: env.get_wrapper_attr(name))

    def call(self, name: str, *arguments: Any, **keywords: Any) -> list[Any]:
        def call(env: gymnasium.Env) -> Any:
            found = env.get_wrapper_attr(name)
            return found(*arguments, **keywords) if callable(found) else found

        return self._ask_each(call)

    def close(self) -> None:
        threads, self._threads = self._threads, []
        close_all(threads)

    def _thread_of(self, row: int) -> HelperThread:
        return self._threads[row % self._most_threads]

    def _open(self, row: int) -> gymnasium.Env:
        return self._thread_of(row).opened.enter_context(self._make())

    def _build(self, row: int, seed: int) -> TrackedEnv:
        return EnvList([self._open(row)], [seed], self._normalisers)[0]

    def _ask_each(self, question: Callable[[gymnasium.Env], T]) -> list[T]:
        def ask(row: int) -> T:
            with watchdog.timed("a request to its environment"):
                return question(self[row].env)

        return results([self.submit(row, ask, row) for row in range(len(self))])


def play_on_threads(play: Callable[[Trial], Iterable[T]], trial: Trial, threads: int) -> list[T]:
    """The outcomes of the trial's games, which `play` yields one by one from an environment that it builds.

    Each thread's number of games is fixed beforehand. Taking the first games to end would favour the short ones.
    """
    episodes = trial.episodes or DEFAULT_EPISODES
    count = min(threads, episodes)
    if count < 2 or trial.record:
        return list(play(trial))
    seeds = [trial.seed, *np.random.default_rng(trial.seed).integers(2**31, size=count - 1).tolist()]
    is_over = threading.Event()

    def play_share(index: int) -> list[T]:
        share, outcomes = dataclasses.replace(trial, episodes=len(range(index, episodes, count)), seed=seeds[index]), []
        with muted() if index else contextlib.nullcontext():
            for outcome in play(share):
                outcomes.append(outcome)
                if is_over.is_set():  # Another thread has failed.
                    break
        return outcomes

    helpers = [HelperThread() for _ in seeds]
    try:
        shares = results([helper.submit(_as_environment, play_share, index) for index, helper in enumerate(helpers)])
    finally:
        is_over.set()
        close_all(helpers)
    return [outcome for share in shares for outcome in share]


def _as_environment(job: Callable[..., T], *arguments: Any) -> T:
    """Does a job on an environment's thread, under the same guard against `os._exit` as on the worker's own."""
    try:
        with host.at_work():
            return job(*arguments)
    except Exception as error:
        if "main thread" in str(error) and not isinstance(error, UserError):
            raise UserError(f"{error}. Give --env_threads=0, and more --num_workers in its place.") from error
        raise
