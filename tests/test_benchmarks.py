"""Each benchmark still runs, in a copy of its folder and with its budgets cut. No test here judges a speed."""

import ast
import functools
import importlib
import json
import os
import pkgutil
import shutil
import sys

import psutil
import pytest

from tests.helpers import ROOT, tfdist
from tests.scheduler.support import reference
from tfdist.cli import COMMANDS
from tfdist.settings import arguments

pytestmark = pytest.mark.slow

SCRIPTS = sorted((ROOT / "benchmarks").glob("*.py"))
ONE_STEP = ["--num_workers=0", "--num_threads=1", "--max_seconds=0.001"]
FEW_GAMES = ["--num_for_update=4", "--parallel=1", "--epochs=1"]


class Benchmarks:
    """The copy, whose modules are attributes."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.patch, self._capsys = folder, monkeypatch.setattr, capsys

    def __getattr__(self, name):
        return importlib.import_module(name)

    def main(self, name, *argv):
        """Runs a script, and returns the JSON lines that it printed."""
        self.patch(sys, "argv", [name, *map(str, argv)])
        assert not importlib.import_module(name).main()
        return [json.loads(line) for line in self._capsys.readouterr().out.splitlines() if line.startswith("{")]

    def results(self, name):
        return json.loads((self.folder / "results" / f"{name}.json").read_text())

    def cut_training(self, *flags):
        """Has the scripts run their commands in this process, and train for one step."""

        def run(*argv):
            return tfdist(*argv, *([] if argv[0] in ("evaluate", "dl2_compare") else [*ONE_STEP, *flags])).out

        self.patch(self.measure, "tfdist", run)

    def skip_timing(self):
        """Has every timed command only parsed. `test_a_command_is_measured_from_outside` times a real one."""
        cpu, line = {"ps0": 0.1, "worker0": 1.0}, {"recent_return": 1.0}

        def run(argv, *_, **__):
            parse(argv)
            return self.measure.Measurement(100.0, 1.0, 500.0, cpu, 1.0, 10.0, 8000.0, [line])

        self.patch(self.measure, "run", run)


def parse(argv):
    return arguments.parse(COMMANDS[argv[0]].settings(), argv[1:], argv[0]).settings


@pytest.fixture
def benchmarks(tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks", ignore=shutil.ignore_patterns("*.json"))
    (tmp_path / "docs" / "images").mkdir(parents=True)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    copy = Benchmarks(folder, monkeypatch, capsys)
    copy.patch(copy.profiling, "use_one_core", lambda: None)  # It would hold for the rest of this process.
    copy.patch(copy.measure, "yardstick", functools.partial(copy.measure.yardstick, frames=100))
    product_speed = functools.partial(copy.profiling._multiply_adds_per_second, repeats=1)
    copy.patch(copy.profiling, "_multiply_adds_per_second", product_speed)
    yield copy
    for script in SCRIPTS:
        sys.modules.pop(script.stem, None)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_what_a_script_imports_from_tfdist_exists(script):
    """This is all that can be checked of the peers' scripts, which need PyTorch."""
    imports = [node for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.ImportFrom)]
    for node in imports:
        for alias in node.names if node.module.startswith("tfdist") else ():
            assert pkgutil.resolve_name(f"{node.module}.{alias.name}") is not None


def test_a_command_is_measured_from_outside(benchmarks):
    run = benchmarks.measure.run(["ppo", "--preset=cartpole", "--num_workers=1"], 1, every=0.5)
    assert run.rate > 0 and run.startup > 0 and run.memory_mb > 100


@pytest.mark.parametrize("system", ["thought_game", "async_q", "unreal", "dl2"])
def test_a_profile_finds_the_simulator_the_policy_and_the_learner(benchmarks, system):
    benchmarks.skip_timing()
    script = getattr(benchmarks, f"{system}_speed")
    benchmarks.patch(script, "PROFILED", 1)
    if system == "unreal":
        benchmarks.patch(script, "WORLDS", {"maze": script.WORLDS["maze"]})
        worker, small = benchmarks.profiling.lone_worker, {"experience_history_size": 30, "exchange_period": 2}
        benchmarks.patch(benchmarks.profiling, "lone_worker", lambda system, **flags: worker(system, **flags | small))
    lines = benchmarks.main(f"{system}_speed", "--all_shapes")
    (profile,) = [line for line in lines if "us_per_step" in line]
    assert all(spent > 0 for part, spent in profile["us_per_step"].items() if part != "the_rest"), profile


def test_speed_gathers_the_systems_scripts(benchmarks):
    benchmarks.skip_timing()
    lines = benchmarks.main("ppo_speed", "--all_shapes")
    benchmarks.patch(benchmarks.measure, "script", lambda *_: lines)
    benchmarks.patch(benchmarks.speed, "SYSTEMS", ["ppo"])
    benchmarks.main("speed")
    assert list(benchmarks.results("speed")) == ["--help", *(f"ppo: {shape}" for shape in benchmarks.ppo_speed.SHAPES)]


def test_scaling_records_and_draws_its_parts(benchmarks):
    benchmarks.skip_timing()
    benchmarks.cut_training()
    parts = ["atari", "overhead", "sleeping", "tower", "thought_game", "dl2_speed", "cartpole"]
    benchmarks.main("scaling", *parts, "--seeds=1", "--sb3_python=")
    assert list(benchmarks.results("scaling")) == parts
    assert (benchmarks.folder.parent / "docs" / "images" / "scaling.png").exists()


def test_a_slow_simulator_and_act_are_timed(benchmarks):
    benchmarks.skip_timing()
    benchmarks.main("slow_simulator", "--cases", "threads", "neither")
    assert [case["of_ideal"] for case in benchmarks.results("slow_simulator").values()] == [0.172] * 2
    benchmarks.patch(benchmarks.act_speed, "CALLS", 1)
    assert min(benchmarks.act_speed.time_case(*benchmarks.act_speed.CASES["ppo, mask"]).values()) > 0


def test_two_revisions_take_turns(benchmarks):
    script = benchmarks.against_revision
    for argv in script.CASES.values():
        parse(argv)
    benchmarks.patch(script, "_WARMUP_SECONDS", 0)
    assert script.compare({"old": ROOT, "new": ROOT}, "ppo", 0.1)["ratio"] > 0


def test_chaos_times_the_recovery_from_a_kill(benchmarks):
    start = psutil.Popen
    benchmarks.patch(psutil, "Popen", lambda command, **options: start([*command, *FEW_GAMES], **options))
    benchmarks.main("chaos", "--seconds=1", "--every=1")
    results = benchmarks.results("chaos")
    assert results["kills"][0]["seconds_to_recover"] > 0
    assert results["run"]["one_curve"]


def test_soak_follows_each_tasks_memory(benchmarks):
    benchmarks.main("soak", "a3c", "--preset=cartpole", "--minutes=0.02")
    (run,) = benchmarks.results("soak").values()
    assert run["status"] == 0 and {"ps0", "worker0", "worker1", "chief"} <= run["mb_by_quarter"].keys()


def test_the_gpu_checks_pass_on_the_cpu(benchmarks):
    def run(_, *argv):
        result = tfdist(*argv)
        return result.out + result.err, {}

    for line in benchmarks.gpu.CASES.values():
        parse(line.split())
    benchmarks.patch(benchmarks.gpu.Case, "_run", run)
    case = benchmarks.gpu.Case("ppo_discrete", "cpu", benchmarks.folder)
    assert [check()["ok"] for check in (case.same, case.evaluate, case.export)] == [True] * 3


def test_impalas_targets_are_trained_and_timed(benchmarks):
    benchmarks.cut_training()
    benchmarks.skip_timing()
    for argv in benchmarks.impala_targets.LEARNING.values():
        parse(argv)
    benchmarks.main("impala_targets", "lag", "sleeping", "--seeds=1")
    results = benchmarks.results("impala")
    assert results["lag"]["runs"][0]["steps"] == 320 and results["sleeping"]["times"] == 1


def test_small_tasks_are_trained_and_played(benchmarks):
    benchmarks.cut_training()
    for argv, _ in benchmarks.learning.CASES.values():
        parse(argv)
    benchmarks.patch(benchmarks.learning, "EPISODES", 2)
    benchmarks.main("learning", "a3c_cartpole", "--seeds=1")
    assert benchmarks.results("learning")["a3c_cartpole"]["runs"][0]["mean_return"] >= 8


def test_batches_and_games_are_set_beside_their_rivals(benchmarks):
    benchmarks.cut_training("--rollout_steps=2")
    for name in ("GAMES", "EPISODES", "ATARI_ROWS"):
        benchmarks.patch(benchmarks.batched, name, 1)
    benchmarks.main("batched", "cartpole", "spread", "atari", "--seeds", "1")
    cartpole, spread, atari = benchmarks.results("batched").values()
    assert cartpole["times_the_list"] > 0 and spread["tfdist"]["steps"] == 48 and spread["random"]["mean_return"] < 0
    assert atari["frames"] > 100 and atari["frames_that_differ"] == 0


def test_the_mujoco_preset_is_trained_and_played(benchmarks):
    benchmarks.cut_training()
    flags = ["--num_envs=1", "--rollout_steps=200", "--epochs=1"]
    benchmarks.patch(benchmarks.ppo_mujoco, "EPISODES", 1)
    benchmarks.main("ppo_mujoco", "--tasks=Pendulum-v1", "--seeds=1", *flags)
    assert benchmarks.results("ppo_mujoco")["Pendulum-v1"]["median"] < 0


def test_finished_runs_are_judged_and_drawn(benchmarks, tmp_path):
    tfdist("async_q", "--preset=cartpole", "--num_workers=0", "--max_step=2000", f"--run_dir={tmp_path / 'run'}")
    benchmarks.patch(benchmarks.async_q_learning, "claim_devices", lambda **_: None)
    benchmarks.main("async_q_learning", tmp_path / "run", f"--plot={tmp_path / 'curve.png'}")
    judged = benchmarks.results("async_q_learning")["CartPole-v1"]
    assert max(judged["held_action_means"]) < judged["random_mean"]
    benchmarks.main("atari_learning", tmp_path / "run", f"--agent={tmp_path / 'agent' / 'model'}")
    assert benchmarks.results("atari")["run"]["curve"]
    assert tfdist("evaluate", tmp_path / "agent", "--episodes=1", "--json").json()["episodes"] == 1


@pytest.mark.filterwarnings("ignore:Data has no positive values")  # One step reaches no goal.
def test_unreal_is_trained_and_played_in_its_maze(benchmarks, tmp_path):
    benchmarks.cut_training("--parallel_size=1", "--experience_history_size=30")
    benchmarks.patch(benchmarks.unreal_learning, "VARIANTS", {"maze": {"a3c": ["--preset=a3c"]}})
    benchmarks.main("unreal_learning", "maze", "--episodes=1", f"--figure={tmp_path / 'maze.png'}")
    assert benchmarks.results("unreal_learning")["a3c-0"]["solved_at"] is None
    config = importlib.import_module("tfdist").load_model("runs/unreal_learning/a3c-0").config
    assert benchmarks.unreal_learning.random_scores(config, 1)[0] < 0


def test_the_thought_game_is_learnt_and_transferred(benchmarks, tmp_path):
    benchmarks.main("thought_game_learning", "--seeds=1", "--first_pass_only", "--train_iters=1", *FEW_GAMES)
    assert [run["games"] for runs in benchmarks.results("thought_game_learning").values() for run in runs] == [4]
    tfdist("thought_game", *ONE_STEP, *FEW_GAMES, f"--run_dir={tmp_path / 'run'}")
    flags = ["--seeds", "1", "--starts", "transfer", "--max_iters=1", *FEW_GAMES]
    benchmarks.main("source_game_transfer", tmp_path / "run", *flags)
    assert [len(run["win_rates"]) for run in benchmarks.results("source_game_transfer").values()] == [1]


def test_dl2_is_trained_and_compared(benchmarks):
    script = benchmarks.dl2_learning
    for experiment in script.EXPERIMENTS.values():
        parse(["dl2", f"--preset={experiment.size}", *experiment.recipe])
    short = script.Experiment("testbed", False, [*script.TUNED, "--sl_steps=2", "--tot_num_steps=4", "--val_dataset=1"])
    benchmarks.patch(script, "EXPERIMENTS", {"short": short})
    benchmarks.main("dl2_learning", "--seeds", "1")
    assert benchmarks.results("dl2_learning")["short, seed 1"].keys() >= {"DRF", "DL2", "last"}


def test_the_public_workloads_are_trained_on_and_compared(benchmarks):
    data = reference("train").parent
    benchmarks.cut_training()
    for script in (benchmarks.dl2_workload, benchmarks.workloads):
        benchmarks.patch(script, "LOADS", ["load-0.5"])
    benchmarks.main("dl2_workload", data, "--policies", "known", "--seeds", "1")
    assert benchmarks.results("dl2_workload")["known"]["seed-1"]["load-0.5"]["mean_jct"] > 0
    cache = os.environ.get("NUMBA_CACHE_DIR", "")
    assert benchmarks.workloads.evaluation(data, cache)["largest_difference"] < 1e-3
