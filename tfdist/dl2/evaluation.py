"""Whole traces under a policy."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tfdist.cluster.config import usable_cores
from tfdist.dl2.config import PolicySettings
from tfdist.dl2.decisions.actor import Decisions, TraceActor
from tfdist.dl2.decisions.folded_policy import fold
from tfdist.dl2.methods import method_of, network_of
from tfdist.dl2.simulator.simulation import TraceOutcome
from tfdist.dl2.simulator.traces import Trace
from tfdist.nn.layout import Arrays

T = TypeVar("T")


def run_policy(settings: PolicySettings, weights: Arrays, traces: Sequence[Trace], seed: int) -> list[TraceOutcome]:
    """A policy on each trace."""
    return on_all_cores(lambda number: play(settings, weights, traces[number], seed, number), len(traces))


def on_all_cores(function: Callable[[int], T], count: int) -> list[T]:
    """`function` of 0 to `count` - 1. The compiled loops run without the GIL, so threads suffice."""
    pool = concurrent.futures.ThreadPoolExecutor(usable_cores())
    try:
        return list(pool.map(function, range(count)))
    finally:
        pool.shutdown(cancel_futures=True)


def play(
    settings: PolicySettings,
    weights: Arrays,
    trace: Trace,
    seed: int,
    number: int,
    watch: Callable[[TraceActor, Decisions], None] | None = None,
) -> TraceOutcome:
    """A policy on the trace at position `number`. `watch` sees each slot's decisions before the jobs run."""
    policy = fold(network_of(settings), weights)
    actor = method_of(settings).actor(settings, trace, np.random.default_rng([seed, number]), record=watch is not None)

    def schedule(*_: object) -> None:
        decisions = actor.schedule(policy)
        if watch:
            watch(actor, decisions)

    return actor.simulation.run(schedule, "DL2")
