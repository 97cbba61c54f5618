"""Where one worker's CPU time goes, without a cluster."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np

import tfdist
from tfdist.cluster import tensorflow_setup
from tfdist.settings import Sources


def use_one_core() -> None:
    """Sets this process up as a worker of a two-core cluster is. Call it before importing a trainer."""
    tensorflow_setup.quiet_tensorflow()
    tensorflow_setup.claim_devices(cores=1, gpu=None)
    tensorflow_setup.one_blas_thread()


def lone_worker(system: Any, **flags: Any) -> Any:
    """The worker that a new run with these flags has, on fresh weights."""
    from tfdist.cluster.replica import Replica
    from tfdist.training import startup

    config = startup.settle(system, Sources(system.config_class, flags), None)
    replicas = {group.name: Replica(group) for group in system.groups(config)}
    return system.new_worker(config, tfdist.WorkerContext(0, 1, replicas, np.random.default_rng(0)))


@contextlib.contextmanager
def cpu_seconds(parts: Mapping[str, Sequence[tuple[object, str]]]) -> Iterator[dict[str, float]]:
    """The block's CPU time in each part's methods, given as (owner, name), and as `the_rest` outside them."""
    spent = dict.fromkeys(parts, 0.0)

    def timed(function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            began = time.process_time()
            result = function(*arguments, **keywords)
            spent[part] += time.process_time() - began
            return result

        return wrapper

    with contextlib.ExitStack() as stack:
        for part, methods in parts.items():
            for owner, name in methods:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), part)))
        began = time.process_time()
        yield spent
        spent["the_rest"] = time.process_time() - began - sum(spent.values())


def breakdown(spent: Mapping[str, float], steps: int, multiply_adds: float) -> dict[str, Any]:
    """Microseconds for each step; and one core's ceiling, from the simulator and the multiply-adds alone."""
    seconds = {**spent, "arithmetic_alone": multiply_adds / _multiply_adds_per_second()}
    return {
        "us_per_step": {part: round(1e6 * value / steps, 2) for part, value in seconds.items()},
        "steps_per_cpu_second": round(steps / sum(spent.values())),
        "ceiling": round(steps / (seconds["simulator"] + seconds["arithmetic_alone"])),
    }


def _multiply_adds_per_second(side: int = 1024, repeats: int = 20) -> float:
    """One core's speed on a large matrix product."""
    matrix = np.ones((side, side), np.float32)
    began = time.process_time()
    for _ in range(repeats):
        matrix @ matrix
    return repeats * side**3 / (time.process_time() - began)
