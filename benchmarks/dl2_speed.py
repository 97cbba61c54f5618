"""DL2's speed at the default preset, beside the original's. Run this on an idle machine.

There is one update per slot, so decisions per second depend on how many decisions the policy makes in a slot. The main
runs follow the original's recipe: RL from 200 steps of imitation. They leave out validation.
"""

import time
from typing import Any

import measure
import profiling

from tfdist.dl2.config import DL2Config
from tfdist.dl2.decisions.actor import TraceActor
from tfdist.dl2.simulator.settings import HEURISTICS
from tfdist.dl2.simulator.simulation import Simulation, run_baseline
from tfdist.dl2.simulator.traces import generate_traces

ORIGINAL_RATE = 790
TASK = ["dl2", "--nocorrected", "--training_mode=SL+RL", "--val_dataset=0"]
# Each agent keeps the batch of 256 that the original's single agent had.
TWO = ["--num_agents=2", "--mini_batch_size=256", "--nosynchronous"]
SHAPES = {
    "1 ps, 2 agents": TWO,
    "1 ps, 1 agent (the default)": [],
    "1 ps, 2 agents, synchronous": [*TWO, "--synchronous"],
    "one process, 2 agents": [*TWO, "--num_workers=0"],
}
WARMUP_SECONDS = 10
PROFILED = 500  # Steps.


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


def profile(steps: int) -> dict[str, Any]:
    """CPU microseconds for each decision of one worker, without a cluster."""
    profiling.use_one_core()
    from tfdist.dl2.trainer import DL2

    worker = profiling.lone_worker(DL2, training_mode="SL+RL", corrected=False)
    config = worker.config
    worker.learn(0, config.sl_steps, 1, 0, False)
    worker.learn(config.sl_steps, 10, 1, 0, False)
    parts = {
        "simulator": [(Simulation, "open_slot"), (Simulation, "close_slot")],
        "acting": [(TraceActor, "schedule")],
        "learning": [(worker._phases["RL"], "_update")],
    }
    with profiling.cpu_seconds(parts) as spent:
        decisions = worker.learn(config.sl_steps + 10, steps, 1, 0, False)["decisions"]
    # Forwards, every weight's gradient, and every layer's but the input's. Acting, which is incremental, is left out.
    matrices = [[array.size for array in group.weights.values() if array.ndim == 2] for group in DL2.groups(config)]
    multiply_adds = steps * config.batch_size * sum(3 * sum(sizes) - sizes[0] for sizes in matrices)
    return profiling.breakdown(spent, decisions, multiply_adds) | {"decisions_per_update": round(decisions / steps)}


def main() -> None:
    """Prints a JSON line for each measurement."""
    options = measure.options(__doc__)
    runs = []
    for name, flags in list(SHAPES.items())[: None if options.all_shapes else 1]:
        runs.append(run := measure.run([*TASK, *flags], options.seconds + WARMUP_SECONDS, warmup=WARMUP_SECONDS))
        measure.emit("dl2", name, run.beside(ORIGINAL_RATE) | {"steps_per_second": round(run.step_rate)})
    measure.emit("dl2", "the ps, for an update", runs[0].ps_load(2, runs[0].step_rate))
    config = DL2Config.complete(training_mode="SL+RL", corrected=False)
    measure.emit("dl2", "one worker without a cluster", profile(PROFILED))
    baselines(config, 1)  # Compiles them, or loads them from the disk.
    measure.emit("dl2", "baselines", baselines(config, 1))
    measure.emit("dl2", "baselines, ten times the size", baselines(config, 10))


if __name__ == "__main__":
    main()
