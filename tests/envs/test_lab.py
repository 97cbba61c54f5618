"""The Lab adapter, against a stand-in that keeps the rules of Lab's documented API. Lab itself has never run these."""

import sys
import types

import numpy as np
import pytest

from tfdist.envs.games.lab import LabEnv
from tfdist.errors import UserError
from tfdist.rl.environments.base import TrackedEnv
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import make_environment


@pytest.fixture
def steps(monkeypatch):
    """What the stand-in was asked to do. Its episodes last 12 frames."""
    asked = []

    class Lab:
        def __init__(self, level, observations, config):
            if level != "nav_maze_static_01":
                raise RuntimeError("Invalid level_name flag")
            assert set(observations) <= {"RGB_INTERLEAVED"}
            assert config == {"width": "84", "height": "84", "fps": "60", "appendCommand": "+set net_enabled 0"}
            self.names, self.frame = observations, None

        def action_spec(self):
            return [{"name": f"CONTROL_{index}", "min": -512, "max": 512} for index in range(9)]  # Some levels add two.

        def reset(self, episode=-1, seed=None):
            assert type(seed) is int
            self.frame = 0

        def is_running(self):
            return self.frame is not None and self.frame < 12

        def step(self, action, num_steps=1):
            assert self.is_running() and action.dtype == np.intc
            asked.append(action.tolist())
            self.frame += num_steps
            return 10.0

        def observations(self):
            assert self.is_running()
            return {name: np.full((84, 84, 3), self.frame, np.uint8) for name in self.names}

        def close(self):
            self.frame = None

    monkeypatch.setitem(sys.modules, "deepmind_lab", types.SimpleNamespace(Lab=Lab))
    return asked


def test_an_episode_holds_actions_and_repeats_its_last_frame(steps):
    lab = TrackedEnv(make_environment(UnrealConfig(env_type="lab")), seed=1)
    assert [(lab.step(4)[1], lab.observation.frame.max()) for _ in range(3)] == [(False, 4), (False, 8), (True, 8)]
    assert (lab.env.action_space.n, lab.score, len(steps)) == (6, 30, 3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [(0, -20), (0, 20), (2, -1), (2, 1), (3, 1), (3, -1)]),
        ({"num_actions": 8}, [(0, -20), (0, 20), (1, 10), (1, -10), (2, -1), (2, 1), (3, 1), (3, -1)]),
        ({"num_actions": 9}, [(0, -20), (0, 20), (1, 10), (1, -10), (2, -1), (2, 1), (3, 1), (3, -1), (5, 1)]),
        ({"lab_actions": "hashed"}, [(0, 20), (1, 10), (2, 1), (3, 1), (1, -10), (3, -1), (2, -1), (0, -20)]),
    ],
)
def test_actions_of_each_revision(steps, settings, expected):
    lab = make_environment(UnrealConfig(env_type="lab", **settings))
    for action in range(lab.action_space.n):
        lab.reset()
        lab.step(action)
    assert steps == [[value * (index == component) for index in range(9)] for component, value in expected]


def test_unknown_level(steps):
    with pytest.raises(UserError, match="cannot load the level 'nowhere'"):
        LabEnv("nowhere")


def test_missing_simulator(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepmind_lab", None)
    with pytest.raises(UserError, match=r"deepmind_lab.*--env_type=gym"):
        LabEnv("Breakout-v0")
