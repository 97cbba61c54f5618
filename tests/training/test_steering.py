"""From hooks to environments and back: `session.envs`, `--log_info`, `--eval_env_kwargs` and `after_evaluation`."""

import contextlib
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tfdist
from tests import helpers
from tests.cluster.running import child_named, next_line
from tests.helpers import Process, events, metrics
from tests.training import levels
from tests.training.levels import Levels
from tfdist import rl
from tfdist.envs import last_infos
from tfdist.envs.attributes import EnvAttributes
from tfdist.training.hooks import best

NAME = "tests.training.levels:Levels"


def evaluations(run_dir):
    return [json.loads(line) for line in (run_dir / "evaluations.jsonl").read_text().splitlines()]


class Player(tfdist.Worker):
    """A user's own worker on the data path. It learns nothing, and so has nothing to compile."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.collector = rl.Collector(rl.EnvList([Levels(), Levels()], [0, 1]), self.policy)

    @staticmethod
    def policy(seen):
        return rl.Decision(np.zeros(len(seen.rows), int))

    def learn(self):
        return {"steps": 8, "episodes": self.collector.collect(4).episodes, "scalars": {}}

    def grow(self):
        self.collector.envs.add(Levels(), 2)
        return self.collector.collect(4).rewards.sum(axis=0)

    def crash_once(self, marker):
        if not Path(marker).exists():
            Path(marker).touch()
            raise OSError("the simulator has died")
        return self.collector.collect(4).rewards.sum(axis=0)


class Playing(rl.AsynchronousSystem):
    name, worker_class, last_step = "playing", Player, 400

    @classmethod
    def groups(cls, config):
        return [tfdist.Group("weights", {"w": np.zeros(1, np.float32)})]

    @classmethod
    def evaluate(cls, checkpoint, episodes, record=None):
        return rl.evaluate(rl.make_env(NAME), Player.policy, episodes)


def play(run_dir, num_threads=1, hook=None, system=Playing, **settings):
    """Trains with a hook that has the methods in the dictionary `hook`."""
    methods = {name: staticmethod(method) for name, method in (hook or {}).items()}
    hooks = [type("Steering", (tfdist.Hook,), methods)()]
    return tfdist.learn(system, run_dir=run_dir, num_workers=0, num_threads=num_threads, hooks=hooks, **settings)


def once(function):
    return {"after_create_session": lambda session: (function(session), session.request_stop())}


def test_a_hook_sets_reads_and_calls_with_units_in_flight(tmp_path):
    reports = []

    def after_run(session, report):
        reports.append(report.scalars)
        session.envs.set_attr("level", session.step)
        if len(reports) == 20:
            assert session.in_flight
            session.envs.set_attr("note", note := [(1, 2), {3: Path("a")}])
            assert session.envs.get_attr("note") == (note,) * 6
            assert session.envs.call("scaled", 2, offset=1) == (2 * session.step + 1,) * 6
            assert session.envs._unsent() == []  # A value stops travelling once every worker has it.

    play(tmp_path, 3, {"after_run": after_run}, log_info="difficulty")
    assert all(scalars["episode/difficulty"] == scalars["episode/return"] for scalars in reports)
    assert max(scalars["episode/difficulty"] for scalars in reports) > 160


def test_mistakes_are_refused_where_they_are_made_and_are_not_stored(tmp_path):
    def mistakes(session):
        envs = session.envs
        for mistake, message in [
            (lambda: envs.set_attr("levle", 1), "no attribute 'levle'"),
            (lambda: envs.get_attr("levle"), "no attribute 'levle'"),
            (lambda: envs.set_attr("level", lambda: 1), "was given a function"),
            (lambda: envs.set_attr("note", "x" * 2**24), "write it to a file"),
            (lambda: envs.get_attr("action_space"), "holds a Discrete"),
            (lambda: envs.call("scaled"), "TypeError.*factor"),
        ]:
            with pytest.raises(tfdist.UserError, match=message):
                mistake()
        assert envs.get_attr("level") == (0, 0)

    assert play(tmp_path, hook=once(mistakes)).state["tfdist/env_attributes"] == {}


def test_a_value_that_the_environment_refuses_ends_the_run_but_not_its_resume(tmp_path, capsys):
    with pytest.raises(tfdist.UserError, match="no level is negative"):
        play(tmp_path, hook={"after_run": lambda session, _: session.envs.set_attr("level", -1)})
    assert play(tmp_path).step == 400
    assert "keeps its own value" in capsys.readouterr().err


def test_new_rows_and_rebuilt_workers_begin_with_what_was_set_and_a_warm_start_does_not(tmp_path):
    def grow_and_crash(session):
        session.envs.set_attr("level", 2)
        assert session.wait([session.submit("grow")])[0].tolist() == [0, 0, 2]  # The first two were in mid-episode.
        assert session.wait([session.submit("crash_once", marker=str(tmp_path / "crashed"))])[0].tolist() == [2, 2]

    play(tmp_path / "run", hook=once(grow_and_crash))
    play(tmp_path / "run")
    play(tmp_path / "warm", init_from=tmp_path / "run")
    assert [metrics(tmp_path / name)[-1]["episode/return"] for name in ("run", "warm")] == [2, 0]


def test_a_worker_ignores_late_changes_and_is_rebuilt_when_the_run_goes_back_to_before_one():
    envs, values = rl.EnvList([Levels()], [0]), EnvAttributes()
    values.update([(2, "level", '{"level": 2}')])
    values.update([(1, "level", '{"level": 1}')])
    values.apply(lambda: [envs], is_new=False)
    assert envs.get_attr("level") == [2]
    assert values.start_from({"level": '{"level": 1}'})
    values.apply(lambda: [envs], is_new=False)
    assert envs.get_attr("level") == [1]
    assert not values.start_from({})


def test_a_path_that_a_strangers_run_has_set_needs_trust(tmp_path, monkeypatch):
    def set_path(session):
        path = session.save("opponent")
        assert tfdist.load_checkpoint(path).step == 0 and path.is_absolute()
        session.envs.set_attr("note", path.parent)

    play(tmp_path, hook=once(set_path))
    play(tmp_path, max_seconds=0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    with pytest.raises(tfdist.UserError, match=r"set_attr names .* --trust_code"):
        play(tmp_path, max_seconds=0)
    play(tmp_path, max_seconds=0, trust_code=True)


@pytest.mark.parametrize("threads", [1, 2])
def test_every_evaluation_reaches_the_hook_which_may_stop_the_run(tmp_path, threads, capsys):
    results = []

    def after_evaluation(session, result):
        results.append(result)
        session.envs.set_attr("level", 5)
        if len(results) == 2:
            session.request_stop()

    endless = type("Endless", (Playing,), {"last_step": None})
    settings = {"eval_every": 80, "eval_clip": False, "eval_episodes": 2, "log_info": "difficulty,label,dificulty"}
    end = play(tmp_path, threads, {"after_evaluation": after_evaluation}, endless, **settings)
    assert results == evaluations(tmp_path) and results[-1]["step"] == end.step
    assert {(result["eval/return"], result["eval/difficulty"]) for result in results} == {(0, 0)}
    warnings = re.findall(r"--log_info=(\w+): (.*)", capsys.readouterr().err)
    assert sorted(key for key, _ in warnings) == ["dificulty"] * 2 + ["label"] * 2
    assert all(("Did you mean difficulty?" if key == "dificulty" else "a str") in text for key, text in warnings)


def test_log_info_takes_only_numbers_and_overwrites_no_tag(capsys):
    with last_infos.recording("eval", ["a", "win_rate"]) as infos:
        for value in (True, np.array([2.0]), np.nan, [1, 2], [[1], []], None):
            last_infos.record("eval", {"a": value, "win_rate": 1})
        last_infos.record("episode", {"a": 100})
    assert last_infos.InfoReader("eval", ["a", "win_rate"]).means([infos], taken=["win_rate"]) == {"a": 1.5}
    with pytest.raises(tfdist.UserError, match="--log_info=length"):
        tfdist.TrainingConfig(log_info=("length",))


def test_the_best_checkpoint_belongs_to_the_variant_that_is_evaluated():
    def task(training, evaluation):
        return {"env_kwargs": json.dumps(training), "eval_env_kwargs": evaluation and json.dumps(evaluation)}

    assert best.is_same_task(task({"level": 1}, {"level": 9}), task({"level": 2}, {"level": 9}))
    assert best.is_same_task({"env_kwargs": '{"level": 9}'}, task({}, {"level": 9}))
    assert not best.is_same_task({"env_kwargs": ""}, task({}, {"level": 9}))
    assert not best.is_same_task(task({"size": 1}, {"level": 9}), task({"size": 2}, {"level": 9}))


@pytest.mark.parametrize("trainer", ["ppo", "async_q"])
def test_an_evaluation_variant_with_other_spaces_is_refused_at_the_start(tmp_path, trainer):
    with pytest.raises(tfdist.UserError, match=r"--eval_env_kwargs=.* does not suit"):
        tfdist.learn(trainer, Levels, eval_env_kwargs={"shape": (3,)}, run_dir=tmp_path, num_workers=0)
    assert not list(tmp_path.glob("*.index"))


@pytest.mark.slow
def test_a_curriculum_survives_a_killed_worker_and_a_resume_and_evaluation_keeps_its_variant(tmp_path, monkeypatch):
    run_dir, resets = tmp_path / "run", tmp_path / "resets"
    resets.mkdir()
    flags = [f"--env_name={NAME}", f"--env_kwargs={json.dumps({'resets': str(resets), 'sleep': 0.005})}"]
    flags += ['--eval_env_kwargs={"level": 7, "resets": null}', "--log_info=difficulty", "--eval_every=320"]
    flags += ["--num_envs=2", "--rollout_steps=16", "--epochs=1", "--eval_episodes=1", "--noeval_clip"]

    @contextlib.contextmanager
    def launch(*flags):
        argv = [sys.executable, levels.__file__, f"--run_dir={run_dir}", *flags]
        with Process(argv, tmp_path / "log.txt", fork=True) as process:
            yield process
            (run_dir / "stop").touch()
            assert process.wait() == 0, process.output

    def levels_in(worker):
        return set((resets / str(worker.pid)).read_text().split())

    with launch(*flags, "--num_workers=2") as process:
        raised = next_line(tmp_path, process, lambda line: line["episode/difficulty"] == 3)["step"]
        first = child_named(process, "worker1")
        assert levels_in(first) == {"0", "3"}
        first.kill()
        helpers.wait_until(lambda: child_named(process, "worker1").pid != first.pid)
        second = child_named(process, "worker1")
        helpers.wait_until(lambda: (path := resets / str(second.pid)).exists() and len(path.read_text()) > 20)
        assert levels_in(second) == {"3"}
    with launch("--num_workers=1") as process:
        next_line(tmp_path, process)
        assert levels_in(child_named(process, "worker0")) == {"3"}

    assert {line["episode/return"] for line in metrics(run_dir) if line["step"] >= raised} == {3}
    assert {(line["eval/return"], line["eval/difficulty"]) for line in evaluations(run_dir)} == {(7, 7)}
    assert {"episode/difficulty", "eval/difficulty"} <= set(events(run_dir).Tags()["scalars"])
    played = helpers.tfdist("evaluate", run_dir, "--episodes=1", "--json").json()
    assert (played["mean_return"], played["difficulty"]) == (7, 7)
    assert helpers.tfdist("evaluate", run_dir, '--env_kwargs={"level": 5}', "--json").json()["mean_return"] == 5
