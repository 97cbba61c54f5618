"""Environment ids, old and new."""

import sys

import gymnasium
import pytest

from tfdist.envs.factory import find_spec, is_atari, make_env
from tfdist.envs.user_code import live
from tfdist.errors import UserError


@pytest.mark.parametrize(
    ("env_id", "frameskip", "sticky", "limit", "observation"),
    [
        ("Breakout-v0", (2, 5), 0.25, 10_000, "rgb"),
        ("Breakout-v3", (2, 5), 0.0, 100_000, "rgb"),
        ("MsPacman-v4", (2, 5), 0.0, 100_000, "rgb"),
        ("PongDeterministic-v3", 4, 0.0, 100_000, "rgb"),
        ("SpaceInvadersDeterministic-v0", 3, 0.25, 100_000, "rgb"),
        ("PongNoFrameskip-v4", 1, 0.0, 400_000, "rgb"),
        ("Pong-ram-v0", (2, 5), 0.25, 10_000, "ram"),
        ("Pong-ramDeterministic-v4", 4, 0.0, 100_000, "ram"),
    ],
)
def test_old_atari_ids_keep_their_meaning(env_id, frameskip, sticky, limit, observation):
    spec = find_spec(env_id)
    assert is_atari(env_id)
    assert spec.max_episode_steps == limit
    assert spec.kwargs["frameskip"] == frameskip
    assert spec.kwargs["repeat_action_probability"] == sticky
    assert spec.kwargs["obs_type"] == observation


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env_id", ["Breakout-v0", "PongDeterministic-v3", "CartPole-v0"])
def test_an_old_id_is_built_in_silence(env_id, capfd):
    env = make_env(env_id)
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space
    assert capfd.readouterr() == ("", "")


def test_six_actions_drive_todays_breakout():
    env = make_env("Breakout-v0", num_actions=6).env
    meanings = env.unwrapped.get_action_meanings()
    assert [meanings[env.action(index)] for index in range(env.action_space.n)] == [
        *["NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE"]
    ]


def test_eighteen_actions_select_the_full_joystick():
    assert make_env("Pong-v0", num_actions=18).action_space.n == 18


def test_another_action_count_is_refused():
    with pytest.raises(UserError, match=r"6 actions.*CartPole-v1.*Discrete\(2\)"):
        make_env("CartPole-v1", num_actions=6)


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("Pendulum-v0", "Use Pendulum-v1"),
        ("Breakout-v5", "ALE/Breakout-v5"),
        ("Breakout", "Breakout-v0"),
        ("Brekout-v0", "Did you mean Breakout-v0"),
        ("", "module:Id"),
        ("no_such_module:Thing-v0", "cannot import no_such_module.*PYTHONPATH"),
        ("./envs.py:Thing-v0", "cannot import"),
    ],
)
def test_a_bad_id_names_the_way_out(env_id, message):
    with pytest.raises(UserError, match=message):
        make_env(env_id)


def test_a_missing_simulator_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vizdoom.gymnasium_wrapper", None)
    with pytest.raises(UserError, match=r"\[vizdoom\]"):
        make_env("VizdoomBasic-v1")


def test_a_module_registers_its_own_id_even_under_a_games_name(tmp_path, monkeypatch):
    (tmp_path / "own_envs.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Pong-v3', 'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps=7)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert make_env("own_envs:Pong-v3").spec.max_episode_steps == 7
        assert not is_atari("own_envs:Pong-v3")
    finally:
        del gymnasium.registry["Pong-v3"]


def test_a_handed_over_id_that_cannot_be_imported_hinders_only_itself(monkeypatch):
    monkeypatch.setitem(live._loaded, live.REGISTRY, {"Gone-v0": b"cno_such_module\nspec\n."})
    assert find_spec("CartPole-v1").id == "CartPole-v1"
    with pytest.raises(ImportError, match="no_such_module"):
        find_spec("Gone-v0")
