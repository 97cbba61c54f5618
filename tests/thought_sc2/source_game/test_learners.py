"""Workers that share every minibatch take the steps that one of them would."""

import numpy as np
import pytest

from tests.helpers import Process, metrics, tfdist
from tfdist import load_checkpoint
from tfdist.cluster.config import usable_cores
from tfdist.rl import data_parallel
from tfdist.thought_sc2.network import POLICY, make_network
from tfdist.thought_sc2.source_game.config import SourceGameConfig

# A large epsilon, or Adam would make a whole step of the rounding in a gradient near zero.
SMALL = ["source_game", "--preset=stand_in", "--epochs=1", "--max_iters=1", "--adam_epsilon=1", "--initial_type=he"]
SMALL += ["--num_for_update=4", "--parallel=2", "--learning_rate=0.01", "--num_workers=0"]


def assert_same_change(run_dir, reference):
    before, expected = (load_checkpoint(reference / f"model.ckpt-{step}").arrays for step in (0, 1))
    after = load_checkpoint(run_dir).arrays
    assert after["global_step"] == expected["global_step"] > 2
    for kinds in (("weights", "kernel"), "gamma", "moving_mean", "moving_variance"):
        names = [name for name in before if name.startswith(POLICY) and name.endswith(kinds)]
        change, error = (np.hstack([(x[name] - expected[name]).ravel() for name in names]) for x in (before, after))
        assert np.linalg.norm(error) < 0.01 * np.linalg.norm(change), kinds
    assert metrics(run_dir)[0]["env_steps"] == metrics(reference)[0]["env_steps"]


def test_two_workers_pool_batch_norm_and_the_value_loss(tmp_path, monkeypatch):
    flags = [*SMALL, "--use_bn", "--batch_size=7", "--max_agent_steps=1800", "--num_threads=2", "--learners=all"]
    flags += ["--decay_steps=6"]  # So that the order of the rates matters too.
    shared = tfdist(*flags, f"--run_dir={tmp_path}/all")
    monkeypatch.setattr(data_parallel, "inter_op_threads", lambda: 1)  # The two would wait for each other for ever.
    alone = tfdist(*flags, f"--run_dir={tmp_path}/alone")
    assert "too few threads" in alone.err
    assert ("too few threads" in shared.err) == (usable_cores() == 1)
    assert_same_change(tmp_path / "all", tmp_path / "alone")


@pytest.mark.slow
def test_a_cluster_shares_minibatches_that_have_fewer_rows_than_it_has_workers(tmp_path):
    flags = [*SMALL, "--use_bn", "--batch_size=2", "--max_agent_steps=540", "--learning_rate=0.0001"]
    tfdist(*flags, "--num_threads=1", f"--run_dir={tmp_path}/one")
    cluster = ["--num_workers=3", "--learners=all", f"--run_dir={tmp_path}/all"]
    with Process.tfdist(*flags, *cluster, log=tmp_path / "log") as process:
        assert process.wait() == 0, process.output
    assert_same_change(tmp_path / "all", tmp_path / "one")


def test_sharing_pays_for_the_tower_alone():
    for add_image in (False, True):
        network = make_network(SourceGameConfig(use_bn=True, add_image=add_image))
        assert data_parallel.pays(network, 256, workers=2) == add_image


def test_an_exchange_period_cannot_be_shared(tmp_path):
    refused = tfdist(*SMALL, "--learners=all", "--exchange_period=5", f"--run_dir={tmp_path}", status=2)
    assert "--learners=all needs --exchange_period=0" in refused.err
