"""Carrying the parcels of `peers` from mailbox to mailbox.

On a cluster a round is one TensorFlow function that spans all the workers. TensorFlow sends a tensor straight from the
task that makes it to the task that needs it, so no parcel passes through the chief or a ps. The chief keeps the next
few rounds started, so that the workers never wait for it.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfdist.cluster import messages
from tfdist.cluster.peers import Closed, Mailbox, Parcels

STARTED_AHEAD = 4
# In place of a parcel or a receipt, which are vectors. An op that failed could take the chief's save down with it.
_CLOSED = np.zeros((0, 0), np.uint8)


def start_on_cluster(devices: Sequence[str], token: str, on_failure: Callable[[], object]) -> None:
    """Runs rounds until one fails."""

    def one_round(message: tf.Tensor) -> list[tf.Tensor]:
        sent, receipts = [], []
        for device in devices:
            with tf.device(device):
                sent.append(messages.call_unordered([message], len(devices)))
        for rank, device in enumerate(devices):
            with tf.device(device):
                receipts += messages.call_unordered([message, *(parcels[rank] for parcels in sent)], 1)
        return receipts

    function = tf.function(one_round, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.uint8))

    def run(first: int) -> None:
        with contextlib.suppress(tf.errors.OpError):
            for number in itertools.count(first, STARTED_AHEAD):
                message = messages.encode(["round", {"token": token, "number": number, "count": len(devices)}])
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
