"""`tfdist unreal` as a user runs it."""

import re
import shutil
import sys

import numpy as np
import pytest

from tests.helpers import Process, events, metrics, restore_with_tf1, save_with_tf1, tfdist, untrained, without_workers
from tests.legacy import legacy
from tests.unreal.fixtures import BEACON, CONV1, DENSE, POLICY, as_the_original_saved, random_weights
from tfdist import checkpoint
from tfdist.settings import arguments, flagfiles
from tfdist.unreal.config import UnrealConfig

SMALL = ["--num_workers=0", "--num_threads=1", "--parallel_size=2", "--experience_history_size=30"]
ON_BEACON = ["--env_type=gym", f"--env_name={BEACON}", "--action_repeat=1"]
SLOT = f"{DENSE[1]}/RMSPropApplier"


def train(run_dir, steps, *flags, status=0):
    argv = [*SMALL, "--exchange_period=2", f"--run_dir={run_dir}", f"--max_time_step={steps}", *flags]
    return tfdist("unreal", *argv, status=status)


@pytest.mark.slow
def test_an_old_command_line_leaves_the_originals_files_and_lines(tmp_path):
    saves, log = tmp_path / "with-hyphen" / "saves", tmp_path / "log"
    bazel = ["--env_type", "gym", "--env_name", BEACON, "--use_pixel_change", "True", "--use_value_replay", "True"]
    flags = [*SMALL, *bazel, f"--checkpoint_dir={saves}", f"--log_file={log}", "--action_repeat=1"]
    lines = tfdist("unreal", *flags, "--max_time_step=640", "--save_interval_step=300").out.splitlines()

    assert lines[:4] == ["Could not find old checkpoint", "Press Ctrl+C to stop", *["Replay buffer filled"] * 2]
    assert sum(line.startswith("pi=[") for line in lines) == sum(line.startswith(" V=") for line in lines) == 4
    scores = [float(line.removeprefix("score=")) for line in lines if line.startswith("score=")]
    assert [(point.step, point.value) for point in events(log).Scalars("score")] == list(
        zip(range(20, 641, 20), scores, strict=True)
    )
    assert {path.name for path in saves.glob("*.index")} == {f"checkpoint-{step}.index" for step in (0, 320, 640)}
    assert float((saves / "wall_t.640").read_text()) == pytest.approx(checkpoint.load(saves).seconds, abs=1)
    assert {"loss/pixel_control", "loss/value_replay", "loss/reward_prediction"} < metrics(saves)[-1].keys()
    first, last = (restore_with_tf1(saves / f"checkpoint-{step}", random_weights()) for step in (0, 640))
    assert all((first[name] != last[name]).any() for name in first)

    again = tfdist("unreal", *SMALL, f"--run_dir={saves}", "--max_time_step=641")
    assert again.out.startswith(f"checkpoint loaded: {saves}/checkpoint-640\n>>> global step set:  640\n")
    assert "afresh" not in again.err and "score=" in again.out


@pytest.mark.slow
def test_a_seed_fixes_the_run_and_the_exchange_period_does_not_change_one_actors(tmp_path):
    def trained(name, *flags):
        train(tmp_path / name, 80, "--parallel_size=1", *flags)
        return checkpoint.load(tmp_path / name).arrays[POLICY[0]]

    local, on_ps = trained("a"), trained("b", "--exchange_period=1")
    other = checkpoint.load(untrained(tmp_path / "c", "unreal", "--seed=1")).arrays[POLICY[0]]
    np.testing.assert_allclose(on_ps, local, atol=1e-6)
    assert np.abs(local - random_weights()[POLICY[0]]).max() > 1e-4
    assert np.abs(other - local).max() > 0.01


@pytest.mark.slow
def test_it_learns_with_every_auxiliary_task(tmp_path):
    rate = ["--initial_alpha_low=1e-3", "--initial_alpha_high=1e-3", "--rmsp_alpha=0.9", "--rmsp_epsilon=1e-5"]
    flags = [*ON_BEACON, *rate, "--gamma=0", "--entropy_beta=0.05", "--pixel_change_lambda=0.001", "--num_threads=2"]
    out = train(tmp_path, 4000, *flags).out
    assert re.search(r"^### Performance : \d+ STEPS in \d+ sec\. \d+ STEPS/sec\. \d+\.\d\dM STEPS/hour$", out, re.M)
    assert {"loss/pixel_control", "loss/value_replay", "loss/reward_prediction"} < metrics(tmp_path)[-1].keys()
    assert tfdist("evaluate", tmp_path, "--json").json()["mean_return"] > 15  # Chance scores 5.


@pytest.mark.slow
def test_trains_on_a_cluster(tmp_path):
    flags = ["--preset=a3c", *ON_BEACON, "--local_t_max=2", "--parallel_size=3", "--exchange_period=1"]
    argv = ["unreal", *flags, "--num_workers=2", f"--run_dir={tmp_path / 'run'}", "--max_time_step=120"]
    with Process.tfdist(*argv, log=tmp_path / "log") as process:
        assert process.wait(400) == 0, process.output
    first, last = (checkpoint.load(path) for path in (tmp_path / "run" / "checkpoint-0", tmp_path / "run"))
    assert last.step == 120 and "score=" in process.output and "Replay buffer" not in process.output
    assert tfdist("inspect", tmp_path / "run", "--json").json()["pixel_control"] is False
    assert all((first.arrays[name] != last.arrays[name]).any() for name in (CONV1[0], SLOT))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensorflow", "version", "everything", "architecture"),
    [
        ("1.2", 2, False, {}),
        ("1.0", 2, True, {}),
        ("0.12", 1, True, {"action_input": False, "pixel_control": False}),
    ],
)
def test_resumes_every_era(tmp_path, tensorflow, version, everything, architecture):
    arrays = random_weights(7, **architecture)
    save_with_tf1(tmp_path / "checkpoint-5000", as_the_original_saved(arrays, tensorflow, everything), version)
    (tmp_path / "wall_t.5000").write_text("1234.5")
    assert ">>> global step set:  5000" in train(tmp_path, 5001).out
    resumed = checkpoint.load(tmp_path)
    assert resumed.step == 5040 and resumed.seconds > 1234.5
    for name, array in arrays.items():  # The learning rate is nearly 0 so close to the end.
        np.testing.assert_allclose(resumed.arrays[name], array, atol=1e-4)
    assert resumed.arrays[SLOT].min() == pytest.approx((0.25 if everything else 1) * 0.99**2)
    assert (tmp_path / "wall_t.5000").exists() and checkpoint.load(tmp_path / "checkpoint-5000").command is None


@pytest.mark.slow
@pytest.mark.parametrize(("name", "step"), [("maze", 2058), ("maze_early", 1020)])
def test_resumes_the_originals_runs(tmp_path, name, step):
    for path in legacy(f"unreal/{name}").iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    train(tmp_path, step + 1)
    assert metrics(tmp_path)[-1]["step"] == step + 40
    assert metrics(tmp_path)[-1]["seconds"] > float((tmp_path / f"wall_t.{step}").read_text())


@pytest.mark.parametrize("wall_t", [None, "nan"])
def test_a_lost_wall_t_is_only_a_warning(tmp_path, wall_t):
    save_with_tf1(tmp_path / "checkpoint-90", random_weights())
    if wall_t is not None:
        (tmp_path / "wall_t.90").write_text(wall_t)
    with without_workers():
        assert "wall_t.90 is missing or is not a number" in train(tmp_path, 90).err


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    save_with_tf1(tmp_path / "checkpoint-90", random_weights(num_actions=6, pixel_control=False))
    assert "--nouse_pixel_change" in train(tmp_path, 200, "--use_pixel_change", status=2).err
    assert "6 actions, but those of tfdist/Maze-v0 are Discrete(4)" in train(tmp_path, 200, status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env_name=seekavoid_arena_01"], "deepmind_lab"),
        (["--env_type=lab"], "nav_maze_static_01"),
        (["--preset=my_way_home"], ".[vizdoom]"),
        (["--env_type=gym", "--env_name=Brekout-v0"], "Did you mean Breakout-v0"),
        (["--experience_history_size=22"], "at least --local_t_max + 3"),
        (["--final_gamma=1"], "must be below 1"),
        (["--entropy_beta=0", "--final_entropy_beta=0.1"], "--entropy_beta must be above 0"),
        (["--grad_norm_clip=0"], "must be above 0"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, flags, message):
    for simulator in ("deepmind_lab", "vizdoom.gymnasium_wrapper"):
        monkeypatch.setitem(sys.modules, simulator, None)
    assert message in train(tmp_path, 100, *flags, status=2).err


def test_flags():
    def parse(*argv):
        return arguments.parse(UnrealConfig, argv, "unreal").settings

    config = parse("--use_pixel_change", "False", "--nouse_value_replay", "--grad_norm_clip=10")
    assert (config.use_pixel_change, config.use_value_replay, config.grad_norm_clip) == (False, False, 10.0)
    assert [name for name in flagfiles.presets("unreal") if not parse(f"--preset={name}").replays] == ["a3c"]


@pytest.mark.slow
def test_a_run_without_the_cpu_kernels_ends_at_the_same_weights(tmp_path, monkeypatch):
    train(tmp_path / "cpu", 80, *ON_BEACON)
    monkeypatch.setitem(sys.modules, "tfdist.nn.cpu", None)  # As if the folder had been deleted.
    train(tmp_path / "plain", 80, *ON_BEACON)
    first, ours, theirs = (checkpoint.load(tmp_path / name).arrays for name in ("cpu/checkpoint-0", "cpu", "plain"))
    for name in random_weights():
        change = theirs[name] - first[name]
        np.testing.assert_allclose(ours[name] - first[name], change, atol=0.01 * np.abs(change).max(), err_msg=name)
