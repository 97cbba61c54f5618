"""Watching a real `tfdist` command from outside, and setting it beside its original and its peers."""

import argparse
import collections
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

# Breakout frames per CPU-second on the machine where the originals were measured.
REFERENCE_YARDSTICK = 8363
HERE = Path(__file__).resolve().parent
_LINK_MB_PER_SECOND = 1250  # 10 Gbit/s


def yardstick(frames: int = 12_000) -> float:
    """Breakout frames that ale-py steps per CPU-second here."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.loadROM(ale_py.roms.get_rom_path("breakout"))
    actions = ale.getMinimalActionSet()
    began = time.process_time()
    for frame in range(frames):
        ale.act(actions[frame // 4 % len(actions)])
        if ale.game_over():
            ale.reset_game()
    return frames / (time.process_time() - began)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One run. The rate and the CPU times cover the lines of metrics after the warm-up.

    Attributes:
        rate: Environment steps per second.
        startup: Seconds from the launch to the start of the first training step.
        memory_mb: The peak of the proportional set size, summed over all processes.
        cpu: Cores in use, by process name.
        traffic: MB per second over loopback, both ways.
        step_rate: Global steps per second.
        yardstick: The mean of one just before the run and one just after.
    """

    rate: float
    startup: float
    memory_mb: float
    cpu: dict[str, float]
    traffic: float
    step_rate: float
    yardstick: float
    metrics: list[dict[str, Any]]

    def summary(self) -> dict[str, Any]:
        cpu = {name: round(cores, 2) for name, cores in self.cpu.items() if cores >= 0.005}
        return {"rate": round(self.rate), "startup": round(self.startup, 1), "mb": round(self.memory_mb), "cpu": cpu}

    def beside(self, original_rate: float) -> dict[str, Any]:
        """The summary, with the rate as a multiple of the original's: as measured, and scaled by the yardstick."""
        ratio = self.rate / original_rate
        scaled = ratio * REFERENCE_YARDSTICK / self.yardstick
        return self.summary() | {
            "ratio": round(ratio, 1),
            "scaled": round(scaled, 1),
            "yardstick": round(self.yardstick),
        }

    def ps_load(self, workers: int, updates_per_second: float) -> dict[str, Any]:
        """What an update costs the ps, and an estimate of how many such workers a core and a link can feed."""
        return {
            "mb_per_update": round(self.traffic / updates_per_second, 2),
            "ps_ms_per_update": round(1000 * self.cpu["ps0"] / updates_per_second, 2),
            "workers_per_core_estimate": round(workers / self.cpu["ps0"]),
            "workers_per_10_gbit_estimate": round(workers * _LINK_MB_PER_SECOND / self.traffic),
        }


def options(description: str | None) -> argparse.Namespace:
    """The command line that the speed benchmarks share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="of each measurement, after its warm-up")
    parser.add_argument("--all_shapes", action="store_true", help="also one process, one worker and the like")
    parser.add_argument("--sb3_python", help="has stable-baselines3, and tfdist's own needs other than TensorFlow")
    parser.add_argument("--sample_factory_python", help="has sample-factory and absl-py")
    return parser.parse_args()


def emit(system: str, case: str, figures: dict[str, Any]) -> None:
    """Prints one line of results."""
    print(json.dumps({"system": system, "case": case, **figures}), flush=True)


def recorded(path: Path) -> dict[str, Any]:
    """The entries of a results file."""
    return json.loads(path.read_text()) if path.exists() else {}


def record(path: Path, name: str, entry: Any) -> None:
    """Replaces one entry of a results file, which has a line for each."""
    entries = recorded(path) | {name: entry}
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def keep(benchmark: str, name: str, entry: Any) -> None:
    """Prints an entry, and records it in the benchmark's file under results/."""
    print(json.dumps({name: entry}), flush=True)
    record(HERE / "results" / f"{benchmark}.json", name, entry)


def tfdist(*argv: str) -> str:
    """What a command prints. It runs in this folder, and so finds the environments and wrappers that are here."""
    done = subprocess.run([sys.executable, "-m", "tfdist", *argv], cwd=HERE, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"tfdist {' '.join(argv)} failed:\n{done.stderr}")
    return done.stdout


def script(python: str, name: str, *flags: str) -> Iterator[dict[str, Any]]:
    """The JSON lines that a script of this folder prints, under any Python."""
    environment = {**os.environ, "PYTHONPATH": str(HERE.parent)}
    with subprocess.Popen([python, HERE / name, *flags], env=environment, stdout=subprocess.PIPE, text=True) as process:
        yield from (json.loads(line) for line in process.stdout or () if line.startswith("{"))
    if process.returncode:
        raise RuntimeError(f"{name} failed with status {process.returncode}")


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """The whole lines of a run's metrics.jsonl."""
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def run(
    argv: Sequence[str], seconds: float, *, warmup: float = 0.0, run_dir: Path | None = None, every: float = 2.0
) -> Measurement:
    """Runs `tfdist *argv` for `seconds` of training, sampling its processes `every` so many seconds."""
    before = yardstick()
    with tempfile.TemporaryDirectory() as scratch:
        run_dir, log = run_dir or Path(scratch, "run"), Path(scratch, "log")
        command = [sys.executable, "-m", "tfdist", *argv, f"--run_dir={run_dir}", f"--max_seconds={seconds}"]
        launched = time.time()
        with log.open("w") as file:
            process = psutil.Popen(command, stdout=file, stderr=file)
        samples, began = [], None
        try:
            while process.poll() is None:
                if began is None and (lines := read_metrics(run_dir)):
                    began = (run_dir / "metrics.jsonl").stat().st_mtime - lines[-1]["seconds"]
                samples.append(_sample(process))
                with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.wait(every)
        finally:
            if process.poll() is None:
                process.terminate()
        metrics, output = read_metrics(run_dir), log.read_text()
        if process.returncode or not metrics:
            raise RuntimeError(f"{' '.join(command)} failed:\n{output}")
        began = began or (run_dir / "metrics.jsonl").stat().st_mtime - metrics[-1]["seconds"]
    start = {"seconds": 0.0, "env_steps": 0, "step": 0}
    first = next((line for line in [start, *metrics[:-1]] if line["seconds"] >= warmup), [start, *metrics][-2])
    last = metrics[-1]
    rate, step_rate = ((last[key] - first[key]) / (last["seconds"] - first["seconds"]) for key in ("env_steps", "step"))
    timed = [sample for sample in samples if first["seconds"] <= sample.time - began <= last["seconds"]]
    cpu, traffic = {}, 0.0
    if len(timed) > 1:
        span = timed[-1].time - timed[0].time
        cpu = {name: (used - timed[0].cpu[name]) / span for name, used in timed[-1].cpu.items() if name in timed[0].cpu}
        traffic = (timed[-1].loopback_mb - timed[0].loopback_mb) / span
    peak = max(sample.mb for sample in samples)
    return Measurement(rate, began - launched, peak, cpu, traffic, step_rate, (before + yardstick()) / 2, metrics)


class _Sample(NamedTuple):
    time: float
    mb: float
    cpu: dict[str, float]
    loopback_mb: float


def _sample(root: psutil.Process) -> _Sample:
    """CPU-seconds are by process name. Processes of one name, such as simulators, are added up."""
    now, mb, cpu, insider = time.time(), 0.0, collections.defaultdict(float), root.pid
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                name = "launcher" if process is root else process.name().removeprefix("tfdist-")
                cpu[name] += sum(process.cpu_times()[:2])
                mb += process.memory_full_info().pss / 1e6
                if "".join(process.cmdline()).endswith("keeper.py"):
                    insider = process.pid
    return _Sample(now, mb, dict(cpu), _loopback_mb(insider))


def _loopback_mb(pid: int) -> float:
    """What has passed the loopback device of a process's network. A local cluster's keeper is on its private one."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/net/dev").read_text().split(" lo:")[1].split()[0]) / 1e6
    return 0.0
