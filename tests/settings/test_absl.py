"""The flags as absl flags, in scripts that have flags of their own."""

import dataclasses
import json
import sys

import pytest
from absl import flags, logging
from absl.testing import flagsaver

import tfdist
from tests import helpers
from tests.helpers import Process
from tests.toy import Config, Toy
from tfdist import cli
from tfdist.ppo.config import PPOModelConfig
from tfdist.settings import Settings, arguments, registry

FLAGS = flags.FLAGS


@pytest.fixture
def script(monkeypatch):
    """A process that has parsed nothing yet. Calls `tfdist.main`, and returns the sources that it would train with."""

    def main(system, *argv, before=lambda: None):
        trained = []
        monkeypatch.setattr(sys, "argv", ["script.py", *argv])
        monkeypatch.setattr("tfdist.training.train.train", lambda _, sources, hooks: trained.append(sources))
        before()
        with pytest.raises(SystemExit) as exit_info:
            tfdist.main(system)
        return trained[0] if trained else exit_info.value.code

    monkeypatch.setattr(registry, "_parsed_here", False)
    monkeypatch.setattr(logging.logging.root, "handlers", [])
    registry.forget_others(Settings)  # flagsaver cannot bring back a flag that a script has taken over.
    with flagsaver.flagsaver():
        FLAGS.unparse_flags()
        yield main
    FLAGS.unparse_flags()


def test_a_scripts_flags_live_beside_the_settings(script, capsys):
    flags.DEFINE_integer("N", 1, "The script's own.", module_name="script.py")
    flags.DEFINE_boolean("dry_run", True, "A switch.", module_name="script.py")
    sources = script(Toy, "--N", "3", "--no-dry-run", "--steps=1e3", "-v", "1", "--undefok=gone", "--nogone")
    assert (FLAGS.N, FLAGS.dry_run, FLAGS.steps, sources.given) == (3, False, 1000, {"steps": 1000})
    assert logging.level_debug()
    assert script(Toy, "--dry_rum") == 2
    assert "Did you mean --dry_run?" in capsys.readouterr().err
    for option, lists_absl in [("--help", False), ("--helpfull", True)]:
        assert script(Toy, option) == 0
        shown = capsys.readouterr().out
        assert ("The script's own." in shown, "--steps=" in shown, "--verbosity" in shown) == (True, True, lists_absl)


def test_a_flag_that_both_define_is_one_flag(script):
    class Mine(Toy):
        pass

    flags.DEFINE_string("seed", "5", "Defined after the system.")
    flags.DEFINE_integer("units", 7, "So is this.")
    sources = script(Mine, "--seed=6")
    assert (FLAGS.seed, sources.resolve()) == ("6", Config(seed=6, units=7))
    assert sources.over({"seed": 1, "units": 2}, same_run=True).resolve() == Config(seed=6, units=2)
    assert script(Mine, "--seed=six") == 2


def test_a_setting_may_have_a_name_of_absls(script):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Loud(Config):
        verbosity: str = tfdist.flag("low", "Not absl's.")

    assert script(type("Mine", (Toy,), {"config_class": Loud}), "--verbosity=high").resolve().verbosity == "high"


def test_what_app_run_parsed_and_what_the_script_then_set_both_count(script):
    class Mine(Toy):
        pass

    def app_run():
        FLAGS(sys.argv)
        FLAGS.units = 9

    flags.DEFINE_multi_string("tag", [], "Must not be parsed twice.")
    config = script(
        Mine, "--tag=a", "--steps=5", "--units=2", "--simulator", "False", "input", before=app_run
    ).resolve()
    assert (config, FLAGS.tag) == (Config(steps=5, units=9, simulator=False), ["a"])


@pytest.mark.parametrize(
    "argv", ["RUN --greedy False --gamma=0.5", "--gamma=0.5 --nogreedy RUN", "--anneal RUN --greedy=0 --gamma=.5"]
)
def test_a_models_flags_may_stand_anywhere(argv, monkeypatch):
    lines = []
    monkeypatch.setattr(cli.COMMANDS["evaluate"], "run", lines.append)
    helpers.tfdist("evaluate", *argv.split())
    (path,), values = lines[0].positional, arguments.parse_values(PPOModelConfig, lines[0].unknown, "evaluate")
    assert (path, values["greedy"], values["gamma"]) == ("RUN", False, 0.5)


SCRIPT = """
import json, sys

from tfdist.tensorflow_internals import import_without_keras
import_without_keras()  # A spawned task starts sooner.

import tensorflow as tf
from absl import app, flags, logging

import tfdist
from tests.toy import Counter, Toy

FLAGS = flags.FLAGS
flags.DEFINE_string("greeting", "hello", "The script's own.")


class Greeter(Counter):
    def collect(self):
        logging.debug("a worker's debug line")
        print("WORKER", json.dumps([FLAGS.greeting, FLAGS.steps]), flush=True)
        return super().collect()


class Mine(Toy):
    worker_class = Greeter


if "spawn" in sys.argv:  # After an op, the tasks cannot be forked, and each runs it again before it can size its pools.
    tf.constant(1) + 1

if __name__ == "__main__":
    app.run(lambda argv: tfdist.main(Mine))
"""


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_under_app_run_workers_read_the_scripts_flags_and_sum_with_each_other(tmp_path, start):
    (tmp_path / "script.py").write_text(SCRIPT)
    flags = ["--greeting=a # b", "--steps=1", "--num_workers=2", "--each", "--verbosity=1"]
    with Process(
        [sys.executable, tmp_path / "script.py", start, *flags], tmp_path / "log.txt", cwd=tmp_path, fork=True
    ) as process:
        assert process.wait() == 0, process.output
    assert f"WORKER {json.dumps(['a # b', 1])}" in process.output
    assert "a worker's debug line" in process.output
    assert '--greeting="a # b"\n' in (tmp_path / "runs" / "toy" / "flags.txt").read_text()


def test_verbosity_silences_every_tasks_progress_and_keeps_the_warnings(tmp_path):
    (tmp_path / "empty.txt").touch()
    flags = ["--preset=cartpole", "--total_steps=512", "--num_workers=1", f"--flagfile={tmp_path / 'empty.txt'}"]
    outputs = []
    for index, extra in enumerate([[], ["--verbosity=-1"]]):
        command = [sys.executable, "-m", "tfdist", "ppo", *flags, *extra, f"--run_dir=run{index}"]
        with Process(command, tmp_path / f"log{index}.txt", cwd=tmp_path, fork=True) as process:
            assert process.wait() == 0, process.output
        outputs.append(process.output)
    for line in ("Starting a local cluster", "Starting from fresh weights", "worker 0 computes on"):
        assert [line in output for output in outputs] == [True, False]
    assert all("holds no flags" in output and "Finished at step" in output for output in outputs)
