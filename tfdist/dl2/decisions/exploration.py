"""From the network's probabilities to an action: masking, sampling, exploration and injection.

Injection is the original's word for overruling the policy in training, where a job's tasks look unbalanced.
Random numbers are drawn in the original's order and by its methods, so a Mersenne Twister replays its episodes.
"""

from typing import NamedTuple

import numpy as np

from tfdist.dl2.config import LearningSettings, PolicySettings
from tfdist.dl2.simulator.cluster import BUNDLE, PS, WORKER, NodeCluster, request
from tfdist.dl2.simulator.window import EMPTY, Window, dequeue, has_choice
from tfdist.jit import Record, inner, inner_allocating

NO_ACTION = -1

_NO_INJECTION, _INJECT_WITH_BUNDLES, _INJECT_TASKS, _INJECT_SKIP = range(4)
# The flags that say how to explore.
_FLAGS = {
    "epsilon_greedy": "?",
    "job_resr_balance": "?",
    "corrected": "?",
    "varying_skip_num_workers": "?",
    "varying_ps_worker_ratio": "?",
    "sample_injection_prob": "f8",
    "min_action_prob_for_skip": "f8",
    "mask_prob": "f8",
    "probe_rate": "f8",
}
# `begin_slot` draws the last two anew for each slot.
_COUNTS = [(name, "i8") for name in ("rand_range", "injection", "enough_workers", "ratio")]
_CHOOSER = np.dtype([("training", "?"), ("greedy", "?"), ("epsilon", "f8"), *_FLAGS.items(), *_COUNTS], align=True)


class Chooser(NamedTuple):
    """How actions are picked in one episode.

    Attributes:
        rules: A `_CHOOSER`.
        counts: How often a worker, a ps task and a bundle have been chosen.
        probs: The probabilities that the latest action was drawn from.
    """

    rules: Record
    counts: np.ndarray
    probs: np.ndarray


def new_chooser(settings: PolicySettings, training: LearningSettings | None = None) -> Chooser:
    """A chooser that only follows the policy, or with `training` one that also explores."""
    rules = np.zeros(1, _CHOOSER)[0]
    rules["rand_range"] = settings.rand_range
    rules["greedy"] = settings.select_action_max_prob and not training
    rules["training"] = training is not None
    rules["injection"] = _injection(training) if training else _NO_INJECTION
    # Outside training the original still draws the random numbers for these flags' defaults, so the same is done here.
    for name in _FLAGS:
        rules[name] = getattr(training or LearningSettings, name)
    return Chooser(rules, np.zeros(3, np.int64), np.zeros(settings.num_actions))


def _injection(settings: LearningSettings) -> int:
    if not settings.inject_samples or settings.real_speed_trace != settings.ps_worker:
        return _NO_INJECTION
    if not settings.ps_worker:
        return _INJECT_SKIP
    return _INJECT_WITH_BUNDLES if settings.bundle_action else _INJECT_TASKS


@inner_allocating
def _randint(rng: np.random.Generator, low: int, high: int) -> int:
    """A number from `low` up to but excluding `high`, by the rejection rule of NumPy's legacy generator."""
    span, mask = high - low - 1, 0
    if span <= 0:
        return low
    while mask < span:
        mask = 2 * mask + 1
    while True:
        value = int(rng.integers(0, 2**32)) & mask
        if value <= span:
            return low + value


@inner
def begin_slot(chooser: Chooser, max_tasks: int, rng: np.random.Generator) -> None:
    """Draws the slot's thresholds for injection."""
    rules = chooser.rules
    rules.enough_workers = _randint(rng, 1, max_tasks) if rules.varying_skip_num_workers else 8
    rules.ratio = _randint(rng, 3, 8) if rules.varying_ps_worker_ratio else 5


@inner
def probe(cluster: NodeCluster, window: Window, rate: float, rng: np.random.Generator) -> None:
    """Gives some jobs a random allocation and no more, so that a bidding network learns what it is worth.

    Single random actions would hardly ever add up to an allocation far from the policy's own.
    """
    most = cluster.rules.max_tasks
    for place in range(window.cursor.waiting - 1, -1, -1):
        if rng.random() >= rate:
            continue
        index = window.queue[place]
        job = cluster.jobs[index]
        workers, ps = _randint(rng, 1, most + 1), _randint(rng, 1, most + 1)
        while job.workers < workers and request(cluster, index, WORKER):
            pass
        while cluster.rules.ps_worker and job.ps < ps and request(cluster, index, PS):
            pass
        dequeue(window, index)


@inner
def choose(cluster: NodeCluster, window: Window, chooser: Chooser, raw: np.ndarray, rng: np.random.Generator) -> int:
    """The action for the latest observation, given the network's output; `NO_ACTION` if there is none."""
    rules, probs, total = chooser.rules, chooser.probs, 0.0
    for i in range(len(probs)):
        probs[i] = raw[i] * window.mask[i]
        total += probs[i]
    if not (has_choice(window) and total > 0):
        return NO_ACTION
    scale = 1 / total
    for i in range(len(probs)):
        probs[i] *= scale
    if rules.greedy:
        return int(np.argmax(probs))
    if rules.training and rng.random() > rules.mask_prob:
        for i in range(len(probs)):
            probs[i] = raw[i]
    action = _first_beyond(probs, _randint(rng, 1, rules.rand_range) / rules.rand_range)
    if rules.epsilon_greedy and rng.random() < rules.epsilon:
        action = _any_plausible(chooser, action, rng)
    if rules.injection == _INJECT_SKIP:
        action = _inject_skip(cluster, window, chooser, action, rng)
    elif rules.injection != _NO_INJECTION and (not rules.corrected or rng.random() < rules.sample_injection_prob):
        if rules.injection == _INJECT_TASKS:
            action = _inject_task(cluster, window, chooser, action, rng)
        else:
            action = _help_the_poorest(cluster, window, chooser, action, rng) if rules.job_resr_balance else action
            action = _inject_task_or_bundle(cluster, window, chooser, action, rng)
    kinds = window.options.actions_per_job
    if action < kinds * len(window.columns):
        chooser.counts[action % kinds] += 1
    return action


@inner
def _first_beyond(probs: np.ndarray, threshold: float) -> int:
    total = 0.0
    for i in range(len(probs)):
        total += probs[i]
        if total > threshold:
            return i
    return 0


@inner
def _any_plausible(chooser: Chooser, action: int, rng: np.random.Generator) -> int:
    count = 0
    for prob in chooser.probs:
        count += prob > chooser.rules.min_action_prob_for_skip
    left = _randint(rng, 0, count)
    for i in range(len(chooser.probs)):
        left -= chooser.probs[i] > chooser.rules.min_action_prob_for_skip
        if left < 0:
            return i
    return action


@inner
def _may_force(window: Window, chooser: Chooser, action: int) -> bool:
    return window.mask[action] and chooser.probs[action] > chooser.rules.min_action_prob_for_skip


@inner
def _help_the_poorest(
    cluster: NodeCluster, window: Window, chooser: Chooser, action: int, rng: np.random.Generator
) -> int:
    first, fewest, most = 0, 2**31, 0
    for column in range(len(window.columns)):
        if window.columns[column] != EMPTY:
            job = cluster.jobs[window.columns[column]]
            most = max(most, job.workers + job.ps)
            if job.workers + job.ps < fewest:
                first, fewest = 3 * column, job.workers + job.ps
    unequal = fewest > 0 and most // fewest > _randint(rng, 3, 6)
    if unequal and _may_force(window, chooser, first + BUNDLE) and _may_force(window, chooser, first + WORKER):
        return first + (BUNDLE if rng.random() < 0.5 else WORKER)
    return action


@inner
def _inject_task_or_bundle(
    cluster: NodeCluster, window: Window, chooser: Chooser, action: int, rng: np.random.Generator
) -> int:
    counts, rarest = chooser.counts, WORKER
    for kind in (PS, BUNDLE):
        rarest = kind if counts[kind] < counts[rarest] else rarest
    neglected = counts[rarest] > 0 and counts[rarest] / (counts[WORKER] + counts[PS] + counts[BUNDLE]) < 0.001
    for column in range(len(window.columns)):
        if window.columns[column] == EMPTY:
            continue
        job, first = cluster.jobs[window.columns[column]], 3 * column
        if neglected and _may_force(window, chooser, first + rarest):
            return first + rarest
        if job.workers == 0 or job.ps == 0:
            return _start_idle_job(job, first, window, chooser, action, rng)
        if job.ps > chooser.rules.ratio * job.workers and rng.random() < 0.5:
            if _may_force(window, chooser, first + BUNDLE) and _may_force(window, chooser, first + WORKER):
                return first + (BUNDLE if rng.random() < 0.5 else WORKER)
        elif 2 * job.workers >= job.ps and rng.random() < 0.5:  # noqa: SIM102
            if _may_force(window, chooser, first + BUNDLE) and _may_force(window, chooser, first + PS):
                return first + (BUNDLE if rng.random() < 0.01 else PS)
    return action


@inner
def _start_idle_job(
    job: Record, first: int, window: Window, chooser: Chooser, action: int, rng: np.random.Generator
) -> int:
    bundle = job.workers + job.ps == 0 and _may_force(window, chooser, first + BUNDLE) and rng.random() < 0.5
    worker = job.workers == 0 and _may_force(window, chooser, first + WORKER)
    if chooser.rules.corrected:
        ps = job.ps == 0 and not (bundle or worker) and _may_force(window, chooser, first + PS)
        worker = worker and not bundle
    else:
        # Two defects of the original: it tests the worker's probability in place of the ps task's, and it gives a ps
        # task even where it has just chosen a worker or a bundle.
        ps = (
            job.ps == 0
            and window.mask[first + PS]
            and chooser.probs[first + WORKER] > chooser.rules.min_action_prob_for_skip
        )
    return first + PS if ps else first + WORKER if worker else first + BUNDLE if bundle else action


@inner
def _inject_task(cluster: NodeCluster, window: Window, chooser: Chooser, action: int, rng: np.random.Generator) -> int:
    ratio = chooser.rules.ratio
    for column in range(len(window.columns)):
        if window.columns[column] == EMPTY:
            continue
        job = cluster.jobs[window.columns[column]]
        for wanted, kind, chance in (
            (job.workers == 0, WORKER, 0.01),
            (job.ps == 0, PS, 0.01),
            (job.ps >= ratio * job.workers, WORKER, 0.5),
            (job.workers >= ratio * job.ps, PS, 0.5),
        ):
            if wanted and _may_force(window, chooser, 2 * column + kind) and rng.random() < chance:
                return 2 * column + kind
    return action


@inner
def _inject_skip(cluster: NodeCluster, window: Window, chooser: Chooser, action: int, rng: np.random.Generator) -> int:
    for index in window.columns:
        if index != EMPTY and cluster.jobs[index].workers <= chooser.rules.enough_workers:
            return action
    last = len(window.mask) - 1
    return last if _may_force(window, chooser, last) and rng.random() <= chooser.rules.sample_injection_prob else action
