"""The policy network inside the compiled decision loop.

A slot has up to thousands of decisions, each of which depends on the one before, so they cannot be batched, and one
call into TensorFlow costs as much as a hundred of them. `fold` therefore rewrites every variant of the network as a
plain stack of matrices. `predict` skips the units that ReLU has silenced, and redoes only what a decision changed.
"""

import itertools
from typing import NamedTuple

import numpy as np

from tfdist.dl2.network import NORM_SCALE, BiddingNetwork, Norm, PolicyNetwork
from tfdist.dl2.simulator.window import EMPTY, Window
from tfdist.jit import inner, inner_vectorised
from tfdist.nn.layers import Dense
from tfdist.nn.layout import Arrays, aligned_empty

# A matrix and a bias.
_Affine = tuple[np.ndarray, np.ndarray]

# A layer's place in `FoldedPolicy.weights`, and the ranges of `FoldedPolicy.units` that it reads and writes. Its
# outputs lie right after its inputs.
_LAYER = np.dtype([("offset", "i8"), ("start", "i8"), ("inputs", "i8"), ("outputs", "i8")])
_VECTOR = 8


class FoldedPolicy(NamedTuple):
    """A folded network and its working memory. Each thread needs its own.

    Attributes:
        bidding: The network reads one job's column at a time.
        first_tanh: The first layer's activation is tanh.
        layers: A `_LAYER` for each layer.
        weights: Each layer's bias, then its matrix.
        units: The input, then each layer's activations.
        outputs: The part of `units` that holds the logits.
        bids: With `bidding`, the latest logits of all the window's jobs.
        first_sums: The first layer before its activation.
        active: Room for the positions of the inputs that are not 0.
    """

    bidding: bool
    first_tanh: bool
    layers: np.ndarray
    weights: np.ndarray
    units: np.ndarray
    outputs: np.ndarray
    bids: np.ndarray
    first_sums: np.ndarray
    active: np.ndarray


def fold(network: PolicyNetwork | BiddingNetwork, weights: Arrays) -> FoldedPolicy:
    """Prepares a policy network for `predict`."""
    stack = _stack(network, weights)
    logits = len(stack[-1][1])
    # The loops over a row are a third faster on whole, aligned vectors. So the last layer is padded to that size.
    widths = [len(bias) for _, bias in stack[:-1]] + [logits + -logits % _VECTOR]
    flat = aligned_empty(sum((1 + len(matrix)) * width for (matrix, _), width in zip(stack, widths, strict=True)))
    layers = np.zeros(len(stack), _LAYER)
    offset, end = 0, len(stack[0][0])
    for number, ((matrix, bias), width) in enumerate(zip(stack, widths, strict=True)):
        layers[number] = offset, end - len(matrix), len(matrix), width
        rows = flat[offset : offset + (1 + len(matrix)) * width].reshape(-1, width)
        rows[0, : len(bias)], rows[1:, : len(bias)], rows[:, len(bias) :] = bias, matrix, 0
        offset += rows.size
        end += width
    units = aligned_empty(end)
    units[:] = 0
    return FoldedPolicy(
        bidding=network.settings.bidding,
        first_tanh=bool(network.branches) and network.settings.first_layer_tanh,
        layers=layers,
        weights=flat,
        units=units,
        outputs=units[-widths[-1] :][:logits],
        bids=np.zeros(network.settings.num_actions, np.float32),
        first_sums=np.zeros(widths[0], np.float32),
        active=np.zeros(end + 4, np.uint32),
    )


def _stack(network: PolicyNetwork | BiddingNetwork, weights: Arrays) -> list[_Affine]:
    """The network as matrices with nothing but an activation between them."""

    def dense(layer: Dense) -> _Affine:
        kernel, bias = layer.weights
        return weights[kernel], weights[bias]

    def absorb(affine: _Affine, norms: list[Norm]) -> _Affine:
        """Makes a layer do the scale and shift of its inputs too. `norms` cover equal parts of them."""
        if not norms[0].weights:
            return affine
        shift, scale = np.hstack([[weights[name] for name in norm.weights] for norm in norms])
        return affine[0] * (scale * NORM_SCALE)[:, None], affine[1] + shift @ affine[0]

    settings, hidden = network.settings, network.hidden
    rows, columns = settings.state_shape
    branch_norms = [block.norm for block in network.branches]
    stack = [dense(hidden[0].dense)]
    stack += [absorb(dense(block.dense), [before.norm]) for before, block in itertools.pairwise(hidden)]
    if network.branches:
        matrices, biases = zip(*(dense(block.dense) for block in network.branches), strict=True)
        cells = np.arange(rows * columns).reshape(rows, columns)
        blocks = np.zeros((rows * columns, rows * columns), np.float32)
        for i, read in enumerate(cells.T if settings.job_central_representation else cells):
            blocks[read, i * len(read) : (i + 1) * len(read)] = matrices[i]
        stack[:1] = (blocks, np.concatenate(biases)), absorb(absorb(stack[0], [network.merge_norm]), branch_norms)

    if network.head:
        matrix, bias = absorb(dense(network.head), [hidden[-1].norm])
        if isinstance(network, BiddingNetwork):
            matrix, bias = network.to_logits(matrix), network.to_logits(bias)
        return [*stack, (matrix, bias)]

    # Shortcuts make one layer that reads every activation, with zeros for those that it must not see.
    kinds, units = settings.actions_per_job, settings.hidden_units
    parts = [dense(layer) for layer in network.shortcuts]
    direct = np.zeros((rows * columns, settings.num_actions), np.float32)
    for i, (matrix, _) in enumerate(parts[:columns]):
        direct[i * rows : (i + 1) * rows, i * kinds : (i + 1) * kinds] = matrix[:rows]
    direct, bias = absorb((direct, np.concatenate([bias for _, bias in parts])), branch_norms)
    deep, bias = absorb((np.hstack([matrix[-units:] for matrix, _ in parts]), bias), [hidden[-1].norm])
    return [*stack, (np.vstack([direct, np.zeros((units * (len(hidden) - 1), len(bias))), deep]), bias)]


@inner_vectorised
def forget(policy: FoldedPolicy) -> None:
    """Resets the input to zeros when a slot opens, so that the rounding errors of `_set_input` cannot pile up."""
    for i in range(policy.layers[0].inputs):
        policy.units[i] = 0
    for i in range(len(policy.first_sums)):
        policy.first_sums[i] = policy.weights[i]


@inner_vectorised
def predict(policy: FoldedPolicy, window: Window, probs: np.ndarray) -> None:
    """Writes the probability of every action. It must be called after every `observe`."""
    if policy.bidding:
        _renew_bids(policy, window)
    else:
        rows, columns = window.state.shape
        for column in window.redrawn[: window.cursor.redrawn]:
            for row in range(rows):
                _set_input(policy, row * columns + column, window.state[row, column])
        _propagate(policy)
    _softmax(policy.bids if policy.bidding else policy.outputs, probs)


@inner
def highest_bid(policy: FoldedPolicy, window: Window) -> int:
    """A bidding policy's likeliest action. It stands in for `predict`, and needs only the columns that hold jobs."""
    _renew_bids(policy, window)
    bids, best = policy.bids, 0
    columns = len(window.columns) if window.options.shuffle else min(window.cursor.waiting, len(window.columns))
    for action in range(window.options.actions_per_job * columns):
        if bids[action] > bids[best]:
            best = action
    return best if bids[best] >= bids[-1] else len(bids) - 1


@inner_vectorised
def _renew_bids(policy: FoldedPolicy, window: Window) -> None:
    """Runs the network on each column that has changed."""
    kinds = window.options.actions_per_job
    for column in window.redrawn[: window.cursor.redrawn]:
        if window.columns[column] != EMPTY:
            for row in range(len(window.state)):
                _set_input(policy, row, window.state[row, column])
            _propagate(policy)
        for kind in range(kinds):
            # A bid that cannot be granted might be so high that it leaves the others no probability.
            action = kinds * column + kind
            policy.bids[action] = policy.outputs[kind] if window.mask[action] else -np.inf


@inner_vectorised
def _set_input(policy: FoldedPolicy, position: int, value: float) -> None:
    """Changes one input, and the first layer's sums with it."""
    change, sums = value - policy.units[position], policy.first_sums
    if change != 0:
        policy.units[position] = value
        row = policy.weights[(position + 1) * len(sums) :]
        for i in range(len(sums)):
            sums[i] += change * row[i]


@inner_vectorised
def _propagate(policy: FoldedPolicy) -> None:
    """Computes every layer from the first one's sums."""
    sums, first = policy.first_sums, policy.units[policy.layers[0].inputs :]
    if policy.first_tanh:
        for i in range(len(sums)):
            first[i] = np.tanh(sums[i])
    else:
        for i in range(len(sums)):
            first[i] = max(sums[i], np.float32(0))
    for number in range(1, len(policy.layers)):
        layer = policy.layers[number]
        inputs = policy.units[layer.start : layer.start + layer.inputs]
        outputs = policy.units[layer.start + layer.inputs :][: layer.outputs]
        _multiply(inputs, policy.weights[layer.offset :], outputs, policy.active)
        if number < len(policy.layers) - 1:
            for i in range(len(outputs)):
                outputs[i] = max(outputs[i], np.float32(0))


@inner_vectorised
def _multiply(inputs: np.ndarray, weights: np.ndarray, outputs: np.ndarray, active: np.ndarray) -> None:
    """outputs = bias + inputs @ matrix, over the inputs that are not 0, four rows to a pass over the outputs."""
    width, count = len(outputs), 0
    for i in range(len(inputs)):
        active[count] = i
        count += inputs[i] != 0
    for i in range(width):
        outputs[i] = weights[i]
    matrix = weights[width:]
    for k in range(0, count - 3, 4):
        a, b, c, d = active[k], active[k + 1], active[k + 2], active[k + 3]
        xa, xb, xc, xd = inputs[a], inputs[b], inputs[c], inputs[d]
        wa, wb, wc, wd = matrix[a * width :], matrix[b * width :], matrix[c * width :], matrix[d * width :]
        for i in range(width):
            outputs[i] += xa * wa[i] + xb * wb[i] + xc * wc[i] + xd * wd[i]
    for a in active[count - count % 4 : count]:
        xa, wa = inputs[a], matrix[a * width :]
        for i in range(width):
            outputs[i] += xa * wa[i]


@inner_vectorised
def _softmax(logits: np.ndarray, probs: np.ndarray) -> None:
    """Writes the softmax of `logits` into `probs`."""
    top, total = logits[0], np.float32(0)
    for i in range(len(logits)):
        top = max(top, logits[i])
    for i in range(len(logits)):
        probs[i] = _exp(logits[i] - top)
    for i in range(len(logits)):
        total += probs[i]
    for i in range(len(logits)):
        probs[i] /= total


@inner_vectorised
def _exp(x: float) -> float:
    """e^x for x <= 0, as (e^(x / 256))^256 with a Taylor series. Unlike the C library's, a loop of these vectorises."""
    x = max(x, -105.0) / 256  # Below that, a float32 is 0.
    y = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    for _ in range(8):
        y *= y
    return y
