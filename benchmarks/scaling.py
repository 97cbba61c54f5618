"""What more workers bring, on as many cores as the machine has. Use an idle one.

    python benchmarks/scaling.py --sb3_python=PATH/bin/python
    python benchmarks/scaling.py atari --cores=1,2,4,8,14
    python benchmarks/scaling.py plot

Each part replaces its own entry in results/scaling.json, where `met` says whether it reached its target. Other flags go
to every tfdist command, and into the entry's name.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import measure
import psutil
import slow_link
from measure import HERE
from scaling_learning import cartpole, dl2_agents, maze

Options = argparse.Namespace
Figures = dict[str, Any]

TFDIST = [sys.executable, "-m", "tfdist"]
ATARI = ["ppo", "--preset=atari"]
ASYNC_ATARI = ["async_q", "--env_name=PongNoFrameskip-v4", "--atari_protocol"]
AFTER_THE_FIRST = 1e-6  # As a warm-up: the first iteration is left out.
CORES = sorted(os.sched_getaffinity(0))
TITLES = {
    "atari": "Atari PPO, a core for each worker",
    "atari --device=cpu": "Atari PPO, a core for each worker",
    "atari --device=gpu": "The same, with one GPU",
    "sleeping": "PPO on a simulator that sleeps 5 ms a step",
}


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Confines whatever starts inside the block: the workers, and the ps and the chief with them."""
    os.sched_setaffinity(0, CORES[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


def service_share(run: measure.Measurement) -> float:
    """The CPU time of all that is not a worker, as a share of the workers'."""
    workers = sum(cores for name, cores in run.cpu.items() if name.startswith("worker"))
    return round(sum(run.cpu.values()) / workers - 1, 3)


def atari(options: Options) -> Figures:
    """PPO on Pong with a worker for each core, in turns with Stable-Baselines3. Rates are medians over the turns."""
    rows = []
    for cores in options.cores:
        runs, peers = [], []
        with on_cores(cores):
            # Its environments are in its own process on one core, in subprocesses on many, and on two either.
            ways = [[]] * (cores <= 2) + [["--subprocesses"]] * (cores >= 2) if options.sb3_python else []
            for _ in range(options.turns):
                command = [*ATARI, f"--num_workers={cores}", *options.flags]
                runs.append(measure.run(command, options.seconds, warmup=AFTER_THE_FIRST))
                peer = [*ATARI, *options.flags, f"--max_seconds={options.seconds}", f"--torch_threads={cores}"]
                for way in ways:
                    peers += measure.script(options.sb3_python, "ppo_sb3.py", *peer, *way)
        row = {"cores": cores, "rate": round(statistics.median(run.rate for run in runs))}
        row |= {"service_share": service_share(runs[-1]), "runs": [run.summary() for run in runs], "peers": peers}
        row["per_cpu_s"] = round(runs[-1].rate / sum(runs[-1].cpu.values()))
        if peers:
            rates = [peer["rate"] for peer in peers]
            row["sb3_rate"] = max(statistics.median(rates[i :: len(ways)]) for i in range(len(ways)))
            row["times_sb3"] = round(row["rate"] / row["sb3_rate"], 2)
        measure.emit("ppo", f"{cores} cores", row)
        rows.append(row)
    figures: Figures = {"rows": rows}
    by_cores = {row["cores"]: row for row in rows}
    if {1, 2} <= by_cores.keys():
        figures["one_to_two"] = round(by_cores[2]["rate"] / by_cores[1]["rate"], 2)
        if options.sb3_python:
            from tfdist.nn.cpu.products import HAS_AVX512

            figures["met"] = figures["one_to_two"] >= 1.7 and by_cores[2]["times_sb3"] >= (2.5 if HAS_AVX512 else 1.8)
    return figures


def ceiling(options: Options) -> Figures:
    """What the second core is worth here: Atari PPO on one core, alone and beside a separate run on the other."""

    def on_core(core: int) -> int:
        os.sched_setaffinity(0, [core])  # Of this thread, and so of what it starts.
        command = [*ATARI, "--num_workers=1", *options.flags]
        return round(measure.run(command, options.seconds, warmup=AFTER_THE_FIRST).rate)

    with ThreadPoolExecutor(2) as pool:
        alone, together = pool.submit(on_core, CORES[0]).result(), list(pool.map(on_core, CORES[:2]))
    return {"alone": alone, "together": together, "one_to_two": round(sum(together) / alone, 2)}


def overhead(options: Options) -> Figures:
    """On Atari: the CPU time of the ps and the chief, and the memory that each further worker takes."""
    figures: Figures = {}
    for task in (ATARI, ASYNC_ATARI):
        rows = figures[task[0]] = []
        for workers in options.workers:
            run = measure.run([*task, f"--num_workers={workers}", *options.flags], options.seconds, warmup=5)
            rows.append({"workers": workers, "service_share": service_share(run), **run.summary()})
        for fewer, more in itertools.pairwise(rows):
            more["mb_per_worker"] = round((more["mb"] - fewer["mb"]) / (more["workers"] - fewer["workers"]))
    rows = list(itertools.chain(*figures.values()))
    return figures | {"met": all(row["service_share"] <= 0.08 and row.get("mb_per_worker", 0) <= 250 for row in rows)}


def sleeping(options: Options) -> Figures:
    """PPO at its defaults on a simulator that only sleeps, with one environment for each worker."""
    rows = []
    for workers in sorted({1, *options.workers}):
        command = ["ppo", "--env_name=sleeping:Sleeping-v0", f"--num_workers={workers}", f"--num_envs={workers}"]
        run = measure.run([*command, *options.flags], options.seconds, warmup=AFTER_THE_FIRST)
        rows.append({"workers": workers, **run.summary()})
        rows[-1]["times_one"] = round(run.rate / rows[0]["rate"], 2)
    return {"rows": rows, "met": any(row["workers"] <= 16 and row["times_one"] >= 13 for row in rows)}


def delay(options: Options) -> Figures:
    """Atari PPO across a link of 0 and of 10 ms each way: worker 0 and the chief at one end, the rest at the other."""
    near, far = slow_link.ADDRESSES
    command = [*TFDIST, *ATARI, f"--worker_hosts={near}:2222,{far}:2222", f"--ps_hosts={far}:2223", *options.flags]
    rates = {}
    for ms in (0, 10):
        with contextlib.ExitStack() as stack:
            run_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(on_cores(2))
            hosts, tasks = stack.enter_context(slow_link.hosts(ms / 1000)), []
            for host, job, index in [(0, "worker", 0), (1, "worker", 1), (1, "ps", 0)]:
                own = [f"--job_name={job}", f"--task_index={index}", f"--max_seconds={options.seconds}"]
                tasks.append(stack.enter_context(_started([*hosts[host], *command, *own, f"--run_dir={run_dir}"])))
            if any(task.wait() for task in tasks):
                raise RuntimeError("a task has failed")
            first, *_, last = measure.read_metrics(run_dir)
        rates[ms] = (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])
    kept = rates[10] / rates[0]
    return {"rate_by_ms": {ms: round(rate) for ms, rate in rates.items()}, "kept": round(kept, 2), "met": kept >= 0.8}


def kills(options: Options) -> Figures:
    """Two workers share every minibatch of CartPole, and every 15 s one of them is killed."""
    command = [*TFDIST, "ppo", "--preset=cartpole", "--learners=all", "--num_workers=2", "--total_steps=200000"]
    with tempfile.TemporaryDirectory() as run_dir:
        with _started([*command, "--max_restarts=1000", "--seed=1", *options.flags, f"--run_dir={run_dir}"]) as run:
            while not measure.read_metrics(Path(run_dir)) and run.poll() is None:
                time.sleep(0.1)
            killed = 0
            while not psutil.wait_procs([run], timeout=15)[0]:
                for child in run.children():
                    if child.name() == f"tfdist-worker{killed % 2}":
                        child.kill()
                        killed += 1
                        break
        played = subprocess.check_output([*TFDIST, "evaluate", run_dir, "--episodes=100", "--json"])
        lines = measure.read_metrics(Path(run_dir))
    score, steps = json.loads(played)["mean_return"], [line["step"] for line in lines]
    one_curve = steps == list(range(steps[0], steps[-1], steps[0])) + steps[-1:]
    figures = {"kills": killed, "status": run.returncode, "seconds": round(lines[-1]["seconds"]), "mean_return": score}
    return figures | {"one_curve": one_curve, "met": score >= 475 and killed > 0 and one_curve and not run.returncode}


def tower(options: Options) -> Figures:
    """The real game's ResNet on the stand-in, with two workers on two cores: one learner, and both."""
    command = ["source_game", "--preset=stand_in", "--add_image", "--num_workers=2", "--parallel=2"]
    command += ["--num_for_update=6", "--epochs=1", *options.flags]  # Short iterations, with the default minibatch.
    with on_cores(2):
        rates = {
            learners: measure.run([*command, f"--learners={learners}"], options.seconds, warmup=AFTER_THE_FIRST).rate
            for learners in ("one", "all")
        }
    times = round(rates["all"] / rates["one"], 2)
    return {"rate_by_learners": {name: round(rate, 1) for name, rate in rates.items()}, "times_one": times}


def thought_game(options: Options) -> Figures:
    """Its speed on two cores, as a multiple of the original's."""
    from thought_game_speed import ORIGINAL_RATE, TASK

    with on_cores(2):
        run = measure.run([*TASK, "--num_workers=2", *options.flags], options.seconds, warmup=2)
    figures = run.beside(ORIGINAL_RATE)
    return figures | {"met": figures["scaled"] >= 120}


def dl2_speed(options: Options) -> Figures:
    """The same for `tfdist dl2 --preset=original`, validation included. A second run shows what that costs."""
    from dl2_speed import ORIGINAL_RATE

    with on_cores(2):
        run = measure.run(["dl2", "--preset=original", *options.flags], options.seconds, warmup=10)
        flags = ["--preset=original", "--val_dataset=0", *options.flags]
        unvalidated = measure.run(["dl2", *flags], options.seconds, warmup=10)
    figures = run.beside(ORIGINAL_RATE)
    return figures | {"without_validation": unvalidated.beside(ORIGINAL_RATE), "met": figures["scaled"] >= 60}


def dl2_validation(options: Options) -> Figures:
    """The share of plain `tfdist dl2`'s CPU time that validation takes, with the baselines that it is set beside."""

    def cpu_seconds(*flags: str) -> float:
        with tempfile.TemporaryDirectory() as run_dir:
            before = os.times()
            measure.tfdist("dl2", f"--run_dir={run_dir}", *flags, *options.flags)
            after = os.times()
        return round(after.children_user + after.children_system - before.children_user - before.children_system, 1)

    cpu_seconds("--tot_num_steps=10")  # Compiles the simulator.
    whole, without = cpu_seconds(), cpu_seconds("--val_dataset=0")
    share = round(1 - without / whole, 2)
    return {"cpu_seconds": whole, "without_validation": without, "share": share, "met": share < 0.2}


TIMED = (atari, ceiling, overhead, sleeping, delay, kills, tower, thought_game, dl2_speed, dl2_validation)
PARTS = {part.__name__: part for part in (*TIMED, cartpole, maze, dl2_agents)}


@contextlib.contextmanager
def _started(command: list[str]) -> Iterator[psutil.Popen]:
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            if process.is_running():
                process.terminate()


def plot(results: Figures, path: Path) -> None:
    """Steps per second against workers, beside the straight line from one worker."""
    from matplotlib.figure import Figure

    shown = [part for part in TITLES if part in results]
    figure = Figure((4.6 * len(shown), 3.4), layout="constrained")
    for axes, part in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        rows = results[part]["rows"]
        counts = [row.get("cores") or row["workers"] for row in rows]
        axes.plot(counts, [rows[0]["rate"] * n / counts[0] for n in counts], ":", color="grey", label="linear")
        for key, label in (("rate", "tfdist"), ("sb3_rate", "Stable-Baselines3")):
            if key in rows[0]:
                axes.plot(counts, [row[key] for row in rows], "o-", label=label)
        axes.set(title=TITLES[part], xlabel="workers", ylabel="steps per second", xticks=counts, ylim=0)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def _options() -> Options:
    def counts(text: str) -> list[int]:
        return sorted(map(int, text.split(",")))

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    doublings = sorted({min(2**power, len(CORES)) for power in range(5)})
    own_sb3 = sys.executable if importlib.util.find_spec("stable_baselines3") else None
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} and plot; by default all")
    parser.add_argument("--cores", type=counts, default=doublings, help="for atari; by default 1, 2, 4... up to all")
    parser.add_argument("--workers", type=counts, default=[2, 8, 16], help="for overhead and sleeping")
    parser.add_argument("--seconds", type=float, default=40, help="of each timing")
    parser.add_argument("--turns", type=int, default=3, help="of tfdist and of Stable-Baselines3")
    parser.add_argument("--seeds", type=int, default=5, help="of each learning run")
    parser.add_argument("--first_seed", type=int, default=1, help="tune above 100")
    parser.add_argument("--sb3_python", default=own_sb3, help="has stable-baselines3, ale-py, OpenCV and absl-py")
    parser.add_argument("--results", type=Path, default=HERE / "results" / "scaling.json")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs" / "images" / "scaling.png")
    options, flags = parser.parse_known_args()
    if unknown := set(options.parts) - {*PARTS, "plot"}:
        parser.error(f"there is no part {unknown.pop()}")
    if options.cores[-1] > len(CORES):
        parser.error(f"--cores: this machine has {len(CORES)}")
    options.flags = flags
    return options


def main() -> None:
    """Runs the parts, saving after each, and draws the plot."""
    options = _options()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE.parent), str(HERE)])  # For the sleeping simulator.
    for part in options.parts or PARTS:
        if part != "plot":
            machine = {"cores": len(CORES), "kind": platform.machine(), "yardstick": round(measure.yardstick())}
            name, entry = " ".join([part, *options.flags]), PARTS[part](options) | {"machine": machine}
            print(json.dumps({name: entry}), flush=True)
            measure.record(options.results, name, entry)
    if (results := measure.recorded(options.results)).keys() & TITLES.keys():
        plot(results, options.plot)


if __name__ == "__main__":
    main()
