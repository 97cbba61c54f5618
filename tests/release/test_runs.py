"""What users stored with a release loads, predicts the same and resumes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tfdist
from tests import helpers
from tests.release import probes, runs
from tfdist.dl2.config import DL2Config

EXPECTED = json.loads((Path(__file__).parent / "runs.json").read_text())
# The others share their trainer's code for resuming with one of these, and take longer to compile.
QUICK = ("thought_game", "ppo_discrete", "async_q_vectors", "dl2_sl")


@pytest.fixture(params=runs.RUNS)
def name(request):
    return request.param


def test_it_loads_and_predicts_the_same(name, tmp_path):
    run, run_dir = runs.RUNS[name], runs.unpack(name, tmp_path / "run")
    for prefix, outputs in EXPECTED[name]["outputs"].items():
        predicted = runs.predict(run, run_dir / prefix)
        for key, values in outputs.items():
            np.testing.assert_allclose(predicted[key], values, atol=2e-5 * np.abs(values).max(), rtol=0, err_msg=prefix)
    facts = helpers.tfdist("inspect", run_dir, "--json").json()
    assert facts.pop("settings").items() >= {"seed": 7}.items()
    facts |= {"checkpoint": Path(facts["checkpoint"]).name, "settings": {}}
    renamed = {"system": "thought_sc2"} if run.command in ("thought_game", "source_game") else {}  # See the changelog.
    assert facts.items() >= (EXPECTED[name]["inspect"] | renamed).items()


def test_its_flags_parse_to_the_same_values(name):
    config = probes.parsed(runs.RUNS[name].command, f"--flagfile={runs.FOLDER / name / 'flags.txt'}")
    assert probes.values(config, EXPECTED[name]["flags"]) == EXPECTED[name]["flags"]


def by_role(weights):
    """In order, without the numbers of a torso's weights. A new run may number a frozen one differently."""
    return sorted(((re.sub(r"torso/\d+_", "torso/", key), x) for key, x in weights.items()), key=lambda pair: pair[0])


def test_its_seed_draws_the_same_fresh_weights(name):
    fresh = probes.fresh_weights(runs.RUNS[name].command, *runs.RUNS[name].argv)
    pairs = zip(by_role(fresh), by_role(EXPECTED[name]["fresh"]), strict=True)
    for (key, drawn), (old_key, (norm, projection)) in pairs:
        assert (key, drawn) == (old_key, pytest.approx([norm, projection], abs=1e-4 * norm))


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in runs.RUNS])
def test_it_plays_and_resumes(name, tmp_path):
    run, run_dir, expected = runs.RUNS[name], runs.unpack(name, tmp_path / "run"), EXPECTED[name]
    assert runs.evaluate(run, run_dir).keys() >= set(expected["evaluate"])

    before, lines = tfdist.load_checkpoint(run_dir), helpers.metrics(run_dir)
    result = runs.resume(run, run_dir)
    after, all_lines = tfdist.load_checkpoint(run_dir), helpers.metrics(run_dir)
    assert "afresh" not in result.err and "fresh weights" not in result.err
    assert after.step == expected["resumed_step"] > before.step
    assert after.env_steps >= before.env_steps and after.seconds > before.seconds
    # The first release stored RL's defaults in a run that imitated with those of SL.
    unused = after.settings["sl_defaults"] if before.settings.get("training_mode") == "SL" else ()
    if before.settings.get("general_cluster"):  # It also stored the other simulator's settings, and read none.
        unused = before.settings.keys() & DL2Config.defaults().keys() - after.settings.keys()
    folders = ("run_dir", "checkpoint_dir", "log_file")
    kept = {key: value for key, value in before.settings.items() if key not in (run.budget, *folders, *unused)}
    assert {key: after.settings[key] for key in kept} == kept
    assert all_lines[: len(lines)] == lines
    assert {key for line in all_lines[len(lines) :] for key in line} >= set(expected["metrics"])
    assert all(after.arrays[key].shape == array.shape for key, array in before.arrays.items())
    changes = [
        np.abs(after.arrays[key] - before.arrays[key]).mean() for key in expected["fresh"] if key in after.arrays
    ]
    assert 0 < np.median([change for change in changes if change]) < 0.02  # Trained on, and not drawn again.
