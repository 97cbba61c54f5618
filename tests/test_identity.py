"""The objects that a program hands over reach the run as they are, and stay apart."""

import collections
import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfdist
from tests import helpers
from tests.test_learn import TINY, Coin
from tfdist.envs.factory import make_env
from tfdist.envs.settings import EnvSettings
from tfdist.envs.user_code import keywords
from tfdist.envs.user_code.live import fingerprint

SOLO = TINY | {"num_threads": 1}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def closure(prize):
    return lambda: Coin(prize)


def local_class(prize):
    class Local(Coin):
        def __init__(self):
            super().__init__(prize)

    return Local


def with_global(prize):
    return eval("lambda: Coin(prize)", {"Coin": Coin, "prize": prize})


@pytest.mark.parametrize("make", [closure, local_class, with_global, functools.partial(functools.partial, Coin)])
def test_a_fingerprint_follows_the_bound_values(make):
    values = [1, 2, "1", (1,), [1], {"a": 1}, {"a": 2}, np.zeros(2000), np.eye(2000)[1000], Coin(1), Coin(2)]
    values += [Path("a"), Path("b"), collections.deque([1]), collections.deque([2]), threading.Lock()]
    assert len({fingerprint(make(value)) for value in values}) == len(values)
    assert fingerprint(make([1, {2}])) == fingerprint(make([1, {2}]))


def test_a_fingerprint_follows_the_code_and_not_the_launch():
    def printed(body, seed):
        program = f"{seed * chr(10)}from tfdist.envs.user_code.live import *\nprint(fingerprint(lambda x: {body}))"
        variables = {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(helpers.ROOT)}
        return subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, check=True).stdout

    body = "x in {'a', 'b', 'c', 'd'}"
    assert printed(body, 1) == printed(body, 2) != printed(f"not {body}", 1)


def test_two_threads_train_and_evaluate_their_own_lambdas_in_their_own_folders():
    together = threading.Barrier(2)

    class Meet(tfdist.Hook):
        def begin(self):
            together.wait(120)

    def trial(prize):
        opaque = memoryview(bytes([prize]))  # A fingerprint does not see inside it.
        model = tfdist.learn("ppo", lambda: Coin(opaque[0]), hooks=[Meet()], eval_every=32, eval_clip=False, **SOLO)
        line = helpers.metrics(model.checkpoint.path.parent)[0]
        return line["episode/return"], model.checkpoint.state["evaluation"]["return"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(trial, [1, 2])) == [(1, 1), (2, 2)]


@pytest.mark.parametrize("trainer", ["ppo", "a3c", "async_q"])
def test_one_environment_cannot_serve_two_actors(trainer):
    env = Coin()
    with pytest.raises(tfdist.UserError, match="in use already"):
        tfdist.learn(trainer, lambda: gymnasium.Wrapper(env), num_workers=0, num_threads=1)


def test_one_environment_can_serve_one_actor():
    env = Coin()
    assert tfdist.learn("ppo", lambda: env, **SOLO | {"num_envs": 1}).checkpoint.step == 32


def test_a_run_loads_with_the_objects_that_it_was_trained_with():
    def torso(space):
        return keras.Sequential([keras.Input(space.shape), keras.layers.Dense(3)])

    env = local_class(2)
    with helpers.without_workers():
        trained = tfdist.learn("ppo", env, network=torso, run_dir="run", max_seconds=0, **SOLO)
    with pytest.raises(tfdist.UserError, match="pass the object itself"):
        tfdist.load_model("run")
    loaded = tfdist.load_model("run", env_name=env, network=torso, env_wrappers=[gymnasium.Wrapper], env_kwargs={})
    np.testing.assert_equal(loaded.predict([[1, 0]]), trained.predict([[1, 0]]))


def test_keywords_reach_the_environment_as_given_also_from_the_stored_run():
    prize = {0: (2, 3), "$tuple": [np.eye(2, dtype=np.int8), Path("a")]}
    with helpers.without_workers():
        model = tfdist.learn("ppo", Coin, env_kwargs={"prize": prize}, max_seconds=0, **SOLO)
    stored = model.checkpoint.settings
    with make_env(stored["env_name"], EnvSettings(env_kwargs=stored["env_kwargs"])) as env:
        assert repr(env.unwrapped.prize) == repr(prize)


KEYS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.just("$set")
VALUES = st.recursive(
    KEYS | st.sets(st.integers()),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
    max_leaves=8,
)


@given(VALUES)
def test_keywords_survive_their_text(value):
    back = keywords.from_text(keywords.to_text({"x": value}))["x"]
    assert back == value and type(back) is type(value)


def test_a_keyword_that_would_change_is_refused():
    with pytest.raises(tfdist.UserError, match=r"door holds a defaultdict.*functools.partial"):
        keywords.to_text({"door": [collections.defaultdict(int)]})
