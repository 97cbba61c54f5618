"""`--env_threads`: the same trajectories as the plain list, with no row waiting for another."""

import contextlib
import dataclasses
import os
import re
import signal
import threading
import time
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.helpers import tfdist
from tfdist import UserError, load_checkpoint, load_model, rl
from tfdist.process import watchdog
from tfdist.rl.environments.base import OwnedEnvList
from tfdist.rl.environments.threads import ThreadedEnvs, play_on_threads
from tfdist.rl.model import Trial

NAME = f"{__name__}:Uneven"


class Uneven(gymnasium.Env):
    """Takes a random time, ends in both ways, has a mask at times, and insists on the thread that built it.

    Attributes:
        traps: Functions that the next steps of any copy call, one each.
    """

    action_space = spaces.Discrete(3)
    traps: ClassVar[list] = []
    open_copies: ClassVar[set] = set()

    def __init__(self, image=False):
        self.observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8) if image else spaces.Box(0, 9, (2,))
        self._thread, self._level = threading.get_ident(), 0
        self.open_copies.add(self)

    @property
    def level(self):
        self.pause()
        return self._level

    @level.setter
    def level(self, value):
        self.pause()
        self._level = value

    def pause(self):
        assert threading.get_ident() == self._thread
        time.sleep(os.urandom(1)[0] / 200_000)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._observe()

    def step(self, action):
        assert self._mask is None or self._mask[action]
        with contextlib.suppress(IndexError):
            self.traps.pop(0)()
        self._time += 1
        observation, info = self._observe()
        return observation, action + self._level, self.np_random.random() < 0.15, self._time == 5, info

    def close(self):
        self.pause()
        self.open_copies.discard(self)

    def _observe(self):
        self.pause()
        self._mask = np.roll(np.int8([1, 1, 0]), self._time) if self.np_random.random() < 0.5 else None
        space = self.observation_space
        return self.np_random.uniform(0, 9, space.shape).astype(space.dtype), {"action_mask": self._mask}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(Uneven, "traps", [])
    monkeypatch.setattr(Uneven, "open_copies", set())
    for name, value in {"_longest": {}, "_limits": {}, "_floor": watchdog.FLOOR_SECONDS}.items():
        monkeypatch.setattr(watchdog, name, value)


@contextlib.contextmanager
def collector(threads, rows=5, wrap=lambda env: env):
    arguments = (lambda: wrap(rl.make_env(NAME))), lambda row: 10 + row
    with contextlib.closing(ThreadedEnvs(*arguments, threads) if threads else OwnedEnvList(*arguments)) as envs:
        envs.resize(rows - 1)
        envs.resize(rows)
        yield rl.Collector(envs, remembering, state_size=2)


def remembering(seen):
    """Its actions depend on the whole episode so far."""
    state = seen.state + seen.observations
    scores = rl.restrict(np.sin(state[:, :1] * [1, 2, 3]), seen.masks)
    return rl.Decision(scores.argmax(axis=1), {"row": seen.rows + 1}, state)


@pytest.mark.parametrize("threads", [2, 8])
def test_trajectories_equal_those_of_the_plain_list(threads):
    def play(threads):
        with collector(threads) as player:
            played = [player.collect(12), player.collect(7, rows=[3, 1]), player.collect(9, until_end=True)]
            games = player.reset()
            player.envs.set_attr("level", 10)
            assert player.envs.get_attr("level") == [10] * 5 and player.envs.call("pause") == [None] * 5
            result = player.envs.step(remembering(player.observe()).actions, np.arange(5))
            return [*map(dataclasses.asdict, played), games, result, player.observe(), player.envs.findings()]

    plain = play(0)
    assert plain[0]["terminated"].any() and plain[0]["truncated"].any() and not plain[2]["valid"].all()
    np.testing.assert_equal(play(threads), plain)
    assert not Uneven.open_copies


def test_the_other_rows_go_on_while_one_step_waits():
    others_are_done = threading.Event()
    Uneven.traps += [lambda: others_are_done.wait(20) or pytest.fail("the others have waited")]
    Uneven.traps += [lambda: None] * 39 + [others_are_done.set]
    with collector(5) as player:
        assert player.collect(10).valid.all()


def test_normalising_wrappers_count_every_observation_once():
    def normalised(env):
        env = gymnasium.wrappers.NormalizeObservation(env)
        env.users_env = env
        return env

    with collector(8, rows=8, wrap=normalised) as player:
        resets = len(player.collect(30).episodes)
        assert player.envs.findings()["statistics"]["NormalizeObservation_0"]["new"]["count"] == 8 * 31 + resets


def test_evaluation_gives_each_thread_its_number_of_games_beforehand():
    def play(trial):
        for _ in range(trial.episodes):
            time.sleep(0.02 if trial.seed == 7 else 0)
            yield trial.seed

    seeds = play_on_threads(play, Trial(10, seed=7), threads=4)
    assert [seeds.count(seed) for seed in dict.fromkeys(seeds)] == [3, 3, 2, 2] and seeds[0] == 7


def train(folder, *flags, workers=1, status=0):
    threads = ["--env_threads=3", "--num_workers=0", f"--num_threads={workers}"]
    return tfdist(*flags, f"--env_name={NAME}", *threads, f"--run_dir={folder}", status=status)


A3C = ["a3c", "--hidden_sizes=8", "--envs_per_worker=3", "--total_steps=60"]
TRAINERS = {
    "ppo": "ppo --lstm_size=4 --num_envs=4 --rollout_steps=8 --batch_size=32 --epochs=1 --total_steps=64",
    "sarsa": "async_q --algorithm=sarsa --max_step=64",
    "unreal": 'unreal --preset=a3c --env_type=gym --env_kwargs={"image":true} --parallel_size=3 --max_time_step=64',
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
def test_every_trainer_learns_and_evaluates_on_the_threads(name, tmp_path):
    train(tmp_path, *TRAINERS[name].split())
    assert load_checkpoint(tmp_path).step >= 64
    model, meeting = load_model(tmp_path), threading.Barrier(3, timeout=20)
    Uneven.traps += [meeting.wait] * 3
    result = model.evaluate(Trial(7))
    assert result["episodes"] == 7 and model.evaluate(Trial(7)) == result and not Uneven.open_copies


@pytest.mark.slow
def test_async_q_learns_what_it_does_in_lockstep(tmp_path):
    greedy = ["async_q", "--max_step=200", "--ep_start=0", "--ep_end=0", "--seed=1", f"--env_name={NAME}"]
    for threads in (0, 3):
        tfdist(
            *greedy, "--num_workers=0", "--num_threads=1", f"--env_threads={threads}", f"--run_dir={tmp_path}/{threads}"
        )
    plain, threaded = (load_checkpoint(tmp_path / name).arrays for name in "03")
    for name in plain:
        np.testing.assert_allclose(threaded[name], plain[name], rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_is_rebuilt_after_a_failure_or_a_hang_on_a_thread(workers, tmp_path):
    def fail():
        raise ValueError("the simulator broke")

    released = threading.Event()
    Uneven.traps += [fail, *[lambda: None] * 15, lambda: released.wait(60)]
    try:
        said = train(tmp_path, *A3C, "--step_timeout=1", workers=workers).err
    finally:
        left_open = len(Uneven.open_copies)
        released.set()
    assert "ValueError: the simulator broke. Rebuilding" in said
    assert len(re.findall(r"worker \d has made no progress .* in its environment's step.* Rebuilding", said)) == 1
    assert load_checkpoint(tmp_path).step >= 60 and left_open == 1


def test_an_environment_that_needs_the_main_thread_is_told_the_remedy():

    with (
        pytest.raises(UserError, match="--env_threads=0"),
        collector(2, wrap=lambda _: signal.signal(signal.SIGUSR1, print)),
    ):
        pass
