"""The monitored loop, its hooks and its run directory, on threads."""

import os
import resource
import signal
import sys

import psutil
import pytest

import tfdist
from tests.cluster.running import assert_one_curve
from tests.helpers import ROOT, Process, events, metrics
from tests.toy import Config, Toy
from tfdist.checkpoint import paths
from tfdist.training.config import Places


def train(run_dir, hooks=(), system=Toy, **flags):
    config = system.config_class.of(run_dir=str(run_dir), num_workers=0, **{"num_threads": 2, **flags})
    tfdist.train(system, config, hooks=hooks)


def saved(run_dir):
    return [paths.step_of(prefix) for prefix in paths.in_directory(run_dir)]


class Recorder(tfdist.Hook):
    def __init__(self):
        self.calls = []

    def begin(self):
        self.calls.append("begin")

    def after_create_session(self, session):
        self.calls.append(f"create {session.step}")

    def before_run(self, session):
        self.calls.append(f"before {session.step}")
        assert not [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]

    def after_run(self, session, report):
        self.calls.append(f"after {session.step}")
        session.state["seen"] = session.state.get("seen", 0) + report.env_steps
        if session.step % 2 == 0:
            session.request_stop()

    def end(self, session):
        self.calls.append(f"end {session.finished} {session.state['seen']}")


def test_hooks_run_in_order_and_their_state_resumes(tmp_path, capsys):
    first, second = Recorder(), Recorder()
    train(tmp_path, [first, tfdist.LoggingHook(["count"], every_steps=2)])
    train(tmp_path, [second], units=1)
    assert first.calls == ["begin", "create 0", "before 0", "after 1", "before 1", "after 2", "end True 8"]
    assert (second.calls[1], second.calls[-1]) == ("create 2", "end True 10")
    out, err = capsys.readouterr()
    assert "step 2, count=1\n" in out
    assert "Changed since: --units 4 -> 1." in err
    assert_one_curve(tmp_path)


def test_max_seconds_counts_from_each_launch(tmp_path):
    for launch in (1, 2):
        train(tmp_path, max_seconds=0.2, pause=0.01)
        assert tfdist.load_checkpoint(tmp_path).seconds >= 0.2 * launch


def test_only_scheduled_and_two_recovery_checkpoints_stay_and_strangers_are_left(tmp_path):
    train(tmp_path, steps=0)
    strangers = [tmp_path / name for name in ("notes.txt", "model.ckpt-1.notes")]
    for path in strangers:
        path.write_text("mine")
    saver = tfdist.CheckpointSaverHook(save_steps=5, max_to_keep=3, sidecars=lambda s: {f"wall.{s.step}": "x"})
    train(tmp_path, [saver], steps=23, recovery_secs=1e-9)
    assert saved(tmp_path) == [23, 22, 20, 15]
    assert sorted(int(path.suffix[1:]) for path in tmp_path.glob("wall.*")) == [15, 20, 22, 23]
    assert all(path.exists() for path in strangers)
    assert (tmp_path / "checkpoint").read_text().startswith('model_checkpoint_path: "model.ckpt-23"\n')


def test_a_damaged_newest_checkpoint_falls_back_loudly_to_one_curve(tmp_path, capsys):
    train(tmp_path, steps=3)
    train(tmp_path, steps=9)
    os.truncate(tmp_path / "model.ckpt-9.data-00000-of-00001", 10)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "env_st')
    train(tmp_path, steps=5)
    assert f"Falling back to {tmp_path}/model.ckpt-3" in capsys.readouterr().err
    assert (tmp_path / "model.ckpt-9.index.damaged").exists()
    assert (saved(tmp_path), len(metrics(tmp_path))) == ([5, 3, 0], 5)
    assert_one_curve(tmp_path)


def test_it_never_starts_afresh_over_a_run(tmp_path):
    train(tmp_path, steps=2)
    with pytest.raises(tfdist.UserError, match="is a run of toy, not of other"):
        train(tmp_path, system=type("Other", (Toy,), {"name": "other"}))
    for path in tmp_path.glob("*.index"):
        path.write_text("junk")
    with pytest.raises(tfdist.UserError, match=r"model\.ckpt-2 is truncated, corrupt or not a checkpoint"):
        train(tmp_path, steps=4)
    for path in tmp_path.glob("model.ckpt-*"):
        path.unlink()
    with pytest.raises(tfdist.UserError, match="its checkpoints are gone"):
        train(tmp_path, steps=4)
    assert len(metrics(tmp_path)) == 2


def test_an_environment_that_raises_is_rebuilt(tmp_path, capsys):
    train(tmp_path / "run", steps=6, failures=2, control=str(tmp_path))
    assert capsys.readouterr().err.count("RuntimeError: the simulator broke. Rebuilding") == 2
    assert saved(tmp_path / "run")[0] == 6


def test_nan_never_reaches_a_checkpoint(tmp_path):
    with pytest.raises(tfdist.TfdistError, match="a is NaN or infinite at step 5"):
        train(tmp_path / "weights", nan_at=4, recovery_secs=1e-9)
    assert tfdist.load_checkpoint(tmp_path / "weights").arrays["a"].tolist() == [4, 4]
    diverged = type("Diverged", (Toy,), {"step": lambda *_: tfdist.Report(scalars={"loss": float("inf")})})
    with pytest.raises(tfdist.TfdistError, match="loss is NaN or infinite at step 1"):
        train(tmp_path / "loss", system=diverged)
    assert saved(tmp_path / "loss") == [0]


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fill(tfdist.Hook):
        def end(self, session):
            session.state["ballast"] = "x" * 2**24
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))

    train(tmp_path, steps=2)
    try:
        with pytest.raises(tfdist.TfdistError, match=r"cannot write .*model\.ckpt-4: File too large"):
            train(tmp_path, [Fill()], steps=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tfdist.load_checkpoint(tmp_path).step == 2
    train(tmp_path, steps=3)
    assert_one_curve(tmp_path)


class Terminate(tfdist.Hook):
    def after_run(self, session, report):
        if session.step == 2:
            signal.raise_signal(signal.SIGTERM)


def test_a_restarted_chief_finds_its_time_stamped_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Config, "default_places", lambda *_: Places("model/{stamp}_x", "logs/{stamp}_x"))
    train("", [Terminate()], steps=4)
    (run_dir,) = tmp_path.glob("model/*")
    assert saved(run_dir)[0] == 2
    train("", steps=4)
    train(run_dir, steps=6)
    assert [point.step for point in events(tmp_path / "logs" / run_dir.name).Scalars("count")] == list(range(6))
    train("", steps=4)  # That one had finished, so this is a new run.
    assert len(list(tmp_path.glob("model/*"))) == 2


def test_streamed_units_are_all_counted_and_scalars_averaged(tmp_path):
    class Streaming(Toy):
        iterations = False
        summary_secs = 1000

        def step(self, session):
            session.stream(lambda: submitted.append(1) or session.submit("collect"))
            session.summaries.histogram("spread", [1, 2, 2])
            return tfdist.Report(steps=10, env_steps=1, scalars={"count": session.step})

    submitted = []
    train(tmp_path, system=Streaming, steps=50)
    (line,) = metrics(tmp_path)
    assert (len(submitted), line["env_steps"], line["step"], line["count"]) == (7, 7, 70, 30)
    assert events(tmp_path).Histograms("spread")[0].histogram_value.sum == 5


@pytest.mark.slow
def test_the_example_learns_on_a_cluster_and_resumes_in_one_process(tmp_path):
    example = ROOT / "docs" / "examples" / "reinforce.py"
    assert len(example.read_text().splitlines()) < 100
    outputs = []
    for flags in (["--num_workers=1", "--goal=80"], ["--num_workers=0", "--num_threads=1", "--goal=100"]):
        with Process([sys.executable, example, *flags], tmp_path / "log.txt", cwd=tmp_path, fork=True) as process:
            assert process.wait() == 0, process.output
        outputs.append(process.output)
    assert all("Solved after" in output for output in outputs)
    assert "Resuming from runs/reinforce/model.ckpt-" in outputs[1]
    run_dir = tmp_path / "runs" / "reinforce"
    assert tfdist.load_checkpoint(run_dir).state["mean"] >= 100
    assert [point.step for point in events(run_dir).Scalars("return")] == [line["step"] for line in metrics(run_dir)]
