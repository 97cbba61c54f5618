"""Atari games in child processes."""

import contextlib
import dataclasses
import functools

import gymnasium
import numpy as np
import psutil
import pytest

from tests.helpers import metrics, tfdist
from tests.unreal.fixtures import gym_config
from tfdist.envs import hosting
from tfdist.envs.factory import find_spec
from tfdist.errors import UserError
from tfdist.rl.environments.base import TrackedEnv
from tfdist.rl.environments.choice import make_worker_envs
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import for_worker_threads, make_environment

BREAKOUT = UnrealConfig(env_type="gym", env_name="Breakout-v0")


def hosted(config):
    config = for_worker_threads(config)
    return make_worker_envs(config, functools.partial(make_environment, config), 1, lambda _: 3)


def games():
    def command(process):
        with contextlib.suppress(psutil.Error):
            return process.cmdline()
        return []

    return [child for child in psutil.Process().children() if hosting.__name__ in command(child)]


def test_a_programs_own_atari_id_plays_the_same_in_a_child(monkeypatch):
    spec = dataclasses.replace(find_spec("Breakout-v0"), id="ShortBreakout-v0", max_episode_steps=100)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    config = BREAKOUT.replace(env_name=spec.id, num_actions=6)
    here, scores = TrackedEnv(make_environment(config), 3), []
    with contextlib.closing(hosted(config)) as envs:
        there = envs[0]
        assert len(games()) == 1 and envs.get_attr("env_name") == [spec.id]
        assert there.env.action_space.n == 6
        for actions in np.random.default_rng(0).integers(6, size=(4, 25)).tolist():
            for action in actions:
                outcome = here.step(action)
                assert there.step(action) == outcome
                assert (there.observation[1:], there.score) == (here.observation[1:], here.score)
                np.testing.assert_array_equal(there.observation.frame, here.observation.frame)
            assert any(outcome[1:])
            scores.append(there.score)
            assert there.restart() == here.restart()
    assert max(scores) > 0 and not games()


def test_only_plain_atari_games_are_hosted(monkeypatch):
    wrapped = dataclasses.replace(
        find_spec("Breakout-v0"),
        id="Wrapped-v0",
        additional_wrappers=(gymnasium.wrappers.ClipReward.wrapper_spec(max_reward=1),),
    )
    monkeypatch.setitem(gymnasium.registry, wrapped.id, wrapped)
    others = [
        UnrealConfig(),
        BREAKOUT.replace(env_wrappers=("gymnasium:Wrapper",)),
        gym_config("Beacon"),
        BREAKOUT.replace(env_name=wrapped.id),
    ]
    assert all(for_worker_threads(other) == other for other in others)


def test_a_mistake_in_the_child_reaches_the_user():
    with pytest.raises(UserError, match="5 actions"):
        hosted(BREAKOUT.replace(num_actions=5))
    assert not games()


@pytest.mark.slow
def test_threads_train_with_a_child_each_and_replace_one_that_dies(tmp_path, monkeypatch):
    step, seen = hosting.HostedEnv.step, []

    def step_after_one_kill(self, action):
        if not seen:
            seen.extend(games())
            seen[0].kill()
        return step(self, action)

    monkeypatch.setattr(hosting.HostedEnv, "step", step_after_one_kill)
    shape = ["--num_workers=0", "--num_threads=2", "--parallel_size=2", "--exchange_period=2"]
    flags = ["--preset=breakout", "--preset=a3c", *shape, f"--run_dir={tmp_path}", "--max_time_step=200"]
    assert "Breakout-v0 failed: its process has ended" in tfdist("unreal", *flags).err
    assert metrics(tmp_path)[-1]["step"] >= 200
    assert len({game.pid for game in seen}) == 2 and not games()
