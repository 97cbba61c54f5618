"""Shared memory, through which the workers of one machine all-reduce.

gRPC copies a message several times on its way, and wakes several threads in three processes, on the very cores that are
computing the rest of the gradient. Here a worker copies its shards once, into memory that the others have mapped, and
tells each their place through a pipe. Neither has a name, so nothing is left of them however the workers end.
"""

import contextlib
import math
import mmap
import os
import secrets
import select
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

_PLACE_BYTES = 16  # A start and an end. A pipe delivers so short a message whole.
_LEAST_BYTES = 1 << 20  # A page costs memory only once it is written.


class SharedShards:
    """A buffer of each worker's, and a pipe from each to each. A worker writes only to its own.

    Rounds use the two halves of a buffer in turn. A worker that begins a round has finished reading the last one, so
    once a round is over, the half of the round before it is free.

    Attributes:
        size: The most bytes that one round may carry.
    """

    def __init__(self, size: int) -> None:
        self.size = math.ceil(max(size, _LEAST_BYTES) / mmap.PAGESIZE) * mmap.PAGESIZE
        self._half = 0
        self._own = np.zeros(0, np.uint8)
        self._outlets: list[int] = []
        self._sources: list[tuple[np.ndarray, int]] = []  # By rank, a buffer and the pipe from its owner.
        self._open = contextlib.ExitStack()
        weakref.finalize(self, self._open.close)

    @classmethod
    def connect(cls, size: int, rank: int, count: int, tell_all: Callable[[Any], list[Any]]) -> Self | None:
        """None unless every worker can reach every other. `tell_all` gives each worker's argument to all."""
        shared, address = cls(size), None
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has such files, and it may limit them.
            address = shared._offer(count)
        addresses = tell_all(address)
        with contextlib.suppress(OSError):
            for pid, name, memory, pipes in filter(None, addresses):
                shared._sources.append(shared._reach(pid, name, memory, pipes[rank]))
        return shared if all(tell_all(len(shared._sources) == count)) else None

    def send(self, shards: Sequence[np.ndarray]) -> None:
        """Begins a round, with a shard for each rank. A shard that goes to many is stored once."""
        self._half = 1 - self._half
        start, places = self._half * self.size, {}
        for shard, outlet in zip(shards, self._outlets, strict=True):
            if id(shard) not in places:
                self._own[start : start + shard.nbytes] = shard.view(np.uint8)
                places[id(shard)] = np.array([start, start := start + shard.nbytes], np.int64)
            os.write(outlet, places[id(shard)].tobytes())

    def receive(self, rank: int, seconds: float) -> np.ndarray | None:
        """That worker's shard, which lasts until this worker begins its next round; or None if it is not yet sent.

        Raises:
            EOFError: That worker has ended.
        """
        (buffer, inlet), poll = self._sources[rank], select.poll()
        poll.register(inlet, select.POLLIN)
        if not poll.poll(1000 * seconds):
            return None
        if not (place := os.read(inlet, _PLACE_BYTES)):
            raise EOFError
        return buffer[slice(*np.frombuffer(place, np.int64))]

    def _offer(self, count: int) -> list[Any]:
        """Makes this worker's buffer and pipes, and says where they are."""
        name = f"tfdist-{secrets.token_hex(16)}"
        memory = self._keep(os.memfd_create(name))
        os.ftruncate(memory, 2 * self.size)
        self._own = np.frombuffer(mmap.mmap(memory, 0), np.uint8)
        # The reading ends stay open here too, so that writing to a lost worker is no error.
        self._outlets = [[self._keep(end) for end in os.pipe()][1] for _ in range(count)]
        return [os.getpid(), name, memory, self._outlets]

    def _reach(self, pid: int, name: str, memory: int, pipe: int) -> tuple[np.ndarray, int]:
        """Opens what a worker offers, for reading. It fails for one on another machine or in another container."""
        process = Path("/proc", str(int(pid)))
        memory_link, pipe_link = (process / "fd" / str(int(number)) for number in (memory, pipe))
        if not (
            # Network namespaces stand for separate machines in tests and in studies of slow links.
            (process / "ns/net").readlink() == Path("/proc/self/ns/net").readlink()
            and memory_link.readlink() == Path(f"/memfd:{name} (deleted)")
            and pipe_link.is_fifo()
        ):
            raise FileNotFoundError(f"process {pid} of this machine is not that worker")
        with memory_link.open("rb") as file:
            buffer = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        return buffer, self._keep(os.open(pipe_link, os.O_RDONLY | os.O_NONBLOCK))

    def _keep(self, descriptor: int) -> int:
        self._open.callback(os.close, descriptor)
        return descriptor
