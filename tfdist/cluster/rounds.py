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
                function(tf.constant(messages.encode(["round", {"token": token, "number": number}])))
        on_failure()

    for first in range(STARTED_AHEAD):
        threading.Thread(target=run, args=[first], daemon=True).start()


def serve(mailbox: Mailbox, number: int, parcels: Parcels) -> list[np.ndarray]:
    """A worker's two calls in such a round. The first brings no parcels."""
    if not parcels:
        return list(mailbox.take(number))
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
