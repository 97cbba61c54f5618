"""Finding, reading and writing checkpoints."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import restore_with_tf1, save_with_tf1, tfdist
from tfdist import UserError
from tfdist.checkpoint import Checkpoint, load, write

ARRAYS = {"layer/w": np.arange(6, dtype=np.float32).reshape(2, 3), "step": np.int32(7)}


@pytest.mark.parametrize("version", [1, 2])
def test_every_way_to_name_a_moved_checkpoint(tmp_path, version):
    save_with_tf1(tmp_path / "old" / "model.ckpt-9", {"layer/w": np.zeros(1)}, version)
    save_with_tf1(tmp_path / "old" / "model.ckpt-10", ARRAYS, version)
    moved = tmp_path / "top" / "a run [1]*"
    shutil.copytree(tmp_path / "old", moved)
    save_with_tf1(tmp_path / "old" / "model.ckpt-10", {"layer/w": np.ones(1)}, version)  # What the state file names.
    (moved / "model.ckpt-10.meta").touch()
    names = [moved, f"{moved}/", moved.parent, moved / "checkpoint", moved / "model.ckpt-10", *moved.glob("*-10.*")]
    for name in names:
        found = load(name)
        assert (found.path, found.command) == (moved / "model.ckpt-10", None)
        np.testing.assert_equal(found.arrays, ARRAYS)


def test_what_is_written_comes_back_and_tf1_reads_it(tmp_path):
    checkpoint = Checkpoint(tmp_path / "mini", ARRAYS, "toy", {"a": [1, "é"]}, 3, 40, 1.5, {"best": np.float32(2)})
    write(checkpoint)
    assert load(tmp_path).header() == checkpoint.header()
    np.testing.assert_equal(restore_with_tf1(tmp_path / "mini", ARRAYS), ARRAYS)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mini.data-00000-of-00001", "mini.index"]


def test_format_1_stays_readable(tmp_path):
    """Spelt out here, so that a change to the writer cannot change what this test reads."""
    header = '{"command": "toy", "settings": {"seed": 4}, "step": 3, "env_steps": 9, "seconds": 0.5, "state": {"a": 1}}'
    save_with_tf1(tmp_path / "x", {**ARRAYS, "tfdist/format_version": np.int32(1), "tfdist/header": header})
    *counters, state = load(tmp_path).header().values()
    assert counters == ["toy", {"seed": 4}, 3, 9, 0.5]
    assert state.keys() == {"a", "tfdist/history"} and state["a"] == 1
    save_with_tf1(tmp_path / "x", {**ARRAYS, "tfdist/format_version": np.int32(99)})
    with pytest.raises(UserError, match=r"format 99.*upgrade tfdist"):
        load(tmp_path)


class Killed(BaseException):
    """Passes every handler for errors, as a kill does."""


def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    outcomes = []
    for moment in itertools.count():
        prefix = tmp_path / str(moment) / "mini"
        prefix.parent.mkdir()
        write(Checkpoint(prefix, {"w": np.zeros(3)}, step=0))
        calls = itertools.count()

        def dying(function, calls=calls, moment=moment):
            def call(*arguments, **options):
                if next(calls) == moment:
                    raise Killed
                return function(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for owner, name in [
                (Path, "rename"),
                (Path, "replace"),
                (Path, "mkdir"),
                (os, "fsync"),
                (tf.raw_ops, "SaveV2"),
            ]:
                patch.setattr(owner, name, dying(getattr(owner, name)))
            try:
                write(Checkpoint(prefix, {"w": np.ones(5)}, step=1))
            except Killed:
                pass
            else:
                break
        found = load(prefix)
        assert found.arrays["w"].tolist() == [[0] * 3, [1] * 5][found.step]
        outcomes.append(found.step)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, index: os.truncate(data, 5), "truncated, corrupt"),
        (lambda data, index: data.write_bytes(b"\1" * data.stat().st_size), "truncated, corrupt"),
        (lambda data, index: os.truncate(index, 20), "truncated, corrupt"),
        (lambda data, index: data.unlink(), "has lost its .data file"),
        (lambda data, index: index.unlink(), "mini.index is missing"),
        (lambda data, index: (data.unlink(), index.unlink()), "there is no checkpoint in or below"),
        (lambda data, index: None, "is not a checkpoint of Thought-SC2"),
    ],
)
def test_a_bad_checkpoint_gives_one_message(tmp_path, damage, message):
    save_with_tf1(tmp_path / "mini", ARRAYS)
    damage(tmp_path / "mini.data-00000-of-00001", tmp_path / "mini.index")
    result = tfdist("evaluate", tmp_path, status=2)
    assert message in result.err
    assert len(result.err.splitlines()) == 1


def test_other_mistakes_are_named(tmp_path):
    for run in "ab":
        save_with_tf1(tmp_path / run / "mini", ARRAYS)
    assert "holds 2 runs" in tfdist("inspect", tmp_path, status=2).err
    assert f"{tmp_path}/a has mini" in tfdist("inspect", tmp_path / "a" / "mimi", status=2).err
    (tmp_path / "notes.txt").write_text("hello")
    assert "not a checkpoint" in tfdist("inspect", tmp_path / "notes.txt", status=2).err
    assert "layer/w [2, 3]" in tfdist("inspect", tmp_path / "a").out
    with pytest.raises(UserError, match=r"Missing: b \[4\]\n.*layer/w is \[2, 3\], needed \[1\]\n  Unused: step \[\]"):
        load(tmp_path / "a").take({"layer/w": np.zeros(1), "b": np.zeros(4)})
