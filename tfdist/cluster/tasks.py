"""The processes of a cluster: their addresses, how one is started, and how often it may be started again."""

import collections
import dataclasses
import functools
import ipaddress
import time
from typing import Any

from tfdist.cluster import tensorflow_setup
from tfdist.cluster.config import RESTART_WINDOW_SECONDS
from tfdist.process import private_network
from tfdist.process.children import Child, Main
from tfdist.process.private_network import PrivateNetwork
from tfdist.settings import registry


@dataclasses.dataclass(frozen=True)
class Task:
    """One process of a cluster."""

    job: str
    index: int
    host: str
    port: int

    @property
    def name(self) -> str:
        return "chief" if self.job == "chief" else f"{self.job} {self.index}"

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"{self.name} at {self.address}"


def start_process(name: str, function: Main, network: PrivateNetwork | None = None) -> Child:
    """Runs `function` in a child that has TensorFlow and this process's flags.

    The child is forked where that is safe, since sharing the imported TensorFlow saves seconds and most of its memory.
    """
    main = functools.partial(_with_tensorflow, function, registry.snapshot())
    join = functools.partial(private_network.join, network.entrance) if network else None
    with private_network.spawning_into(network.entrance if network else None):
        return Child(name, main, fork=tensorflow_setup.can_fork(), prepare=join)


def _with_tensorflow(function: Main, flags: Any) -> int:
    tensorflow_setup.quiet_tensorflow()
    registry.adopt(flags)
    return function()


class RestartBudget:
    """Allows so many restarts in any ten minutes: a crash loop ends, and a week-long run survives the odd fault."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._hung_seconds = 0.0
        self._times: collections.deque[float] = collections.deque()

    def take(self, hung_seconds: float = 0.0) -> bool:
        """Counts a restart, and returns False if none was left.

        The time spent waiting for a hung call is not part of the ten minutes, or a loop of hangs would never end.
        """
        self._hung_seconds += hung_seconds
        now = time.monotonic() - self._hung_seconds
        while self._times and now - self._times[0] > RESTART_WINDOW_SECONDS:
            self._times.popleft()
        if len(self._times) >= self._limit:
            return False
        self._times.append(now)
        return True
