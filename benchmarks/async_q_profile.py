"""Where a worker's CPU time goes on Breakout, and the ceiling that the emulator and the arithmetic alone set."""

import collections
import json
import time
from collections.abc import Callable
from typing import Any

import ale_py
import numpy as np
from measure import multiply_adds_per_second

from tfdist.cluster.config import usable_cores
from tfdist.cluster.tensorflow_setup import claim_devices, quiet_tensorflow

quiet_tensorflow()

from tfdist import WorkerContext  # noqa: E402
from tfdist.async_q.actor import Actor  # noqa: E402
from tfdist.async_q.config import AsyncQConfig  # noqa: E402
from tfdist.async_q.trainer import AsyncQ  # noqa: E402
from tfdist.async_q.worker import AsyncQWorker  # noqa: E402
from tfdist.cluster.replica import Replica  # noqa: E402

UPDATES = 100
FIRST_LAYER = 20 * 20 * 16 * 8 * 8 * 4
FORWARD = FIRST_LAYER + 9 * 9 * 32 * 4 * 4 * 16 + 2592 * 256 + 256 * 4
# The online and the target network forwards, every weight's gradient, and every layer's but the input's.
MULTIPLY_ADDS_PER_STEP = 4 * FORWARD - FIRST_LAYER


def main() -> None:
    """Prints CPU milliseconds per step as JSON."""
    claim_devices(cores=1, gpu=None)
    config = AsyncQ.configure(AsyncQConfig(ep_start=0.1, ep_end=0.1), None)
    replicas = {group.name: Replica(group) for group in AsyncQ.groups(config)}
    worker = AsyncQWorker(config, WorkerContext(0, 1, replicas, np.random.default_rng(0)))
    ms: dict[str, float] = collections.defaultdict(float)

    def watch(owner: object, name: str) -> None:
        function: Callable[..., Any] = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.process_time()
            result = function(*args, **kwargs)
            ms[name] += 1000 * (time.process_time() - began) / (UPDATES * config.train_frequency)
            return result

        setattr(owner, name, timed)

    watch(ale_py.AtariEnv, "step")
    watch(ale_py.AtariEnv, "reset")
    watch(Actor, "act")
    for name in ("_forward", "_update", "learn"):
        watch(worker, name)
    worker.learn(0, UPDATES)

    simulator, arithmetic = ms["step"] + ms["reset"], 1000 * MULTIPLY_ADDS_PER_STEP / multiply_adds_per_second()
    parts = {
        "simulator": simulator,
        "preprocessing": ms["act"] - simulator,
        "acting": ms["_forward"],
        "learning": ms["_update"],
        "overhead": ms["learn"] - ms["act"] - ms["_forward"] - ms["_update"],
        "total": ms["learn"],
        "arithmetic_alone": arithmetic,
    }
    result = {
        "cpu_ms_per_step": {name: round(value, 3) for name, value in parts.items()},
        "ceiling_rate": round(1000 * usable_cores() / (simulator + arithmetic)),
        "mb_per_exchange": round(5 * 4 * replicas["online"].layout.size / 1e6, 1),  # Three vectors down, two up.
        "steps_per_exchange": config.exchange_period * config.train_frequency,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
