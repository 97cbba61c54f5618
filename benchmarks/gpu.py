"""Tries every trainer on a GPU, and writes results/gpu.json. The exit status is 1 if any check fails.

For each case:
    same     one worker takes a few updates on the CPU and on the GPU, from one seed; their changes to the weights agree
    cluster  two workers train on the GPU and say so, and no other task holds any of its memory
    evaluate the result plays on the GPU
    export   its SavedModel gives the same outputs on both
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tfdist
from tfdist.cluster.tensorflow_setup import quiet_tensorflow

RESULTS = Path(__file__).resolve().parent / "results" / "gpu.json"
_THOUGHT = "--num_for_update=4 --parallel=2 --epochs=1"
_PPO = "--num_envs=2 --rollout_steps=32 --batch_size=32 --epochs=1 --total_steps=128"
_REPLAY = "--envs_per_worker=2 --rollout_steps=16 --learning_starts=128 --total_steps=192"
CASES = {
    "ppo_discrete": f"ppo --env_name=CartPole-v1 {_PPO}",
    "ppo_continuous": f"ppo --env_name=Pendulum-v1 {_PPO}",
    "ppo_atari": f"ppo --env_name=ALE/Pong-v5 {_PPO}",
    "ppo_atari_shared": f"ppo --env_name=ALE/Pong-v5 --learners=all {_PPO}",
    "ppo_lstm": f"ppo --env_name=CartPole-v1 --lstm_size=16 {_PPO}",
    "a3c_atari": "a3c --env_name=ALE/Pong-v5 --envs_per_worker=2 --total_steps=160",
    "impala_atari": "impala --env_name=ALE/Pong-v5 --envs_per_worker=2 --total_steps=640",
    "impala_lstm": "impala --env_name=Pendulum-v1 --lstm_size=8 --envs_per_worker=2 --rollout_steps=5 --total_steps=80",
    "dqn_atari": f"dqn --preset=atari --replay_size=1000 {_REPLAY}",
    "sac": f"sac --env_name=Pendulum-v1 --updates_per_step=0.125 {_REPLAY}",
    "pqn_atari": "async_q --preset=pong --num_actors=2 --max_step=256",
    "async_q_vectors": "async_q --preset=cartpole --max_step=512",
    "async_q_atari": "async_q --env_name=Breakout-v0 --dueling --double_q --learning_rate=0.01 --max_step=128",
    "unreal": "unreal --preset=maze --parallel_size=2 --experience_history_size=50 --max_time_step=160",
    "thought_game": f"thought_game {_THOUGHT} --train_iters=2",
    "source_game": f"source_game --preset=stand_in {_THOUGHT} --max_iters=2",
    "source_game_images": f"source_game --preset=stand_in --add_image {_THOUGHT} --max_iters=1",
    "dl2": "dl2 --preset=testbed --val_dataset=1 --replay_memory_size=256 --mini_batch_size=32 --tot_num_steps=8",
}
# Of the change to the weights. Adam turns the rounding of a gradient near zero into a whole step, so it is not smaller.
_UPDATE_TOLERANCE = 0.05
_OUTPUT_TOLERANCE = 1e-4
_STATISTICS = re.compile(r"^(observations|returns)/|/moving_")  # They move further than weights, and would hide them.
_TIMEOUT_SECONDS = 240


class Case:
    """The checks of one command line. Each returns its figures, with `ok`."""

    def __init__(self, name: str, device: str, scratch: Path) -> None:
        self.argv, self.device, self.folder = CASES[name].split(), device, scratch / name
        self.folder.mkdir()

    def same(self) -> dict[str, Any]:
        """Both runs start from the checkpoint of a third, which stops before its first step."""
        alone = ["--num_workers=0", "--num_threads=1"]
        self._train("start", "cpu", *alone, "--max_seconds=0")
        self._train("reference", "cpu", *alone)
        output, _ = self._train("alone", self.device, *alone)
        start, reference, tried = map(self._weights, ("start", "reference", "alone"))
        error = float(np.linalg.norm(tried - reference) / np.linalg.norm(reference - start))
        devices = self._devices(output)
        return {"ok": error < _UPDATE_TOLERANCE and self._are_right(devices, 1), "error": error, "devices": devices}

    def cluster(self) -> dict[str, Any]:
        output, memory = self._train("cluster", self.device, "--num_workers=2")
        devices = self._devices(output)
        is_ok = self._are_right(devices, 2) and all(name.startswith("tfdist-worker") for name in memory)
        return {"ok": is_ok, "devices": devices, "gpu_memory_mib": memory}

    def evaluate(self) -> dict[str, Any]:
        limits = [] if self.argv[0] == "dl2" else ["--max_episode_steps=50"]
        flags = ["--episodes=2", "--json", f"--device={self.device}", *limits]
        output, memory = self._run("evaluate", str(self.folder / "reference"), *flags)
        result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        return {"ok": result["episodes"] == 2, "devices": self._devices(output), "gpu_memory_mib": memory}

    def export(self) -> dict[str, Any]:
        import tensorflow as tf

        _, memory = self._run("export", str(self.folder / "reference"), str(self.folder / "export"))
        outputs = []
        for device in ("CPU:0", f"{self.device.upper()}:0"):
            with tf.device(device):
                model, rng = tf.saved_model.load(self.folder / "export"), np.random.default_rng(0)
                function = model.signatures["serving_default"]
                inputs = {
                    name: tf.cast(rng.integers(0, 4, [size or 3 for size in spec.shape]), spec.dtype)
                    for name, spec in function.structured_input_signature[1].items()
                }
                outputs.append(np.concatenate([np.ravel(output) for _, output in sorted(function(**inputs).items())]))
        error = float(np.abs(outputs[1] - outputs[0]).max() / np.abs(outputs[0]).max())
        return {"ok": error < _OUTPUT_TOLERANCE, "error": error, "gpu_memory_mib": memory}

    def _train(self, run: str, device: str, *flags: str) -> tuple[str, dict[str, int]]:
        return self._run(*self.argv, "--seed=1", f"--run_dir={self.folder / run}", f"--device={device}", *flags)

    def _run(self, *argv: str) -> tuple[str, dict[str, int]]:
        """The command's output, and the most GPU memory that each of its processes held."""
        log, memory, deadline = self.folder / "log", {}, time.monotonic() + _TIMEOUT_SECONDS
        with log.open("w") as file:
            process = subprocess.Popen([sys.executable, "-m", "tfdist", *argv], stdout=file, stderr=file)
        while process.poll() is None:
            for name, used in gpu_memory(process.pid).items():
                memory[name] = max(used, memory.get(name, 0))
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(0.5)
        if process.returncode:
            raise RuntimeError(f"tfdist {' '.join(argv)} gave status {process.returncode}:\n{log.read_text()[-4000:]}")
        return log.read_text(), memory

    def _weights(self, run: str) -> np.ndarray:
        arrays = tfdist.load_model(self.folder / run).serving().weights
        trained = [name for name in sorted(arrays) if not _STATISTICS.search(name)]
        return np.concatenate([np.ravel(arrays[name]) for name in trained])

    def _devices(self, output: str) -> list[str]:
        return sorted(set(re.findall(r"^(.+ computes on .+)\.$", output, re.MULTILINE)))

    def _are_right(self, devices: list[str], workers: int) -> bool:
        return len(devices) == workers and all(self.device.upper() in line for line in devices)


def nvidia_smi(query: str) -> list[list[str]]:
    """The rows of a query; none without the tool."""
    if not shutil.which("nvidia-smi"):
        return []
    done = subprocess.run(["nvidia-smi", query, "--format=csv,noheader,nounits"], capture_output=True, text=True)
    return [line.split(", ") for line in done.stdout.splitlines()]


def gpu_memory(pid: int) -> dict[str, int]:
    """MiB by name, for a process and its descendants. It is empty where a container hides their ids from the driver."""
    used = {row[0]: row[-1] for row in nvidia_smi("--query-compute-apps=pid,used_memory")}
    with contextlib.suppress(psutil.Error, ValueError):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return {process.name(): int(used[str(process.pid)]) for process in family if str(process.pid) in used}
    return {}


def attempt(check: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A check's result and duration, or its error."""
    began = time.monotonic()
    try:
        result = check()
    except Exception:
        result = {"ok": False, "failure": traceback.format_exc(limit=-3)}
    return result | {"seconds": round(time.monotonic() - began, 1)}


def main() -> int:
    """Runs the cases, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--device", default="gpu", choices=("gpu", "cpu"), help="cpu tries this script without a GPU")
    parser.add_argument("--jobs", type=int, default=max(1, psutil.cpu_count() // 3), help="cases at once")
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    quiet_tensorflow()  # Like every command, it turns TF32 off and lets GPU memory grow.
    cases: dict[str, dict[str, Any]] = {name: {"command": CASES[name]} for name in options.cases}
    machine = {"gpus": nvidia_smi("--query-gpu=name,driver_version"), "cores": psutil.cpu_count()}

    def try_case(name: str) -> dict[str, Any]:
        case, results = Case(name, options.device, Path(scratch)), {}
        for check in (case.same, case.cluster, case.evaluate, case.export):
            results[check.__name__] = result = attempt(check)
            print(name, check.__name__, json.dumps(result).replace("\\n", "\n"), flush=True)
        return results

    failed = []
    options.out.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        for name, results in zip(options.cases, pool.map(try_case, options.cases), strict=True):
            cases[name] |= results
            failed += [f"{name} {check}" for check, result in results.items() if not result["ok"]]
            report = {**machine, "tensorflow": sys.modules["tensorflow"].__version__, "cases": cases}
            options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(f"Failed: {', '.join(failed)}." if failed else "Every check passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
