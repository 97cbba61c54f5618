"""What a learned scheduler sees of the cluster, and what its actions do.

The jobs that could take another task wait in a queue, and the first of them are the columns of the state. With `m`
actions per job, action `m * column + kind` requests a task for a column's job, and the last action is skip.
"""

from typing import NamedTuple

import numpy as np

from tfdist.dl2.simulator.cluster import (
    BUNDLE,
    PS,
    WORKER,
    NodeCluster,
    below_cap,
    dominant_share,
    remaining,
    request,
)
from tfdist.dl2.simulator.models import MODELS
from tfdist.dl2.simulator.settings import INPUTS, SORT_PRIORITIES, WindowSettings
from tfdist.jit import Record, inner

EMPTY = -1
# What an action led to. The last two end the slot.
CONTINUED, SKIPPED, INVALID = range(3)

_BY_SHARE, _BY_PROGRESS = SORT_PRIORITIES.index("Resource"), SORT_PRIORITIES.index("Progress")
# How a row encodes its input: divided by `operand`, as binary digit `operand`, or compared with `operand`.
_DIVIDED, _DIGIT, _EQUALS, _EXCEEDS = range(4)
_ROW = np.dtype([("input", "i8"), ("encoding", "i8"), ("operand", "i8")])
_CURSOR = np.dtype([("waiting", "i8"), ("changed", "i8"), ("redrawn", "i8")])
_UNSEEN = -2


class WindowOptions(NamedTuple):
    """The settings that compiled code needs."""

    actions_per_job: int
    has_skip: bool
    assign_bundle: bool
    priority: int
    shuffle: bool
    padding: float


class Window(NamedTuple):
    """A scheduler's view of one cluster. `observe` updates `redrawn`, `columns`, `state` and `mask`.

    Attributes:
        options: What never changes.
        rows: How to compute each row of the state.
        cursor: The length of the queue, the job whose column is out of date, and the length of `redrawn`.
        queue: The jobs that could take another task, in order of priority.
        shares: Each job's dominant share, as the state shows it.
        order: The column of each place in the queue.
        redrawn: The columns that the latest `observe` wrote.
        columns: The job in each column, or `EMPTY`.
        state: The network's input.
        mask: The actions that make sense. Whether the cluster has room plays no part.
    """

    options: WindowOptions
    rows: np.ndarray
    cursor: Record
    queue: np.ndarray
    shares: np.ndarray
    order: np.ndarray
    redrawn: np.ndarray
    columns: np.ndarray
    state: np.ndarray
    mask: np.ndarray


def new_window(settings: WindowSettings, num_jobs: int) -> Window:
    """A window for a trace of `num_jobs` jobs."""
    options = WindowOptions(
        actions_per_job=settings.actions_per_job,
        has_skip=settings.skip_ts,
        assign_bundle=settings.assign_bundle and settings.ps_worker,
        priority=SORT_PRIORITIES.index(settings.job_sort_priority),
        shuffle=settings.job_order_shuffle,
        padding=0.0 if settings.zero_padding else -1.0,
    )
    rows = [(INPUTS.index(name), *row) for name in settings.inputs for row in _encodings(settings, name)]
    return Window(
        options=options,
        rows=np.array(rows, _ROW),
        cursor=np.zeros(1, _CURSOR)[0],
        queue=np.zeros(num_jobs, np.int64),
        shares=np.zeros(num_jobs),
        order=np.arange(settings.sched_window_size),
        redrawn=np.zeros(settings.sched_window_size, np.int64),
        columns=np.full(settings.sched_window_size, EMPTY),
        state=np.full(settings.state_shape, options.padding, np.float32),
        mask=np.ones(settings.num_actions, bool),
    )


def _encodings(settings: WindowSettings, name: str) -> list[tuple[int, int]]:
    most = settings.max_num_workers
    if settings.unary_inputs and name == "TYPE":
        return [(_EQUALS, model + 1) for model in range(len(MODELS))]
    if settings.unary_inputs and name in ("WORKERS", "PS"):
        return [(_EXCEEDS, count) for count in range(most)]
    if settings.input_rescale:
        # This wins over `type_binary`, whose three extra rows then stay empty, as in the original.
        return [(_DIVIDED, {"TYPE": len(MODELS), "STAY": 100, "WORKERS": most, "PS": most}.get(name, 1))]
    if settings.type_binary and name == "TYPE":
        return [(_DIGIT, digit) for digit in (3, 2, 1, 0)]
    return [(_DIVIDED, 1)]


@inner
def open_window(cluster: NodeCluster, window: Window) -> None:
    """Prepares a slot that has just opened for its first decision."""
    for index in cluster.present[: cluster.now.present]:
        if window.options.assign_bundle:
            request(cluster, index, BUNDLE)
        window.shares[index] = dominant_share(cluster, cluster.jobs[index])
    line_up(cluster, window)


@inner
def line_up(cluster: NodeCluster, window: Window) -> None:
    """Builds the queue from scratch."""
    window.cursor.waiting = 0
    window.cursor.changed = _UNSEEN
    for index in cluster.present[: cluster.now.present]:
        _enqueue(cluster, window, index)
    for column in range(len(window.columns)):
        window.columns[column] = _UNSEEN


@inner
def _rank(cluster: NodeCluster, window: Window, index: int) -> tuple[float, int]:
    job = cluster.jobs[index]
    if window.options.priority == _BY_SHARE:
        return window.shares[index], job.seniority
    return remaining(job) if window.options.priority == _BY_PROGRESS else 0.0, job.seniority


@inner
def _wants_more(cluster: NodeCluster, index: int) -> bool:
    rules, job = cluster.rules, cluster.jobs[index]
    return below_cap(rules, job, WORKER) or (rules.ps_worker and below_cap(rules, job, PS))


@inner
def _enqueue(cluster: NodeCluster, window: Window, index: int) -> None:
    if not _wants_more(cluster, index):
        return
    queue, rank = window.queue, _rank(cluster, window, index)
    place = window.cursor.waiting
    while place > 0 and _rank(cluster, window, queue[place - 1]) > rank:
        queue[place] = queue[place - 1]
        place -= 1
    queue[place] = index
    window.cursor.waiting += 1


@inner
def dequeue(window: Window, index: int) -> None:
    """Takes a job out of the queue, which must hold it."""
    queue = window.queue
    place = 0
    while queue[place] != index:
        place += 1
    window.cursor.waiting -= 1
    for later in range(place, window.cursor.waiting):
        queue[later] = queue[later + 1]


@inner
def note_grant(cluster: NodeCluster, window: Window, index: int) -> None:
    """Moves a job that has gained a task to its new place in the queue, or out of it."""
    window.cursor.changed = index
    if window.options.priority == _BY_SHARE or not _wants_more(cluster, index):
        dequeue(window, index)
        _enqueue(cluster, window, index)


@inner
def observe(cluster: NodeCluster, window: Window, rng: np.random.Generator) -> None:
    """Updates the window's columns, state and mask. Call it once before each action."""
    order = window.order
    if window.options.shuffle:
        for last in range(len(order) - 1, 0, -1):
            other = int(rng.random() * (last + 1))
            order[last], order[other] = order[other], order[last]
    cursor = window.cursor
    cursor.redrawn = 0
    for place, column in enumerate(order):
        index = window.queue[place] if place < cursor.waiting else EMPTY
        if index != window.columns[column] or index == cursor.changed:
            _show(cluster, window, column, index)
            window.redrawn[cursor.redrawn] = column
            cursor.redrawn += 1


@inner
def _show(cluster: NodeCluster, window: Window, column: int, index: int) -> None:
    """Fills one column of the state, and its part of the mask, with a job or with `EMPTY`."""
    kinds, job = window.options.actions_per_job, cluster.jobs[index]
    window.columns[column] = index
    for kind in range(kinds):
        window.mask[kinds * column + kind] = index != EMPTY and below_cap(cluster.rules, job, kind)
    if index == EMPTY:
        for row in range(len(window.state)):
            window.state[row, column] = window.options.padding
    else:
        describe_job(cluster, window, index, window.state[:, column])


@inner
def describe_job(cluster: NodeCluster, window: Window, index: int, column: np.ndarray) -> None:
    """Writes what the state shows of a job."""
    job = cluster.jobs[index]
    stay = cluster.now.slot - job.arrival
    inputs = (job.model + 1.0, float(stay), remaining(job), window.shares[index], float(job.workers), float(job.ps))
    for number in range(len(window.rows)):
        row = window.rows[number]
        column[number] = _encode(inputs[row.input], row)


@inner
def _encode(value: float, row: Record) -> float:
    if row.encoding == _DIVIDED:
        return value / row.operand
    if row.encoding == _DIGIT:
        return float(int(value) >> row.operand & 1)
    return 1.0 if (value == row.operand if row.encoding == _EQUALS else value > row.operand) else 0.0


@inner
def job_of(window: Window, action: int) -> int:
    """The job that an action is about; `EMPTY` for skip and for an empty column."""
    column = action // window.options.actions_per_job
    return window.columns[column] if column < len(window.columns) else EMPTY


@inner
def has_choice(window: Window) -> bool:
    """Whether any job could take another task. If none can, the slot ends without an action."""
    return window.cursor.waiting > 0


@inner
def act(cluster: NodeCluster, window: Window, action: int) -> int:
    """Carries out an action on the latest observation, and says what it led to."""
    if window.options.has_skip and action == len(window.mask) - 1:
        return SKIPPED
    index = job_of(window, action)
    if index == EMPTY or not request(cluster, index, action % window.options.actions_per_job):
        return INVALID
    window.shares[index] = dominant_share(cluster, cluster.jobs[index])
    note_grant(cluster, window, index)
    return CONTINUED
