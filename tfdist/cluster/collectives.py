"""What the workers of one `Session.submit_each` can do together.

They do it in numbered rounds, in which each has one parcel of bytes for every other. A worker holds no connection: it
leaves its parcels in its own mailbox and waits. The executor carries them from there, as `rounds` describes.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster import rpc
from tfdist.errors import Abandoned
from tfdist.nn.layout import aligned_empty
from tfdist.process import watchdog

Parcels = Sequence[np.ndarray]

_PARCEL_BYTES = 1 << 26  # Anything longer takes several rounds, so no size is too large for a message.
_DIRECT_BYTES = 1 << 20  # To send this much in all costs less than a second round.
_NOTHING = np.zeros(0, np.uint8)


class Closed(Abandoned):
    """No more rounds will come: a worker has failed, or the coordinator is gone."""


class Mailbox:
    """One worker's end of one coordinator's rounds. Every method waits until it is served, or raises `Closed`."""

    def __init__(self) -> None:
        self._rounds = itertools.count()
        self._outgoing: dict[int, Parcels] = {}
        self._incoming: dict[int, Parcels] = {}
        self._changed = threading.Condition()
        self._closed = False
        self.is_waiting = False  # Whether its worker is waiting for the others.

    def swap(self, parcels: Parcels) -> Parcels:
        """Takes part in the next round: gives a parcel for each rank, and gets one from each."""
        number = next(self._rounds)
        self._put(self._outgoing, number, parcels)
        self.is_waiting = True
        try:
            with watchdog.timed(None):
                return self._get(self._incoming, number)
        finally:
            self.is_waiting = False

    def take(self, number: int) -> Parcels:
        """What the worker sends in that round."""
        return self._get(self._outgoing, number)

    def deliver(self, number: int, parcels: Parcels) -> None:
        """Gives the worker what it receives in that round."""
        self._put(self._incoming, number, parcels)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _put(self, box: dict[int, Parcels], number: int, parcels: Parcels) -> None:
        with self._changed:
            box[number] = parcels
            self._changed.notify_all()

    def _get(self, box: dict[int, Parcels], number: int) -> Parcels:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or number in box)
            if self._closed:
                raise Closed
            return box.pop(number)


class Peers:
    """The workers that run the present unit. All of them must make the same calls, in the same order.

    Attributes:
        rank: This worker's place among those that are present, from 0 and without gaps.
        count: How many they are.
        has_sent: Whether the others have heard from this worker, which then cannot begin the unit again alone.
    """

    def __init__(self, rank: int = 0, count: int = 1, mailbox: Mailbox | None = None) -> None:
        self.rank, self.count, self.has_sent = rank, count, False
        self._mailbox = mailbox or Mailbox()

    def sum(self, array: np.ndarray) -> np.ndarray:
        """The sum of every worker's array, the same on all to the last bit."""
        if self.count == 1:
            return array
        parts = np.array_split(np.ravel(array), max(1, math.ceil(array.nbytes / _PARCEL_BYTES)))
        return _joined([piece for part in parts for piece in self._sum(part)]).reshape(array.shape)

    def exchange(self, values: Sequence[Any]) -> list[Any]:
        """Sends `values[rank]` to each rank, and returns what each has sent here. Values are as a unit's results."""
        if self.count == 1:
            return list(values)
        outgoing = [rpc.encode(None if rank == self.rank else value) for rank, value in enumerate(values)]
        longest = np.array([max(map(len, outgoing))], np.int64).view(np.uint8)  # So all know how many rounds it takes.
        first = self._swap([np.concatenate([message[:_PARCEL_BYTES], longest]) for message in outgoing])
        rounds: list[Parcels] = [[parcel[:-8] for parcel in first]]
        for start in range(_PARCEL_BYTES, max(parcel[-8:].view(np.int64)[0] for parcel in first), _PARCEL_BYTES):
            rounds.append(self._swap([message[start : start + _PARCEL_BYTES] for message in outgoing]))
        received = [rpc.decode(_joined(pieces)) for pieces in zip(*rounds, strict=True)]
        received[self.rank] = values[self.rank]
        return received

    def gather(self, value: Any) -> list[Any] | None:
        """Every worker's value on the first of them, and None on the others."""
        values = self.exchange([value if rank == 0 else None for rank in range(self.count)])
        return values if self.rank == 0 else None

    def _sum(self, vector: np.ndarray) -> Parcels:
        """The sum, in pieces. Each worker adds up one of them, so its traffic does not grow with their number."""
        if self.count == 2 or vector.nbytes * self.count <= _DIRECT_BYTES:
            return [_added(self._swap([vector] * self.count))]
        return self._swap([_added(self._swap(np.array_split(vector, self.count)))] * self.count)

    def _swap(self, vectors: Parcels) -> Parcels:
        """One round. The vector for this worker itself stays here."""
        self.has_sent, own = True, vectors[self.rank]
        parcels = [_NOTHING if rank == self.rank else vector.view(np.uint8) for rank, vector in enumerate(vectors)]
        return [own if rank == self.rank else x.view(own.dtype) for rank, x in enumerate(self._mailbox.swap(parcels))]


def _added(vectors: Parcels) -> np.ndarray:
    total = aligned_empty(len(vectors[0]), dtype=vectors[0].dtype)
    return functools.reduce(functools.partial(np.add, out=total), vectors)


def _joined(pieces: Parcels) -> np.ndarray:
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate(pieces, out=aligned_empty(sum(map(len, pieces)), dtype=pieces[0].dtype))


STARTED_AHEAD = 4
# In place of a parcel or a receipt, which are vectors. An op that failed could take the chief's save down with it.
_CLOSED = np.zeros((0, 0), np.uint8)


def start_on_cluster(devices: Sequence[str], token: str, on_failure: Callable[[], object]) -> None:
    """Runs rounds until one fails."""

    def one_round(message: tf.Tensor) -> list[tf.Tensor]:
        sent, receipts = [], []
        for device in devices:
            with tf.device(device):
                sent.append(rpc.call_unordered([message], len(devices)))
        for rank, device in enumerate(devices):
            with tf.device(device):
                receipts += rpc.call_unordered([message, *(parcels[rank] for parcels in sent)], 1)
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


def serve(mailbox: Mailbox, number: int, count: int, parcels: Parcels) -> list[np.ndarray]:
    """A worker's two calls in such a round, among `count` workers. The first brings no parcels."""
    if not parcels:
        try:
            return list(mailbox.take(number))
        except Closed:
            return [_CLOSED] * count
    if any(parcel.ndim == _CLOSED.ndim for parcel in parcels):
        mailbox.close()
        return [_CLOSED]
    mailbox.deliver(number, parcels)
    return [np.zeros(0, np.uint8)]


def start_on_threads(mailboxes: Sequence[Mailbox]) -> None:
    """Runs rounds among the workers of this process, until a mailbox closes."""

    def one_round(number: int) -> None:
        sent = [mailbox.take(number) for mailbox in mailboxes]
        for rank, mailbox in enumerate(mailboxes):
            mailbox.deliver(number, [parcels[rank] for parcels in sent])

    def run() -> None:
        with contextlib.suppress(Closed):
            for number in itertools.count():
                one_round(number)

    threading.Thread(target=run, daemon=True).start()
