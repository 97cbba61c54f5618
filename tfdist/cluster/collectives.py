"""The collectives among the workers of one `Session.submit_each`: all-reduce, all-to-all and gather.

All three are built from numbered rounds of all-to-all, in which every worker has one shard of bytes for each of the
others. A worker holds no connection: it leaves its shards at its `Rendezvous` and waits there for the incoming ones.

On a cluster a round is one TensorFlow function that spans all the workers. TensorFlow sends a tensor straight from the
task that makes it to the task that needs it, so no shard passes through the chief or a ps. The chief keeps the next
few rounds started, so that the workers never wait for it. In one process, a thread hands the shards over. If
the workers are processes of one machine, an all-reduce's rounds go through `shared_memory` instead.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster import rpc
from tfdist.cluster.shared_memory import SharedShards
from tfdist.errors import Abandoned
from tfdist.nn.layout import aligned_empty
from tfdist.process import stopwatch, watchdog

Shards = Sequence[np.ndarray]

STARTED_AHEAD = 4  # The rounds that the chief keeps started.
_SHARD_BYTES = 1 << 26  # Anything longer takes several rounds, so no size is too large for a message.
_DIRECT_BYTES = 1 << 20  # Up to this much in all, sending whole vectors costs less than a second round.
_POLL_SECONDS = 0.1  # How soon a worker that waits at shared memory sees that the rounds have ended.
_NOTHING = np.zeros(0, np.uint8)
# Shards and receipts are vectors, so a matrix can say that the rounds have ended. Raising in the op instead could
# cancel the ops with which the chief saves.
_CLOSED = np.zeros((0, 0), np.uint8)


class PeersLost(Abandoned):
    """No more rounds will come: a worker has failed, or the coordinator is gone."""


class Rendezvous:
    """Where one worker's thread and the rounds of one coordinator meet. Waiting in a closed one raises `PeersLost`."""

    def __init__(self) -> None:
        self._rounds = itertools.count()
        self._outgoing: dict[int, Shards] = {}
        self._incoming: dict[int, Shards] = {}
        self._changed = threading.Condition()
        self._closed = False
        self.is_waiting = False  # Whether its worker is waiting for the others.
        self.shared: SharedShards | None = None
        self.may_share = True  # Unless the workers have tried it and failed, or are threads.

    def all_to_all(self, shards: Shards) -> Shards:
        """Takes part in the next round: gives a shard for each rank, and gets one from each."""
        number = next(self._rounds)
        self._put(self._outgoing, number, shards)
        with self._waiting():
            return self._get(self._incoming, number)

    def all_to_all_through(self, shared: SharedShards, shards: Shards) -> Shards:
        """The same in shared memory. It takes no round of the chief's, but still ends when those do."""

        def receive(rank: int) -> np.ndarray:
            with contextlib.suppress(EOFError):
                while not self._closed:
                    if (shard := shared.receive(rank, _POLL_SECONDS)) is not None:
                        return shard
            raise PeersLost

        shared.send(shards)
        with self._waiting():
            return [receive(rank) for rank in range(len(shards))]

    def take(self, number: int) -> Shards:
        """What the worker sends in that round."""
        return self._get(self._outgoing, number)

    def deliver(self, number: int, shards: Shards) -> None:
        """Gives the worker what it receives in that round."""
        self._put(self._incoming, number, shards)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self.is_waiting = True
        try:
            with watchdog.timed(None), stopwatch.phase(stopwatch.WAITING):
                yield
        finally:
            self.is_waiting = False

    def _put(self, by_round: dict[int, Shards], number: int, shards: Shards) -> None:
        with self._changed:
            by_round[number] = shards
            self._changed.notify_all()

    def _get(self, by_round: dict[int, Shards], number: int) -> Shards:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or number in by_round)
            if self._closed:
                raise PeersLost
            return by_round.pop(number)


class Peers:
    """The workers that run the present unit. All of them must make the same calls, in the same order.

    Attributes:
        rank: This worker's place among those that are present, from 0 and without gaps.
        count: How many they are.
        has_sent: Whether the others have heard from this worker, which then cannot begin the unit again alone.
    """

    def __init__(self, rank: int = 0, count: int = 1, rendezvous: Rendezvous | None = None) -> None:
        self.rank, self.count, self.has_sent = rank, count, False
        self._rendezvous = rendezvous or Rendezvous()

    @property
    def share_memory(self) -> bool:
        """Whether their sums have been going through shared memory."""
        return self._rendezvous.shared is not None

    def sum(self, array: np.ndarray) -> np.ndarray:
        """All-reduce: the sum of every worker's array, the same on all to the last bit."""
        if self.count == 1:
            return array
        parts = np.array_split(np.ravel(array), max(1, math.ceil(array.nbytes / _SHARD_BYTES)))
        return _joined([self._all_reduce(part) for part in parts]).reshape(array.shape)

    def exchange(self, values: Sequence[Any]) -> list[Any]:
        """Sends `values[rank]` to each rank, and returns what each has sent here. Values are as a unit's results."""
        if self.count == 1:
            return list(values)
        outgoing = [rpc.encode(None if rank == self.rank else value) for rank, value in enumerate(values)]
        longest = np.array([max(map(len, outgoing))], np.int64).view(np.uint8)  # Tells all how many rounds follow.
        first = self._all_to_all([np.concatenate([message[:_SHARD_BYTES], longest]) for message in outgoing])
        rounds: list[Shards] = [[shard[:-8] for shard in first]]
        for start in range(_SHARD_BYTES, max(shard[-8:].view(np.int64)[0] for shard in first), _SHARD_BYTES):
            rounds.append(self._all_to_all([message[start : start + _SHARD_BYTES] for message in outgoing]))
        received = [rpc.decode(_joined(pieces)) for pieces in zip(*rounds, strict=True)]
        received[self.rank] = values[self.rank]
        return received

    def gather(self, value: Any) -> list[Any] | None:
        """Every worker's value on the first of them, and None on the others."""
        values = self.exchange([value if rank == 0 else None for rank in range(self.count)])
        return values if self.rank == 0 else None

    def _all_reduce(self, vector: np.ndarray) -> np.ndarray:
        """The sum, in an array of its own.

        A large vector takes a reduce-scatter, in which each worker adds up one shard, and then an all-gather. So a
        worker's traffic does not grow with the number of workers.
        """
        if (shared := self._shared_for(vector)) is None:
            vector = vector.copy()  # Its caller may change it while a slower worker is still reading it.
        all_to_all = functools.partial(self._all_to_all, shared=shared)
        if self.count == 2 or vector.nbytes * self.count <= _DIRECT_BYTES:
            return _added(all_to_all([vector] * self.count))
        return _joined(all_to_all([_added(all_to_all(np.array_split(vector, self.count)))] * self.count))

    def _shared_for(self, vector: np.ndarray) -> SharedShards | None:
        """The shared memory for that vector, if it can be had. All workers come to the same answer."""
        rendezvous = self._rendezvous
        if not rendezvous.may_share:
            return None
        if rendezvous.shared is None or rendezvous.shared.size < vector.nbytes:
            rendezvous.shared = SharedShards.connect(vector.nbytes, self.rank, self.count, self._tell_all)
            rendezvous.may_share = rendezvous.shared is not None
        return rendezvous.shared

    def _tell_all(self, value: Any) -> list[Any]:
        return self.exchange([value] * self.count)

    def _all_to_all(self, vectors: Shards, shared: SharedShards | None = None) -> Shards:
        """One round. The vector for this worker itself stays here."""
        self.has_sent, own = True, vectors[self.rank]
        shards = [_NOTHING if rank == self.rank else vector for rank, vector in enumerate(vectors)]
        if shared:
            received = self._rendezvous.all_to_all_through(shared, shards)
        else:
            received = self._rendezvous.all_to_all([shard.view(np.uint8) for shard in shards])
        return [own if rank == self.rank else shard.view(own.dtype) for rank, shard in enumerate(received)]


def _added(vectors: Shards) -> np.ndarray:
    total = aligned_empty(len(vectors[0]), dtype=vectors[0].dtype)
    return functools.reduce(functools.partial(np.add, out=total), vectors)


def _joined(pieces: Shards) -> np.ndarray:
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate(pieces, out=aligned_empty(sum(map(len, pieces)), dtype=pieces[0].dtype))


def start_on_cluster(devices: Sequence[str], token: str, on_failure: Callable[[], object]) -> None:
    """Runs rounds among the workers on these devices, until one fails."""

    def one_round(message: tf.Tensor) -> list[tf.Tensor]:
        sent, receipts = [], []
        for device in devices:
            with tf.device(device):
                sent.append(rpc.call_unordered([message], len(devices)))
        for rank, device in enumerate(devices):
            with tf.device(device):
                receipts += rpc.call_unordered([message, *(shards[rank] for shards in sent)], 1)
        return receipts

    function = tf.function(one_round, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.uint8))

    def run(first: int) -> None:
        with contextlib.suppress(tf.errors.OpError):
            for number in itertools.count(first, STARTED_AHEAD):
                message = rpc.encode(["round", {"token": token, "number": number, "count": len(devices)}])
                if any(receipt.shape.rank == _CLOSED.ndim for receipt in function(tf.constant(message))):
                    break
        on_failure()

    for first in range(STARTED_AHEAD):
        threading.Thread(target=run, args=[first], daemon=True).start()


def serve(rendezvous: Rendezvous, number: int, count: int, shards: Shards) -> list[np.ndarray]:
    """A worker's side of a round. It is called without shards to give its own, and then with those that it receives."""
    if not shards:
        try:
            return list(rendezvous.take(number))
        except PeersLost:
            return [_CLOSED] * count
    if any(shard.ndim == _CLOSED.ndim for shard in shards):
        rendezvous.close()
        return [_CLOSED]
    rendezvous.deliver(number, shards)
    return [_NOTHING]


def start_on_threads(workers: Sequence[Rendezvous]) -> None:
    """Runs rounds among the workers of this process, until the rendezvous of one closes."""
    for worker in workers:
        worker.may_share = False

    def run() -> None:
        with contextlib.suppress(PeersLost):
            for number in itertools.count():
                sent = [worker.take(number) for worker in workers]
                for rank, worker in enumerate(workers):
                    worker.deliver(number, [shards[rank] for shards in sent])

    threading.Thread(target=run, daemon=True).start()
