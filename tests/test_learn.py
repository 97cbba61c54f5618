"""`tfdist.learn`, from a test, a script and a notebook."""

import contextlib
import functools
import json
import os
import re
import signal
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import tfdist
from tests import helpers
from tests.helpers import Process
from tfdist import UserError
from tfdist.envs.factory import make_env
from tfdist.envs.settings import EnvSettings

TINY = {"total_steps": 32, "num_envs": 2, "rollout_steps": 8, "epochs": 1, "hidden_sizes": [4], "num_workers": 0}


class Coin(gymnasium.Env):
    """Pays `prize` for every step. It says that it can draw, and takes no `render_mode`."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 1, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        return self.np_random.random(2, np.float32), self.prize, True, False, {}


def rich_coin(prize=5.0):
    return Coin(prize)


class Returns(tfdist.Hook):
    def __init__(self):
        self.seen = []

    def after_run(self, session, report):
        self.seen.append(report.scalars["episode/return"])


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_objects_train_and_a_checkpoint_holds_only_their_names():
    def double(reward):
        Path(f"saw_{reward:.0f}").touch()
        return 2 * reward

    hook, doubled = Returns(), functools.partial(gymnasium.wrappers.TransformReward, func=double)
    model = tfdist.learn(
        "ppo", lambda prize: Coin(prize), env_kwargs={"prize": np.int64(3)}, env_wrappers=doubled, hooks=[hook], **TINY
    )
    assert (hook.seen, model.checkpoint.step) == ([3, 3], 32)  # Scores are the game's own.
    assert Path("saw_3").exists()
    assert model.predict([[0, 0]])["actions"][0] in (0, 1)
    (run,) = Path("runs/ppo").iterdir()
    assert "--env_name=module:name" in helpers.tfdist("evaluate", run, status=2).err
    named = [f"--env_name={__name__}:Coin", "--env_wrappers=", "--episodes=2", "--json"]
    assert helpers.tfdist("evaluate", run, *named).json()["mean_return"] == 3  # The stored --env_kwargs still counts.

    class CtrlC(tfdist.Hook):
        def after_run(self, session, report):
            signal.raise_signal(signal.SIGINT)

    stopped = tfdist.learn("ppo", Coin, hooks=[CtrlC()], **TINY)
    assert (stopped.checkpoint.step, stopped.config.env_name) == (16, f"{__name__}:Coin")
    assert stopped.checkpoint.path.parent.name != run.name


def test_an_environment_goes_by_its_class_or_function():
    assert make_env(f"{__name__}:Coin", render_mode="rgb_array").unwrapped.prize == 1
    assert make_env(f"{__name__}:rich_coin").unwrapped.prize == 5
    with pytest.raises(UserError, match="is for an id or an environment's class"):
        make_env(f"{__name__}:rich_coin", EnvSettings(env_kwargs='{"prize": 1}'))


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["pop"], {}, "Did you mean ppo"),
        (["evaluate"], {}, "the trainers are"),
        ([Coin], {}, "subclasses of System"),
        (["ppo", Coin()], {}, "write a function"),
        (["ppo", "CartPol-v1"], {"num_workers": 0}, "Did you mean CartPole-v1"),
        (["dl2", Coin], {}, "takes no environment"),
        (["ppo", Coin], {"total_step": 5}, "Did you mean --total_steps"),
        (["ppo", Coin], {"total_steps": 0.5}, "whole number"),
        (["ppo", Coin], {"preset": "cartpole", "gamma": 2}, "at most 1"),
        (["ppo", Coin], {"env_kwargs": {"prize": object()}}, "functools.partial"),
        (["ppo", Coin], {"hooks": [Returns]}, r"write Returns\(\)"),
        (["ppo", lambda: None], {"num_workers": 0}, "must give a gymnasium.Env"),
        (["ppo", functools.partial(Coin, threading.Lock())], {}, "num_workers=0"),
    ],
)
def test_a_mistake_is_a_user_error(arguments, keywords, message):
    with pytest.raises(UserError, match=message):
        tfdist.learn(*arguments, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "env", "keywords"),
    [
        ("thought_game", None, {}),
        ("source_game", "tfdist/StarCraftStandIn-v0", {"add_image": False}),
        ("async_q", Coin, {}),
        ("unreal", lambda: gymnasium.make("tfdist/Maze-v0"), {"parallel_size": 1, "experience_history_size": 30}),
        ("dl2", None, {"preset": "small", "val_dataset": 0}),
    ],
)
def test_every_trainer_returns_a_model_and_starts_from_one(trainer, env, keywords):
    keywords = {**keywords, "num_workers": 0, "num_threads": 1, "max_seconds": 0}
    with contextlib.nullcontext() if callable(env) else helpers.without_workers():  # Workers must find an object.
        first = tfdist.learn(trainer, env, seed=1, run_dir="first", **keywords).checkpoint
    with helpers.without_workers():
        second = tfdist.learn(trainer, env, seed=2, init_from="first", **keywords).checkpoint
    assert (second.command, second.settings["seed"]) == (trainer, 2)
    np.testing.assert_equal(dict(second.arrays), dict(first.arrays))


SCRIPT = """
import json, sys

import gymnasium, tensorflow as tf
from absl import flags

import tfdist
from tests.test_learn import TINY, Coin

PRIZE = flags.DEFINE_float("prize", 1.0, "The script's own.")
flags.FLAGS(sys.argv)
print("STARTED", int(tf.constant(1) + 1))


class Flagged(Coin):
    def __init__(self):
        super().__init__(PRIZE.value)


class Returns(tfdist.Hook):
    def after_run(self, session, report):
        self.latest, self.session = report.scalars["episode/return"], session


class MyPPO(tfdist.PPO):
    def loss(self, batch, new):
        loss, scalars = super().loss(batch, new)
        return loss, scalars | {"train/mine": tf.constant(3.0)}


gymnasium.register("Flagged-v0", "__main__:Flagged")
hook, settings = Returns(), TINY | {"num_workers": 1, "total_steps": 1e9, "run_dir": "run"}
model = tfdist.learn(MyPPO, lambda: gymnasium.make("Flagged-v0"), hooks=[hook], **settings)
action = int(model.predict([[0, 0]])["actions"][0])
print("RESULT", json.dumps([hook.latest, model.checkpoint.step > 0, action in (0, 1)]))
try:
    tfdist.learn("ppo", lambda: 5, **settings | {"run_dir": "other"})
except tfdist.UserError as error:
    print("REFUSED", error)
"""


@pytest.mark.slow
def test_a_script_without_a_guard_trains_its_own_objects_on_a_cluster_until_ctrl_c(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with Process([sys.executable, "script.py", "--prize=7"], tmp_path / "log.txt", cwd=tmp_path) as process:
        helpers.wait_until(lambda: helpers.metrics("run") or process.popen.poll(), explain=lambda: process.output)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 0, process.output
    assert process.output.count("STARTED") == 1
    assert f"RESULT {json.dumps([7.0, True, True])}" in process.output
    assert helpers.metrics("run")[0]["train/mine"] == 3
    assert re.search(r"REFUSED __main__:lambda-env-\w+ must give a gymnasium.Env", process.output)
