"""Environments are read rightly or refused, by every trainer."""

import json
import sys
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

from tests.async_q.tasks import Constant, register
from tests.envs.helpers import always, collect
from tests.helpers import metrics, tfdist
from tfdist import checkpoint, load_model
from tfdist.async_q import environment as async_q
from tfdist.async_q.config import AsyncQConfig
from tfdist.envs.factory import make_env
from tfdist.envs.preprocessing.parts import ImageLayout, find_images, main_image
from tfdist.envs.settings import EnvSettings
from tfdist.errors import UserError
from tfdist.ppo.config import PPOConfig
from tfdist.rl.agent import environment as ppo
from tfdist.rl.environments.base import TrackedEnv
from tfdist.unreal import environment as unreal
from tfdist.unreal.config import UnrealConfig

ALONE = ["--num_workers=0", "--num_threads=1"]
LARGEST = np.finfo(np.float32).max
RECIPES = {
    "async_q": lambda **flags: async_q.make_environment(AsyncQConfig(history_length=1, **flags), training=False),
    "ppo": lambda **flags: ppo.make_environment(PPOConfig(**flags)),
    "unreal": lambda **flags: unreal.make_environment(UnrealConfig(env_type="gym", action_repeat=1, **flags)),
}


def pixels(*shape, low=0, high=255, dtype=np.uint8):
    return spaces.Box(low, high, shape, dtype)


def first_input(trainer, space, observation, **flags):
    env = RECIPES[trainer](env_name=register("Seen-v0", Constant, space=space, observation=observation), **flags)
    seen = env.reset(seed=0)[0]
    return seen.frame if trainer == "unreal" else seen


@pytest.mark.parametrize(
    ("space", "layout"),
    [
        (pixels(32, 32), ImageLayout(0, 1, False)),
        (pixels(3, 32, 32), ImageLayout(0, 3, True)),
        (pixels(4, 32, 32), ImageLayout(0, 4, True)),
        (pixels(32, 32, 4), ImageLayout(0, 4, False)),
        (pixels(2, 3, 32, 32), ImageLayout(2, 3, True)),
        (pixels(32, 32, high=1), ImageLayout(0, 1, False, 0, 1)),
        (pixels(84, 84, high=1, dtype=np.float32), ImageLayout(0, 1, False, 0, 1)),
        (pixels(24, 20, 3, low=-1, high=1, dtype=np.float64), ImageLayout(0, 3, False, -1, 1)),
        (spaces.Dict(depth=pixels(32, 32), view=pixels(32, 32, 3)), ImageLayout(0, 3, False)),
        (pixels(7, 7, 3), None),
        (pixels(24, 20, high=1, dtype=np.float32), None),
        (pixels(64, 64, low=-LARGEST, high=LARGEST, dtype=np.float32), None),
        (pixels(64, 64, low=-1000, high=1000, dtype=np.float32), None),
        (pixels(64, 64, high=100_000, dtype=np.int64), None),
    ],
)
def test_what_is_an_image(space, layout):
    part = main_image(make_env(register("Space-v0", Constant, space=space)))
    assert (part and part.image) == layout


def test_ppo_takes_a_grid_of_floats_beside_other_parts_for_numbers():
    space = spaces.Dict(grid=pixels(32, 32, high=1, dtype=np.float32), speed=spaces.Box(-1, 1))
    assert first_input("ppo", space, space.sample()).shape == (32 * 32 + 1,)


def test_a_stack_is_known_by_its_wrapper():
    assert find_images(FrameStackObservation(Constant(pixels(32, 32)), 3)) == {(): ImageLayout(3, 1, False)}
    assert not find_images(FrameStackObservation(Constant(pixels(128)), 32))


@pytest.mark.parametrize("trainer", RECIPES)
@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(0, 255, np.uint8), (0, 1, np.uint8), (-1, 1, np.float32), (0, 65535, np.uint16)]
)
def test_the_declared_range_becomes_0_to_255(trainer, low, high, dtype):
    image = np.full((40, 40), low, dtype)
    image[20:] = high
    seen = first_input(trainer, pixels(40, 40, low=low, high=high, dtype=dtype), image)
    assert (seen[0].max(), seen[-1].min()) == (0, 255)


class Flash(Constant):
    """Black at first, and white after a step."""

    def step(self, action):
        return np.full(self.observation_space.shape, 255, np.uint8), 0.0, False, False, {}


@pytest.mark.parametrize("trainer", RECIPES)
@pytest.mark.parametrize(("shape", "frames"), [((32, 32), 3), ((32, 32), 4), ((32, 32, 3), 2), ((1, 32, 32), 4)])
def test_a_stacks_newest_frame_arrives_whole(trainer, shape, frames):
    black = np.zeros(shape, np.uint8)
    name = register("Stacked-v0", lambda: FrameStackObservation(Flash(pixels(*shape), black), frames))
    env = RECIPES[trainer](env_name=name, **({"random_start": 0} if trainer == "async_q" else {}))
    env.reset()
    seen = env.step(0)[0]
    if trainer == "unreal":
        assert seen.frame.min() == 255
    else:
        assert seen[..., -1].min() >= 254 and seen[..., 0].max() == 0


@pytest.mark.parametrize(
    ("space", "observation", "reward", "message"),
    [
        (spaces.Box(0, 1, (4,)), np.zeros(1), 0, r"observation of shape \(1,\)"),
        (spaces.Box(0, 1, (1,)), np.float32([np.nan]), 0, "observation that is NaN"),
        (spaces.Box(0, 1, (1,)), {"x": 1}, 0, "not an array of numbers"),
        (spaces.Dict(x=spaces.Discrete(2)), {}, 0, r"observation\['x'\] that is missing"),
        (spaces.Discrete(2), -1, 0, "observation of -1"),
        (pixels(32, 32), np.full((32, 32), 0.5), 0, "with fractions"),
        (pixels(32, 32, high=1, dtype=np.float32), np.full((32, 32), 200.0), 0, "from 0 to 1, but .* gave 200"),
        (pixels(32, 32), np.zeros((32, 32)), np.nan, "reward that is NaN"),
        (pixels(32, 32), np.zeros((32, 32)), np.ones(2), "must be one number"),
        (pixels(32, 32), np.zeros((32, 32)), None, "must be one number"),
    ],
)
def test_what_comes_back_is_held_to_the_spaces(space, observation, reward, message):
    name = register("Wrong-v0", Constant, space=space, observation=observation, reward=reward)
    for trainer in RECIPES if len(space.shape or ()) == 2 else ["async_q", "ppo"]:
        with pytest.raises(UserError, match=message):
            TrackedEnv(RECIPES[trainer](env_name=name), seed=0).step(0)


def test_a_reward_in_an_array_is_its_number_and_a_later_wrong_shape_is_caught():
    name = register("Late-v0", Constant, space=spaces.Box(0, 1, (2,)), observation=np.zeros(2), reward=np.ones(1))
    env = make_env(name)
    assert collect(env, always(0), 100).rewards.sum() == 100
    env.unwrapped.observation = np.zeros(1)
    with pytest.raises(UserError, match="of shape"):
        env.step(0)


def test_a_seed_reaches_the_generators_of_an_environment_that_ignores_it():
    def draws(seed):
        env = make_env(register("Careless-v0", Constant, space=spaces.Discrete(10**9), actions=spaces.Discrete(10**9)))
        env.reset(seed=seed)
        return env.np_random.integers(10**9), env.observation_space.sample(), env.action_space.sample()

    assert draws(5) == draws(5)
    assert len({*draws(5), *draws(50)}) == 6


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("FlattenObservation", "write module:function"),
        ("nowhere:Wrapper", "cannot import nowhere"),
        ("gymnasium.wrappers:FlatenObservation", "Did you mean FlattenObservation"),
        ("gymnasium.wrappers:TimeLimit", "cannot wrap CartPole-v1.*max_episode_steps"),
        ("builtins:id", "must return an environment"),
    ],
)
def test_a_wrong_wrapper_is_named(wrapper, message):
    with pytest.raises(UserError, match=message):
        make_env("CartPole-v1", EnvSettings(env_wrappers=(wrapper,)))


@pytest.mark.parametrize("trainer", RECIPES)
def test_a_users_wrapper_changes_what_an_atari_agent_sees(trainer):
    env = RECIPES[trainer](env_name="ALE/Pong-v5", env_wrappers=(f"{__name__}:Blindfold",))
    seen = env.reset(seed=0)[0]
    assert not np.any(seen.frame if trainer == "unreal" else seen)


class Blindfold(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return 0 * observation


OWN_MODULE = """
import gymnasium, numpy as np

class Room(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (36, 36), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, pay=0):
        self.pay = pay
    def reset(self, seed=None, options=None):
        return np.zeros((36, 36), np.uint8), {}
    def step(self, action):
        return np.zeros((36, 36), np.uint8), self.pay, False, False, {}

def short(env):
    return gymnasium.wrappers.TimeLimit(env, 4)

gymnasium.register("Room-v0", Room)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "async_q --max_step=32 --hidden_size=4 --screen_width=20 --screen_height=20",
        "ppo --total_steps=8 --num_envs=1 --rollout_steps=8 --epochs=1 --image_size=36",
        "unreal --preset=a3c --env_type=gym --action_repeat=1 --max_time_step=4 --parallel_size=1 --local_t_max=4",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_module_in_the_current_folder_trains_and_plays_with_its_flags(command, tmp_path, monkeypatch):
    (tmp_path / "own_room.py").write_text(OWN_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    sys.modules.pop("own_room", None)
    gymnasium.registry.pop("Room-v0", None)
    flags = ["--env_name=own_room:Room-v0", '--env_kwargs={"pay": -3}', "--env_wrappers=own_room:short"]
    trained = tfdist(*command.split(), *flags, *ALONE, "--run_dir=run")
    assert trained.err.count("own_room:Room-v0 observes uint8[36, 36], read as one grey image, from 0 to 255") == 1
    assert metrics("run")[-1].items() >= {"episode/return": -12, "episode/length": 4}.items()
    assert checkpoint.load("run").state["recent_returns"]

    whole = tfdist("evaluate", "run", "--episodes=2", "--json")
    returns = {"mean_return": -12, "std_return": 0, "min_return": -12, "max_return": -12}
    assert whole.json() == {"env_name": "own_room:Room-v0", "episodes": 2, **returns, "mean_length": 4, "cut_off": 0}
    assert "cut off" not in whole.err
    assert "2 of 2 episodes were cut off" in tfdist("evaluate", "run", "--episodes=2", "--max_episode_steps=3").err
    if command.startswith("async_q"):
        assert "Best reward : -12" in tfdist("async_q", "--run_dir=run", "--is_train=False", "--n_episode=1").out


def test_old_rules_read_as_they_did():
    stack = np.zeros((4, 32, 32), np.uint8)
    stack[0], stack[3] = 100, 255
    seen = first_input("async_q", pixels(4, 32, 32), stack, image_rule="bounded_grid")
    assert set(seen.ravel()) == {21}  # The luminance of the red channel alone.
    table = pixels(24, 20, low=-8, high=8, dtype=np.float32)
    assert set(first_input("async_q", table, np.zeros((24, 20)), image_rule="bounded_grid").ravel()) == {127}
    floats = pixels(40, 40, high=1, dtype=np.float32)
    assert first_input("ppo", floats, np.ones((40, 40), np.float32), image_rule="bytes_only").shape == (40, 40)
    assert first_input("ppo", pixels(40, 40, high=1), np.ones((40, 40), np.uint8), image_rule="bytes_only").max() == 1
    assert (
        first_input("unreal", pixels(9, 9, high=9), np.full((9, 9), 9, np.uint8), image_rule="grid_within_255").max()
        == 9
    )


@pytest.mark.slow
def test_a_run_that_stores_no_reading_keeps_the_old_one_through_a_resume(tmp_path):
    """Four planes are an RGBA image under the old rules, which gives the weights of a grey one."""

    def train(space, steps):
        name = register("Planes-v0", Constant, limit=2, space=space, observation=np.zeros(space.shape, np.uint8))
        sizes = ["--hidden_size=4", "--screen_width=20", "--screen_height=20", f"--max_step={steps}"]
        return tfdist("async_q", f"--env_name={name}", *sizes, *ALONE, f"--run_dir={tmp_path}")

    train(pixels(32, 32), steps=0)
    saved = checkpoint.load(tmp_path)
    newer = ("image_rule", "planes", "env_kwargs", "env_wrappers")
    with mock.patch("tfdist.checkpoint.writer.VERSION", 1):
        checkpoint.write(saved.replace(settings={key: x for key, x in saved.settings.items() if key not in newer}))
    for steps in (32, 64):
        assert "read as one RGB image" in train(pixels(4, 32, 32), steps).err
    assert load_model(tmp_path).config.image_rule == "bounded_grid"
    assert json.loads(tfdist("evaluate", tmp_path, "--json").out)["mean_length"] == 2
