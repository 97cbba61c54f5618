"""The two ways to decide and learn, the original's and `--bidding`, and playing whole traces by either."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfdist.cluster.config import usable_cores
from tfdist.dl2.agents import DL2Agent, Explorer, Imitator
from tfdist.dl2.bidding import Bidder, BiddingActor, BiddingNetwork, BidImitation, BidQLearning
from tfdist.dl2.config import POLICY, PolicySettings
from tfdist.dl2.decisions.actor import Decisions, TraceActor
from tfdist.dl2.decisions.folded_policy import fold
from tfdist.dl2.losses import ActorCriticObjective, Imitation, Objective
from tfdist.dl2.network import PolicyNetwork, ValueNetwork
from tfdist.dl2.simulator.simulation import TraceOutcome
from tfdist.dl2.simulator.traces import Trace
from tfdist.nn.layout import Arrays


class Method(NamedTuple):
    """A policy, what plays it, and for SL and for RL what collects minibatches and what is minimised on them."""

    network: type[PolicyNetwork]
    actor: type[TraceActor]
    phases: dict[str, tuple[type[DL2Agent], type[Objective]]]


_ORIGINAL = Method(PolicyNetwork, TraceActor, {"SL": (Imitator, Imitation), "RL": (Explorer, ActorCriticObjective)})
_BIDDING = Method(BiddingNetwork, BiddingActor, {"SL": (Imitator, BidImitation), "RL": (Bidder, BidQLearning)})


def method_of(settings: PolicySettings) -> Method:
    """The method that the flags choose."""
    return _BIDDING if settings.bidding else _ORIGINAL


def network_of(settings: PolicySettings, scope: str = POLICY) -> Any:
    """The policy's network, or the critic's."""
    return method_of(settings).network(settings) if scope == POLICY else ValueNetwork(settings)


T = TypeVar("T")


def run_policy(settings: PolicySettings, weights: Arrays, traces: Sequence[Trace], seed: int) -> list[TraceOutcome]:
    """A policy on each trace."""
    return on_all_cores(lambda number: play(settings, weights, traces[number], seed, number), len(traces))


def on_all_cores(function: Callable[[int], T], count: int) -> list[T]:
    """`function` of 0 to `count` - 1. The compiled loops run without the GIL, so threads suffice."""
    with concurrent.futures.ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(function, range(count)))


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
