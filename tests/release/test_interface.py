"""A script written against the release keeps working. Names and optional parameters may be added."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import tfdist
from tests import helpers
from tests.release import runs, script, sparse_script

EXPECTED = json.loads((Path(__file__).parent / "interface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    run_dir = runs.unpack("script", tmp_path_factory.mktemp("script") / "run")
    script.train(run_dir, steps=5)
    return run_dir


def breaks(old, new):
    """The parameters on which some call that fits the old signature fails or changes its meaning."""
    by_name = {name: (index, kind, default) for index, (name, kind, *default) in enumerate(new)}
    broken = []
    for index, (name, kind, *default) in enumerate(old):
        new_index, new_kind, new_default = by_name.pop(name, (None, None, None))
        same_kind = new_kind == kind or (new_kind == "POSITIONAL_OR_KEYWORD" and not kind.startswith("VAR"))
        if not same_kind or (kind in POSITIONAL and new_index != index) or (default and new_default != default):
            broken.append(name)
    return broken + [name for name, (_, kind, default) in by_name.items() if not default and not kind.startswith("VAR")]


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, d=0, *, c=2, **more: 0, []),
        (lambda a, d=0, b=1, *, c=2: 0, ["b"]),
        (lambda a, b=3, *, c: 0, ["b", "c"]),
        (lambda x, b=1, *, c=2: 0, ["a", "x"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
    ],
)
def test_what_counts_as_a_break(function, broken):
    assert breaks(script.parameters(lambda a, b=1, *, c=2: 0), script.parameters(function)) == broken


def test_names_and_signatures(resumed):
    found = script.signatures(resumed)
    assert found.keys() >= EXPECTED["signatures"].keys()
    broken = {name: breaks(old, found[name]) for name, old in EXPECTED["signatures"].items()}
    assert not any(broken.values()), {name: parameters for name, parameters in broken.items() if parameters}
    assert issubclass(tfdist.UserError, tfdist.TfdistError)
    assert gymnasium.registry.keys() >= set(EXPECTED["environments"]["ids"])


def test_the_script_resumes_its_run_with_the_same_arithmetic(resumed):
    assert script.SEEN["calls"] == ["begin", "after_create_session", *["before_run", "after_run"] * 2]
    assert script.SEEN["first_step"] == 3 and script.SEEN["closed"]
    assert script.SEEN["end"] == (True, 5, 50, 3, resumed)
    checkpoint = tfdist.load_checkpoint(resumed)
    assert (checkpoint.path, checkpoint.command, checkpoint.settings["size"]) == (resumed / "walk-5", "descent", 3)
    assert (checkpoint.step, checkpoint.env_steps, checkpoint.state["sizes"]) == (5, 50, 15) and checkpoint.seconds > 0
    assert checkpoint.arrays.keys() == EXPECTED["arrays"].keys()
    for name, values in EXPECTED["arrays"].items():
        np.testing.assert_allclose(checkpoint.arrays[name], values, rtol=1e-5, err_msg=name)
    assert tfdist.load_checkpoint(resumed / "mine").step == 5
    assert [line["step"] for line in helpers.metrics(resumed)] == [0, 1, 2, 3, 4]
    assert [point.step for point in helpers.events(resumed).Scalars("own/scalar")] == [0, 1, 2, 3, 4]


def test_a_sparse_group_resumes_with_the_same_arithmetic(tmp_path):
    sparse_script.train(run_dir := runs.unpack("sparse_script", tmp_path / "run"), steps=5)
    arrays = tfdist.load_checkpoint(run_dir).arrays
    assert arrays.keys() == EXPECTED["sparse_arrays"].keys()
    for name, values in EXPECTED["sparse_arrays"].items():
        np.testing.assert_allclose(arrays[name], values, rtol=1e-5, err_msg=name)
