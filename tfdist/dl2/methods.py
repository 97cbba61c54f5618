"""The two ways to decide and learn on the original's simulator: the original's, and `--bidding`."""

from typing import Any, NamedTuple

from tfdist.dl2.agents import DL2Agent, Explorer, Imitator
from tfdist.dl2.bidding import Bidder, BiddingActor, BiddingNetwork, BidImitation, BidQLearning
from tfdist.dl2.config import POLICY, PolicySettings
from tfdist.dl2.decisions.actor import TraceActor
from tfdist.dl2.losses import ActorCriticObjective, Imitation, Objective
from tfdist.dl2.network import PolicyNetwork, ValueNetwork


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
