"""A checkpoint whose header is of the wrong shape is refused by everything that reads it."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import tfdist, untrained, without_workers
from tfdist import UserError, load_model
from tfdist.checkpoint.format import HEADER_KEY, VERSION_KEY

TINY = ["--env_name=CartPole-v1", "--hidden_sizes=8", "--num_envs=2", "--rollout_steps=8", "--batch_size=16"]
AT_ONCE = ["--num_workers=0", "--num_threads=1", "--max_seconds=0"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("whole"), "ppo", *TINY)


@pytest.fixture
def edited(whole, tmp_path):
    """A copy of the run, whose header is what `change` makes of it."""

    def edit(change, **other_arrays):
        run = shutil.copytree(whole, tmp_path / "run")
        reader = tf.train.load_checkpoint(prefix := str(run / "model.ckpt-0"))
        arrays = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
        header = change(json.loads(arrays[HEADER_KEY]))
        arrays |= {HEADER_KEY: json.dumps(header) if isinstance(header, dict | list) else header, **other_arrays}
        tensors = [tf.constant(array) for array in arrays.values()]
        tf.raw_ops.SaveV2(prefix=prefix, tensor_names=[*arrays], shape_and_slices=[""] * len(arrays), tensors=tensors)
        return run

    return edit


def field(**values):
    return lambda header: header | values


def setting(**values):
    return lambda header: header | {"settings": header["settings"] | values}


def refusals(run):
    """What each reader that builds the network says."""
    with pytest.raises(UserError) as error:
        load_model(run)
    yield str(error.value)
    for argv in (["inspect", run], ["evaluate", run], ["export", run, run.parent / "export"]):
        yield tfdist(*argv, status=2).err
    with without_workers():
        yield tfdist("ppo", f"--run_dir={run}", *AT_ONCE, status=2).err
        yield tfdist("ppo", f"--init_from={run}", f"--run_dir={run.parent / 'new'}", *AT_ONCE, status=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: [1], "must be an object of command, settings"),
        (lambda _: 5.0, "is not text"),
        (lambda _: "[" * 100_000, "more than 100 levels deep"),
        (field(state={"mine": json.loads("[" * 500 + "]" * 500)}), "more than 100 levels deep"),
        (field(ignore_unused=True), "must be an object of"),
        (field(command=["ppo"]), 'command cannot be ["ppo"]'),
        (field(settings=[1]), "settings cannot be [1]"),
        (field(step="7"), 'step cannot be "7"'),
        (field(step=-1), "step cannot be -1"),
        (field(env_steps=10**30), "env_steps cannot be 1000"),
        (field(seconds=float("nan")), "seconds cannot be NaN"),
        (field(state=None), "state cannot be null"),
        (field(state={"recent_returns": 3}), "recent_returns cannot be 3"),
        (field(state={"tfdist/saved": [{"name": "a"}]}), "tfdist/saved cannot be"),
        (setting(hidden_sizes="8"), 'hidden_sizes is "8", and must be of type tuple[int, ...]'),
        (setting(lstm_size=0.5), "lstm_size is 0.5, and must be of type int"),
        (setting(env_name=None), "env_name is null"),
        (setting(seed=[1]), "seed is [1]"),
    ],
)
def test_every_reader_refuses_a_header_of_the_wrong_shape(edited, change, message):
    run = edited(change)
    before = (run / "model.ckpt-0.data-00000-of-00001").read_bytes()
    for said in refusals(run):
        assert message in said
    tfdist("compare", run, status=2)
    assert (run / "model.ckpt-0.data-00000-of-00001").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting(hidden_sizes=[10**9]), "the limit is 500,000,000"),
        (setting(lstm_size=10**30), ""),
        (setting(env_kwargs="[" * 100_000), "must be a JSON object"),
        (setting(observation_shape=[-1]), ""),
        (setting(action_bounds=[]), ""),
        (setting(action_shape=[-1]), ""),
    ],
)
def test_every_reader_refuses_settings_that_describe_no_network(edited, change, message):
    for said in refusals(edited(change)):
        assert message in said


def test_a_version_of_the_wrong_shape_is_refused(edited):
    assert all(VERSION_KEY in said for said in refusals(edited(field(), **{VERSION_KEY: np.ones(2)})))


def test_numbers_that_a_program_wrote_in_another_type_are_read(edited):
    config = load_model(edited(setting(hidden_sizes=[8.0], total_steps=1e6, gamma=1, masked=0))).config
    assert repr((config.hidden_sizes, config.total_steps, config.gamma, config.masked)) == "((8,), 1000000, 1, False)"
