"""What the benchmarks share: the machine's yardstick, and watching a real `tfdist` command from outside."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

# Breakout frames per CPU-second on the machine where the originals were measured.
REFERENCE_YARDSTICK = 8363


def yardstick(frames: int = 20_000) -> float:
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


def multiply_adds_per_second(side: int = 1024, repeats: int = 10) -> float:
    """One core's speed on a large matrix product under XLA."""
    import tensorflow as tf

    matrix, product = tf.random.normal([side, side]), tf.function(tf.matmul, jit_compile=True)
    product(matrix, matrix)
    began = time.process_time()
    for _ in range(repeats):
        product(matrix, matrix)
    return repeats * side**3 / (time.process_time() - began)


def times_the_original(rate: float, original: float, here: float) -> float:
    """A rate as a multiple of the original's, which is scaled from its machine by the yardstick `here`."""
    return rate / (original * here / REFERENCE_YARDSTICK)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One run. The rate and the CPU times cover the lines of metrics after the warm-up.

    Attributes:
        rate: Environment steps per second.
        startup: Seconds from the launch to the start of the first training step.
        memory_mb: The peak of the proportional set size, summed over all processes.
        cpu: Cores in use, by process name.
        memory: (seconds since the launch, MB by process name) for each sample.
    """

    rate: float
    startup: float
    memory_mb: float
    cpu: dict[str, float]
    memory: list[tuple[float, dict[str, float]]]
    metrics: list[dict[str, Any]]
    output: str

    def summary(self) -> dict[str, Any]:
        cpu = {name: round(cores, 2) for name, cores in self.cpu.items() if cores >= 0.005}
        return {"rate": round(self.rate), "startup": round(self.startup, 1), "mb": round(self.memory_mb), "cpu": cpu}


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """The whole lines of a run's metrics.jsonl."""
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def run(
    argv: Sequence[str], seconds: float, *, warmup: float = 0.0, run_dir: Path | None = None, every: float = 2.0
) -> Measurement:
    """Runs `tfdist *argv` for `seconds` of training, sampling its processes `every` so many seconds."""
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
                samples.append((time.time(), _sample(process)))
                with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.wait(every)
        finally:
            if process.poll() is None:
                process.terminate()
        metrics, output = read_metrics(run_dir), log.read_text()
        if process.returncode or not metrics:
            raise RuntimeError(f"{' '.join(command)} failed:\n{output}")
        began = began or (run_dir / "metrics.jsonl").stat().st_mtime - metrics[-1]["seconds"]
    start = {"seconds": 0.0, "env_steps": 0}
    first = next((line for line in [start, *metrics[:-1]] if line["seconds"] >= warmup), [start, *metrics][-2])
    last = metrics[-1]
    rate = (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])
    memory = [(at - launched, {name: mb for name, (mb, _) in sample.items()}) for at, sample in samples]
    timed = [item for item in samples if first["seconds"] <= item[0] - began <= last["seconds"]]
    peak = max(sum(by_name.values()) for _, by_name in memory)
    return Measurement(rate, began - launched, peak, _cores(timed), memory, metrics, output)


def _sample(root: psutil.Process) -> dict[str, tuple[float, float]]:
    """MB and CPU-seconds by process name. Processes of one name, such as simulators, are added up."""
    found: dict[str, tuple[float, float]] = {}
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                name = "launcher" if process is root else process.name().removeprefix("tfdist-")
                mb, cpu = found.get(name, (0.0, 0.0))
                found[name] = (mb + process.memory_full_info().pss / 1e6, cpu + sum(process.cpu_times()[:2]))
    return found


def _cores(samples: Sequence[tuple[float, dict[str, tuple[float, float]]]]) -> dict[str, float]:
    if len(samples) < 2:
        return {}
    (start, before), (end, after) = samples[0], samples[-1]
    return {name: (after[name][1] - before[name][1]) / (end - start) for name in after if name in before}
