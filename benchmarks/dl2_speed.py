"""DL2's speed at the default preset, beside the original's. Run this on an idle machine.

    python benchmarks/dl2_speed.py [--speed_file=config_speed.txt]

There is one update per slot, so decisions per second depend on how many decisions the policy makes in a slot. The main
runs follow the original's recipe: RL from 200 steps of imitation. They leave out validation.
"""

import argparse
import contextlib
import json
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import measure
import numpy as np

from tfdist.cluster.tensorflow_setup import claim_devices, quiet_tensorflow
from tfdist.dl2.actor import Actor
from tfdist.dl2.config import DL2Config
from tfdist.dl2.playing import run_baseline
from tfdist.dl2.settings import POLICY
from tfdist.envs.scheduling.settings import HEURISTICS
from tfdist.envs.scheduling.simulation import Simulation
from tfdist.envs.scheduling.traces import generate_traces

ORIGINAL_RATE, ORIGINAL_UPDATES, ORIGINAL_MB = 790, 0.45, 500
TASK = ["dl2", "--training_mode=SL+RL", "--val_dataset=0"]
# Each agent keeps the batch of 256 that the original's single agent had.
TWO = ["--num_agents=2", "--mini_batch_size=256", "--nosynchronous"]
MAIN = "1 ps, 2 agents"
SHAPES = {
    MAIN: TWO,
    "1 ps, 1 agent (the default)": [],
    "1 ps, 2 agents, synchronous": [*TWO, "--synchronous"],
    "one process, 2 agents": [*TWO, "--num_workers=0"],
    "2 agents, the original's protocol": [*TWO, "--exchange_period=1"],
    "2 agents, RL from fresh weights": [*TWO, "--training_mode=RL"],
    "2 agents, with validation": [*TWO, "--val_dataset=10"],
}
WARMUP_SECONDS = 10


def emit(name: str, figures: dict[str, Any]) -> None:
    """Prints one line of results."""
    print(json.dumps({"dl2": name, **figures}), flush=True)


def train(name: str, flags: list[str], seconds: float, yardstick: float) -> measure.Measurement:
    """Measures one way to train."""
    run = measure.run([*TASK, *SHAPES[name], *flags], seconds + WARMUP_SECONDS, warmup=WARMUP_SECONDS)
    first = next((line for line in run.metrics[:-1] if line["seconds"] >= WARMUP_SECONDS), run.metrics[0])
    last = run.metrics[-1]
    gradients = (last["step"] - first["step"]) * (2 if "--synchronous" in SHAPES[name] else 1)
    updates = gradients / (last["seconds"] - first["seconds"])
    figures = {
        "times_the_original": round(measure.times_the_original(run.rate, ORIGINAL_RATE, yardstick)),
        "gradients_per_second": round(updates),
        "times_the_originals_gradients": round(measure.times_the_original(updates, ORIGINAL_UPDATES, yardstick)),
        "decisions_per_gradient": round(run.rate / updates),
        "rl_only": first["mode"] == "RL",
    }
    emit(name, run.summary() | figures)
    return run


def baselines(config: DL2Config, scale: int) -> dict[str, float]:
    """CPU-seconds of each baseline on one trace, with `scale` times the jobs, arrivals and nodes."""
    sizes = {name: scale * getattr(config, name) for name in ("tot_num_jobs", "max_arrvs_per_ts", "cluster_num_nodes")}
    config = config.replace(**sizes)
    traces, figures = generate_traces(config, config.seed, 1), {}
    for name in HEURISTICS:
        began = time.process_time()
        [outcome] = run_baseline(config, name, traces, config.seed)
        figures[name] = time.process_time() - began
        figures["grants"] = figures.get("grants", 0) + int(outcome.slots["grants"].sum())
    return {name: round(value, 3) for name, value in (figures | {"all": sum(map(figures.get, HEURISTICS))}).items()}


def _timing(function: Callable[..., Any], seconds: dict[str, float], part: str) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        began = time.process_time()
        result = function(*args)
        seconds[part] += time.process_time() - began
        return result

    return timed


def profile(config: DL2Config, steps: int) -> dict[str, Any]:
    """Where the CPU time of one worker goes, without a cluster."""
    from tfdist.cluster.replica import Replica
    from tfdist.cluster.worker import WorkerContext
    from tfdist.dl2.trainer import DL2

    claim_devices(1, gpu=None)
    replicas = {group.name: Replica(group) for group in DL2.groups(config)}
    worker = DL2.worker_class(config, WorkerContext(0, 1, replicas, np.random.default_rng(0)))
    worker.learn(0, config.sl_steps, 1, 0, False)
    worker.learn(config.sl_steps, 10, 1, 0, False)
    phase = worker._phases["RL"]
    timed = {
        "deciding": [(Actor, "schedule")],
        "running_jobs": [(Simulation, "open_slot"), (Simulation, "close_slot")],
        "replay": [(phase.agent.memory, name) for name in ("store", "sample", "reprioritise")],
        "update": [(phase, "_update")],
    }
    parts = dict.fromkeys(timed, 0.0)
    with contextlib.ExitStack() as stack:
        for part, places in timed.items():
            for owner, name in places:
                stack.enter_context(mock.patch.object(owner, name, _timing(getattr(owner, name), parts, part)))
        began = time.process_time()
        decisions = worker.learn(config.sl_steps + 10, steps, 1, 0, False)["decisions"]
        parts["other"] = time.process_time() - began - sum(parts.values())
    floats = sum(replica.layout.size for replica in replicas.values())
    return {
        "decisions_per_step": round(decisions / steps),
        "cpu_ms_per_step": {name: round(1000 * value / steps, 2) for name, value in parts.items()},
        "ceiling_per_core": round(decisions / (parts["deciding"] + parts["running_jobs"] + parts["update"])),
        "mb_per_exchange": round(2 * (1 + len(DL2.groups(config)[0].slots)) * 4 * floats / 1e6, 1),
        "policy_parameters": replicas[POLICY].layout.size,
    }


def main() -> None:
    """Prints a JSON line for each measurement."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="of each measurement, after its warm-up")
    parser.add_argument("--speed_file", help="the original's config_speed.txt")
    parser.add_argument("--main_only", action="store_true", help=f"skip the shapes other than {MAIN}")
    parser.add_argument("--no_cluster", action="store_true", help="only the baselines and the profile")
    options = parser.parse_args()
    quiet_tensorflow()
    config = DL2Config.of(training_mode="SL+RL", speed_file=options.speed_file).resolved()

    baselines(config, 1)  # Compiles them, or loads them from the disk.
    emit("baselines", baselines(config, 1))
    emit("baselines, ten times the size", baselines(config, 10))
    emit("one worker without a cluster", profile(config, steps=1000))
    if options.no_cluster:
        return
    yardstick = measure.yardstick()
    emit("the original", {"rate": ORIGINAL_RATE, "mb": ORIGINAL_MB, "yardstick_here": round(yardstick)})
    flags = [f"--speed_file={options.speed_file}"] if options.speed_file else []
    runs = {name: train(name, flags, options.seconds, yardstick) for name in ([MAIN] if options.main_only else SHAPES)}
    emit("the cluster", {"workers_per_ps_core_estimate": round(2 / runs[MAIN].cpu["ps0"])})


if __name__ == "__main__":
    main()
