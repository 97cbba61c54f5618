"""TF1's hooks, as they are."""

import functools
import logging

import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests.helpers import events
from tests.toy import Toy
from tests.training.test_loop import Terminate, saved, train

v1 = tf.compat.v1.train


class Fetching(v1.SessionRunHook):
    def __init__(self, fetches, feed_dict=None):
        self.arguments, self.results = (fetches, feed_dict), []

    def before_run(self, run_context):
        return v1.SessionRunArgs(*self.arguments)

    def after_run(self, run_context, run_values):
        self.results.append(run_values.results)


class EarlyStopping(v1.SessionRunHook):
    """Finds its tensors in the ways that scripts do."""

    def begin(self):
        self.calls = ["begin"]
        self.step = v1.get_or_create_global_step()
        self.variables = tf.compat.v1.global_variables()

    def after_create_session(self, session, coord):
        self.calls.append(v1.global_step(session, self.step))

    def before_run(self, run_context):
        count = run_context.session.graph.get_tensor_by_name("count:0")
        return v1.SessionRunArgs({"step": self.step, "more": (count, "a:0")})

    def after_run(self, run_context, run_values):
        count, a = run_values.results["more"]
        self.calls.append((run_values.results["step"], count, a.tolist()))
        if count >= 1:
            run_context.request_stop()

    def end(self, session):
        self.calls.append({variable.name: session.run(variable).sum() for variable in self.variables})


def test_a_hook_fetches_by_name_and_stops_the_run(tmp_path):
    hook = EarlyStopping()
    train(tmp_path, [hook], steps=9)
    assert hook.calls == ["begin", 0, (1, 0, [1, 1]), (2, 1, [2, 2]), {"a:0": 4, "b:0": 4, "c:0": 4}]
    train(tmp_path, [hook], steps=9)
    assert (hook.calls[1], saved(tmp_path)[0]) == (2, 3)


def test_tensorflows_own_hooks(tmp_path, caplog):
    final, level = v1.FinalOpsHook({"b": "b"}), tf.get_logger().level
    hooks = [v1.LoggingTensorHook(["count", "workers"], every_n_iter=2), v1.NanTensorHook("count:0"), final]
    counter = v1.StepCounterHook(every_n_steps=1, output_dir=str(tmp_path / "counted"))
    train(tmp_path, [*hooks, counter, v1.StopAtStepHook(last_step=3)], steps=9)
    lines = [record.getMessage().split(" (")[0] for record in caplog.records if record.levelno == logging.INFO]
    assert [line for line in lines if "count =" in line] == ["count = 0, workers = 2", "count = 2, workers = 2"]
    assert (final.final_ops_values["b"].tolist(), tf.get_logger().level) == ([3, 3], level)
    tf.compat.v1.summary.FileWriterCache.clear()
    assert [point.step for point in events(tmp_path / "counted").Scalars("global_step/sec")] == [2, 3]
    train(tmp_path, [v1.StopAtStepHook(num_steps=2)], steps=9)
    assert saved(tmp_path)[0] == 5
    train(tmp_path, [v1.LoggingTensorHook(["count"], at_end=True)], steps=5)  # Nothing is left to do, or to log.


def test_a_hook_waits_for_a_rare_value_and_a_wrong_name_is_an_error(tmp_path, capsys):
    def step(system, session):
        return tfdist.Report(scalars={"loss": 1} | ({"episode/mean return": 7} if session.step == 2 else {}))

    rare, system = Fetching("episode/mean return"), type("Rare", (Toy,), {"step": step})
    with pytest.raises(tfdist.UserError, match=r"Fetching fetches los, which no step has reported .*loss"):
        train(tmp_path, [rare, Fetching("los:0")], system, steps=4)
    assert (rare.results, saved(tmp_path)[0]) == ([7, 7], 4)
    assert capsys.readouterr().err.count("It waits for one that does") == 2


def in_a_graph(make):
    with tf.Graph().as_default():
        return make(tf.compat.v1.Variable(0.0, name="loss"))


def beginning(begin):
    return type("Mine", (v1.SessionRunHook,), {"begin": lambda self: begin()})()


@pytest.mark.parametrize(
    ("make", "counterpart"),
    [
        (lambda: v1.CheckpointSaverHook("unused", save_steps=1), "tfdist.CheckpointSaverHook"),
        (lambda: v1.SummarySaverHook(1, output_dir="unused", summary_op="loss"), "Report.scalars"),
        (lambda: in_a_graph(lambda _: v1.ProfilerHook(1, output_dir="profile")), "--profile_step"),
        (lambda: v1.FeedFnHook(dict), "session.submit"),
        (lambda: v1.GlobalStepWaiterHook(5), "session.step"),
        (lambda: in_a_graph(lambda loss: v1.LoggingTensorHook({"loss": loss}, 1)), "tfdist.LoggingHook"),
        (lambda: in_a_graph(lambda loss: v1.NanTensorHook(loss + 1)), "NaN guard"),
        (lambda: in_a_graph(lambda loss: Fetching([[loss + 1]])), "tfdist.Hook"),
        (lambda: Fetching("count", {"rate:0": 0.1}), "session.submit"),
        (lambda: beginning(v1.Saver), "tfdist.Hook"),
        (lambda: beginning(lambda: tf.compat.v1.summary.scalar("x", v1.get_global_step())), "tfdist.Hook"),
    ],
)
def test_a_hook_that_needs_a_graph_is_refused_before_the_first_step(tmp_path, monkeypatch, make, counterpart):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tfdist.UserError, match=f"tfdist has no graph to run. Use .*{counterpart}"):
        train(tmp_path / "run", [make()], steps=3)
    assert saved(tmp_path / "run") in ([], [0])


def test_a_script_that_is_still_in_graph_mode_is_told(tmp_path):
    with tf.Graph().as_default(), pytest.raises(tfdist.UserError, match="tfdist runs eagerly"):
        train(tmp_path, steps=1)


def test_a_trainer_takes_them_through_learn(tmp_path):
    hook = Fetching(["global_step", "episode/return"])
    settings = {"preset": "cartpole", "num_workers": 0, "num_threads": 1, "run_dir": str(tmp_path)}
    tfdist.learn("async_q", hooks=[hook, v1.StopAtStepHook(last_step=2000)], **settings)
    assert hook.results[-1][0] == saved(tmp_path)[0] < 5000 and np.all(np.array(hook.results)[:, 1] > 0)


def raising(error, where):
    def fail(*_):
        raise error

    return type("Raising", (v1.SessionRunHook,), {where: fail})()


def test_end_is_called_exactly_when_a_monitored_session_calls_it(tmp_path):
    def under_tf1(hooks):
        with tf.Graph().as_default():
            step = tf.no_op()
            with v1.MonitoredSession(hooks=hooks) as session:
                session.run(step)

    errors = [ValueError(), KeyboardInterrupt(), StopIteration(), tf.errors.OutOfRangeError(None, None, "no input")]
    cases = [(error, "after_run") for error in errors] + [(errors[2], "before_run"), (errors[0], "end")]
    outcomes = []
    for number, (error, where) in enumerate(cases):
        for run in (under_tf1, functools.partial(train, tmp_path / str(number), steps=1)):
            ended = []
            witness = type("Witness", (v1.SessionRunHook,), {"end": lambda *_, ended=ended: ended.append("end")})()
            try:
                run([raising(error, where), witness])
            except type(error):
                ended.append("raised")
            outcomes += ended
    assert outcomes[0::2] == outcomes[1::2] == ["raised", "raised", "end", "end", "end", "raised"]


def test_a_signal_is_no_end_to_a_tf1_hook(tmp_path):
    final = v1.FinalOpsHook("a")
    train(tmp_path, [Terminate(), final], steps=4)
    assert (saved(tmp_path)[0], final.final_ops_values) == (2, None)
