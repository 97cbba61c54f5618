"""What a launch keeps of a run's settings, and which launches are refused."""

import dataclasses
import fcntl
import json
import os
import re

import pytest

import tfdist
from tests import helpers
from tests.toy import Config, Counter, Toy
from tfdist.cli import COMMANDS
from tfdist.dl2.config import DL2Config
from tfdist.dl2.trainer import DL2
from tfdist.settings import Sources, arguments, flagfiles
from tfdist.training.config import Places

TRAINERS = ["thought_game", "source_game", "ppo", "async_q", "unreal", "dl2"]
THREADS = {"num_workers": 0, "num_threads": 1}


def parse(command, *argv):
    return arguments.parse(COMMANDS[command].settings(), argv, command).sources


def stored(config):
    return json.loads(json.dumps(config.as_dict()))


def resume(command, first, second=""):
    earlier = stored(parse(command, *first.split()).resolve())
    return parse(command, *second.split()).over(earlier, same_run=True).resolve()


def train(system=Toy, hooks=(), **flags):
    tfdist.train(system, Sources(system.config_class, THREADS | flags), hooks=hooks)


@pytest.mark.parametrize("command", TRAINERS)
def test_every_preset_survives_a_resume_but_the_cluster_does_not(command):
    for preset in flagfiles.presets(command):
        launch = f"--preset={preset} --seed=7 --recovery_secs=3"
        resumed = resume(command, f"{launch} --num_ps=3 --ps_hosts=a:1 --max_seconds=5 --run_dir=moved")
        assert resumed == parse(command, *launch.split()).resolve()


@pytest.mark.parametrize(
    ("command", "first", "second", "expected"),
    [
        ("async_q", "--max_to_keep=500 --display", "--max_step=9", {"max_to_keep": 500, "display": False}),
        ("async_q", "--train_frequency=20", "--num_actors=5", {"actors": 5}),
        ("unreal", "--max_time_step=50 --local_t_max=5", "--experience_history_size=9", {"max_time_step": 50}),
        ("unreal", "--env_type=gym --env_name=A-v0", "--env_name=B-v0", {"env_type": "gym"}),
        ("ppo", '--env_name=A-v0 --env_kwargs={"a":1}', "--env_name=A-v0", {"env_kwargs": '{"a":1}'}),
        ("ppo", '--env_name=A-v0 --env_kwargs={"a":1}', "--env_name=B-v0", {"env_kwargs": ""}),
        ("thought_game", "--debug_mode --parallel=1 --gamma=0.5", "", {"debug_mode": False, "parallel": 10}),
        ("dl2", "--max_num_checkpoints=0 --experiment_name=a", "", {"max_num_checkpoints": 0, "experiment_name": "a"}),
        ("dl2", "--preset=small --tot_num_jobs=5", "--preset=small", {"tot_num_jobs": 5}),
        ("dl2", "--preset=testbed --tot_num_jobs=10", "--large_scale", {"tot_num_jobs": 200, "testbed": False}),
    ],
)
def test_what_a_resume_keeps(command, first, second, expected):
    config = resume(command, first, second)
    assert {name: getattr(config, name) for name in expected} == expected


def test_a_conflict_with_a_stored_flag_names_it():
    with pytest.raises(
        tfdist.UserError, match=r"must divide --train_frequency=20\. The checkpoint stores --num_actors=16"
    ):
        resume("async_q", "--num_actors=16", "--train_frequency=20")


def test_a_warm_start_takes_only_what_the_weights_depend_on():
    earlier = stored(parse("thought_game", "--use_bn", "--train_iters=3", "--seed=1").resolve())
    assert parse("thought_game").over(earlier).resolve() == parse("thought_game", "--use_bn").resolve()


def dl2(earlier=None, **flags):
    sources = Sources(DL2Config, {"num_workers": 0, **flags}).over(earlier or {}, same_run=True)
    return DL2.derive(sources.resolve(), None, sources)


@pytest.mark.parametrize("mode", ["SL", "SL+RL"])
def test_dl2s_workers_imitate_as_the_chief_does(mode):
    chief = dl2(training_mode=mode, learning_rate=0.05, sl_learning_rate=0.05, job_order_shuffle=False)
    for config in (chief, DL2Config.from_dict(stored(chief)), dl2(stored(chief))):
        imitation = config.phase("SL")
        assert (imitation.learning_rate, imitation.job_order_shuffle, imitation.val_interval) == (0.05, False, 50)


def test_dl2_leaves_imitations_defaults_behind_and_keeps_what_was_chosen():
    imitation = dl2(training_mode="SL", val_interval=7)
    assert (imitation.learning_rate, imitation.tot_num_steps) == (0.005, 100_000)
    assert dl2(stored(imitation)) == imitation
    assert dl2(stored(imitation), training_mode="RL") == dl2(training_mode="RL", val_interval=7)
    first_format = stored(DL2Config(training_mode="SL", val_interval=7, tot_num_steps=100_000, inject_samples=False))
    del first_format["sl_defaults"]
    assert dl2(first_format) == imitation


def test_workers_and_a_resume_hold_the_chiefs_settings(tmp_path, capsys):
    seen = []

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Wide(Config):
        width: int = tfdist.flag(1, "Weights depend on it.", sticky=True)

    class Recording(Counter):
        def __init__(self, config, context):
            super().__init__(config, context)
            seen.append(config)

    class Mine(Toy):
        config_class, worker_class = Wide, Recording

        @classmethod
        def derive(cls, config, checkpoint, sources):
            return sources.fill(config, pause=1e-6 if checkpoint else 1e-5)

    place = {"run_dir": str(tmp_path), **THREADS}
    tfdist.train(Mine, Wide(steps=1, units=2, width=3, slow_worker=5, **place))
    assert "Chosen to suit this run: --pause=1e-05\n" in capsys.readouterr().err
    checkpoint = tfdist.learn(Mine, steps=2, units=4, **place)  # 4 is the default, and is meant.
    assert checkpoint.step == 2
    assert "Keeping" not in capsys.readouterr().err
    tfdist.train(Mine, Wide(steps=3, **place))
    assert re.search("Keeping the run's .*--width=3", capsys.readouterr().err)
    assert [(config.steps, config.units) for config in seen] == [(1, 2), (2, 4), (3, 4)]
    assert {(config.width, config.slow_worker, config.pause) for config in seen} == {(3, 5, 1e-5)}
    assert stored(seen[-1]) == tfdist.load_checkpoint(tmp_path).settings


def test_flags_txt_runs_the_job_again_and_only_training_rewrites_it(tmp_path, capsys):
    path = tmp_path / "flags.txt"
    train(run_dir=str(tmp_path), steps=1, units=2, failures=0)
    train(run_dir=str(tmp_path), steps=2)
    again = arguments.parse(Config, [f"--flagfile={path}"], "toy").sources
    assert again.given.items() >= {"steps": 2, "units": 2, "failures": 0}.items()
    text = path.read_text()
    train(run_dir=str(tmp_path), steps=9, max_seconds=0)
    train(run_dir=str(tmp_path), units=3)
    assert "these change nothing: --units 2 -> 3" in capsys.readouterr().err
    assert path.read_text() == text


def test_a_finished_run_does_not_pass_for_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(steps=2, seed=1)
    train(steps=2, seed=1)
    for flags, message in [
        ({"seed": 2}, "holds the run of --seed=1"),
        ({"seed": 2, "steps": 5}, "--run_dir=runs/toy-seed2"),
        ({"seed": 2, "run_dir": "runs/toy"}, "--seed 1 -> 2"),
        ({"units": 1}, "finished run with other settings .--units 4 -> 1"),
    ]:
        with pytest.raises(tfdist.UserError, match=message):
            train(**flags)
    train(steps=3, seed=1, units=1)
    assert tfdist.load_checkpoint("runs/toy").step == 3


def test_a_run_that_ran_out_of_time_is_found_again_even_on_nfs(tmp_path, monkeypatch):
    def nfs_flock(file, operation, flock=fcntl.flock):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(9, "Bad file descriptor")
        flock(file, operation)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    monkeypatch.setattr(Config, "default_places", lambda *_: Places("model/{stamp}_x", "logs/{stamp}_x"))
    train(steps=3, max_seconds=0)
    train(steps=3, max_seconds=1000)
    (run_dir,) = tmp_path.glob("model/*")
    assert tfdist.load_checkpoint(run_dir).step == 3
    assert not (run_dir / ".unfinished").exists()


@pytest.mark.parametrize(
    "argv",
    [
        *(f"{command} --run_dir" for command in TRAINERS),
        *("unreal --checkpoint_dir", "unreal --log_file", "dl2 --model_dir", "dl2 --summary_dir"),
        *("dl2 --experiment_name", "display --frame_save_dir", "display --video", "visualize --output"),
    ],
)
def test_a_url_is_no_place_to_write(argv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "not a URL" in helpers.tfdist(*argv.split(), "gs://bucket/run", status=2).err
    assert not list(tmp_path.iterdir())
