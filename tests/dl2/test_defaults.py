"""Which learner and which arithmetic a run gets."""

import json

import numpy as np
import pytest

from tests.dl2.support import TINY, random_weights, tiny
from tests.helpers import metrics, save_with_tf1, tfdist, untrained
from tfdist import load_checkpoint
from tfdist.checkpoint import Checkpoint
from tfdist.dl2.config import POLICY, DL2Config
from tfdist.dl2.network import network_of
from tfdist.dl2.simulator.models import MODEL_NAMES
from tfdist.dl2.trainer import DL2
from tfdist.settings import Sources, arguments

CLUSTER = [f"--{name}={value}" for name, value in TINY.items() if name != "sched_window_size"]
ALONE = ["--num_workers=0", "--num_threads=1"]


def configured(flags, earlier=None, same_run=True):
    """The settings of a run with these flags, after a checkpoint of the settings `earlier`."""
    stored = json.loads(json.dumps(earlier.as_dict())) if earlier else {}
    sources = arguments.parse(DL2Config, [*ALONE, *flags.split()], "dl2").sources.over(stored, same_run=same_run)
    checkpoint = earlier and Checkpoint("earlier", {}, "dl2", stored)
    sources = DL2.with_preset(sources, checkpoint)
    return DL2.derive(sources.resolve(), checkpoint, sources)


def exploration(config):
    return config.corrected, config.inject_samples, config.priority_replay


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--preset=testbed --seed=3 --run_dir=here --corrected",
        "--cluster_num_nodes=9 --job_arrival_pattern=Poisson --ps_worker=false",
        "--tot_num_steps=5000 --val_interval=7 --val_dataset=2 --max_seconds=9",
        "--nosynchronous --num_agents=4 --task_cost=0.1",
    ],
)
def test_a_run_that_chooses_no_learner_is_the_tuned_one(flags, capsys):
    expected = configured(f"--preset=tuned {flags}")
    assert not capsys.readouterr().err
    assert configured(flags) == expected
    assert "--preset=tuned" in capsys.readouterr().err


def test_there_is_an_agent_for_each_worker_of_the_cluster():
    sources = DL2.with_preset(Sources(DL2Config), None)
    assert DL2.derive(sources.resolve().replace(num_workers=3), None, sources).num_agents == 3


def test_a_small_budget_leaves_steps_for_rl():
    assert configured("--tot_num_steps=100").sl_steps == 50


@pytest.mark.parametrize("flags", ["--training_mode=RL", "--learning_rate=0.0001", "--preset=original --corrected"])
def test_a_learners_flag_chooses_the_corrected_actor_critic(flags):
    config = configured(flags)
    assert (config.has_critic, config.tot_num_steps, exploration(config)) == (True, 10**6, (True, False, False))


@pytest.mark.parametrize("flags", ["--preset=original --preset=testbed", "--preset=testbed --preset=original"])
def test_the_original_preset_has_the_originals_defaults_at_any_size(flags):
    config = configured(flags)
    assert (config.has_critic, exploration(config)) == (True, (False, True, True))
    assert (config.cluster_num_nodes, config.sched_window_size, config.learning_rate) == (6, 20, 1e-4)


@pytest.mark.parametrize("text", ["TESTBED = True", "INJECT_SAMPLES = True\nPRIORITY_REPLAY = True\nTESTBED = True"])
def test_an_originals_settings_file_gets_its_learner_corrected(text, tmp_path):
    (file := tmp_path / "parameters.py").write_text(text)
    config = configured(f"--flagfile={file}")
    assert (config.has_critic, exploration(config)) == (True, (True, False, False))
    assert exploration(configured(f"--flagfile={file} --preset=original")) == (False, True, True)
    assert configured(f"--preset=tuned --flagfile={file}") == configured("--preset=tuned --testbed")


def test_an_originals_checkpoint_gets_its_learner_corrected(tmp_path):
    old = save_with_tf1(tmp_path / "policy_sl_ps_worker_5.ckpt", random_weights(network_of(tiny(), POLICY)))
    run_dir = untrained(tmp_path / "run", "dl2", "--preset=small", "--val_dataset=0", f"--policy_nn_model={old}")
    config = DL2Config.from_dict(load_checkpoint(run_dir).settings)
    assert (config.has_critic, config.sched_window_size, exploration(config)) == (True, 4, (True, False, False))


def test_a_resume_keeps_its_arithmetic_unless_told_and_a_new_run_is_corrected():
    original = configured("--preset=original")
    assert configured("", original) == original
    assert exploration(configured("--corrected", original)) == (True, False, False)
    assert exploration(configured("", original, same_run=False)) == (True, False, False)
    injecting = configured("--inject_samples --priority_replay")
    assert exploration(configured("--corrected", injecting)) == (True, True, True)


def test_a_run_from_a_bidders_weights_goes_on_with_the_tuned_rl():
    assert configured("", configured(""), same_run=False) == configured("--preset=tuned --training_mode=RL")


@pytest.mark.slow
def test_a_plain_run_resumes_and_its_flags_run_it_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "No learner" in tfdist("dl2", *ALONE, *CLUSTER, "--val_dataset=1", "--tot_num_steps=4").err
    first = load_checkpoint("Models/rl")
    assert "No learner" not in tfdist("dl2", "--flagfile=Models/rl/flags.txt", "--run_dir=again").err
    np.testing.assert_equal(dict(load_checkpoint("again").arrays), dict(first.arrays))
    assert "Changed since: --tot_num_steps 4 -> 6." in tfdist("dl2", *ALONE, "--tot_num_steps=6").err
    assert "\n--job_order_shuffle=False\n" in (tmp_path / "Models/rl/flags.txt").read_text()
    assert "another --run_dir" in tfdist("dl2", *ALONE, "--preset=original", status=2).err


def test_a_comparison_is_corrected_unless_its_preset_or_its_checkpoint_says_otherwise(tmp_path):
    rows = [f"{model},{n},{n},{speed}" for model in MODEL_NAMES for n, speed in [(1, 50), (2, 60), (3, 0), (4, 90)]]
    (tmp_path / "speeds.csv").write_text("\n".join(["model,ps,workers,speed", *rows]))
    simulator = [*CLUSTER, f"--speed_file={tmp_path}/speeds.csv", "--max_num_workers=4"]
    run_dir = untrained(tmp_path / "run", "dl2", *simulator, "--preset=original", "--val_dataset=0")

    def optimus(*flags):
        return tfdist("dl2_compare", *simulator, "--val_dataset=1", "--json", *flags).json()["Optimus"]

    assert optimus() == optimus("--corrected", f"--checkpoint={run_dir}") != optimus("--preset=original")
    assert optimus(f"--checkpoint={run_dir}") == optimus("--preset=original")


@pytest.mark.slow
def test_a_collapsed_run_stops_and_keeps_its_best(tmp_path):
    learner = ["--preset=original", "--learning_rate=0.1", "--replay_memory_size=64", "--mini_batch_size=16"]
    result = tfdist(
        "dl2", *ALONE, *CLUSTER, *learner, "--val_dataset=1", "--tot_num_steps=3000", f"--run_dir={tmp_path}"
    )
    assert "The policy has collapsed" in result.err
    lines = metrics(tmp_path)
    assert 500 <= load_checkpoint(tmp_path).step == lines[-1]["step"] < 3000
    assert lines[-1]["Central Policy Entropy"] == pytest.approx(0, abs=1e-3)
    # Both the last exchange and the validation that follows the stop are in the last line.
    assert load_checkpoint(tmp_path / "best").state["validation_jct"] == lines[-1]["best_val_jct"]
    assert lines[-1]["best_val_jct"] == min(line["val_jct"] for line in lines if "val_jct" in line)
