"""Shared memory, through which the workers of one machine pass the large shards of an all-reduce.

gRPC copies a message several times on its way, on the very cores that are computing the rest of the gradient. Here a
worker copies its shards once, into memory that the others have mapped, and the round carries only their places. That
memory is a file without a name, so nothing is left of it however the workers end.
"""

import contextlib
import math
import mmap
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np


class SharedShards:
    """A buffer of each worker's, which only that worker writes. `size` is the most bytes that one round may carry.

    Rounds use the two halves of a buffer in turn. A worker that begins a round has finished reading the last one, so
    once a round is over, the half of the round before it is free.
    """

    def __init__(self, buffers: Sequence[np.ndarray], rank: int) -> None:
        self._buffers, self._rank, self.size = buffers, rank, len(buffers[rank]) // 2
        self._half = 0

    @classmethod
    def connect(cls, size: int, rank: int, tell_all: Callable[[Any], list[Any]]) -> Self | None:
        """None unless every worker can map every other's buffer. `tell_all` gives each worker's argument to all."""
        name, address = f"tfdist-{secrets.token_hex(16)}", None
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has such files, and it may limit them.
                file = stack.enter_context(os.fdopen(os.memfd_create(name), "r+b"))
                file.truncate(2 * math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE)
                own = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
                address = [os.getpid(), file.fileno(), name]
            addresses = tell_all(address)
            buffers = [buffer for each in addresses if each and (buffer := _map(*each)) is not None]
            if not all(tell_all(len(buffers) == len(addresses))):
                return None
        buffers[rank] = own  # The other mappings are read-only.
        return cls(buffers, rank)

    def write(self, shards: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Stores a round's shards, and gives the place of each. A shard that goes to many is stored once."""
        self._half = 1 - self._half
        start, places = self._half * self.size, {}
        for shard in shards:
            if id(shard) not in places:
                self._buffers[self._rank][start : start + shard.nbytes] = shard.view(np.uint8)
                places[id(shard)] = np.array([start, start := start + shard.nbytes], np.int64).view(np.uint8)
        return [places[id(shard)] for shard in shards]

    def read(self, rank: int, place: np.ndarray) -> np.ndarray:
        """The bytes that a worker has stored there. They last until this worker begins its next round."""
        return self._buffers[rank][slice(*place.view(np.int64))]


def _map(pid: int, descriptor: int, name: str) -> np.ndarray | None:
    """Another worker's buffer, or None if that worker is on another machine or in another container."""
    process = Path("/proc", str(int(pid)))
    link = process / "fd" / str(int(descriptor))
    try:
        # Network namespaces stand for separate machines in tests and in studies of slow links.
        is_neighbour = (process / "ns/net").readlink() == Path("/proc/self/ns/net").readlink()
        if not (is_neighbour and link.readlink() == Path(f"/memfd:{name} (deleted)")):
            return None
        with link.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError:
        return None
