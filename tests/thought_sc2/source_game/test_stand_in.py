"""The stand-in for StarCraft II."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.settings import STAND_IN
from tfdist.envs.thought_game import rules
from tfdist.envs.thought_game.games import Games, StandInGames


def calm(count=1, **state):
    """Games in which no action fails and no Marine strays, and that lose one mineral a step."""
    batch = StandInGames(count, lambda: np.full(count, 0.2), difficulty=1, max_steps=100)
    for name, value in state.items():
        batch.states[name] = value
    return batch


def trail(batch, actions, field="cell"):
    values = []
    for action in actions:
        batch.step(np.array([action]))
        values.append(int(batch.states[field][0]))
    return values


def test_it_is_a_gymnasium_environment_with_the_real_games_spaces():
    env = gymnasium.make(f"tfdist:{STAND_IN}").unwrapped
    assert (env.observation_space, env.action_space) == (spaces.observation_space(), spaces.action_space())
    check_env(env, skip_render_check=True)


def test_the_limit_is_in_game_loops():
    env = gymnasium.make(STAND_IN, difficulty="A", max_agent_steps=360)
    assert env.reset(seed=0)[0]["obs_add"].tolist() == [10, 0, 0, 12]
    assert env.step(0)[1:4] == (0, False, False)
    observation, *ending, _ = env.step(0)
    assert (observation["obs_add"][1], ending) == (360, [0, False, True])
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_without_its_noise_it_is_the_thought_game():
    rng, plain, batch = np.random.default_rng(0), Games(50), calm(50)
    for _ in range(99):
        actions = rng.integers(10, size=50)
        plain.states["minerals"] -= ~plain.over & (plain.states["minerals"] > 0)
        plain.step(actions)
        batch.step(actions)
    for name in ("minerals", "zealots", "stalkers", "marines", "cell", "enemy_pool", "result"):
        np.testing.assert_array_equal(batch.states[name], plain.states[name])


def test_the_noise_has_its_stated_size():
    rng = np.random.default_rng(0)
    batch = StandInGames(4000, lambda: rng.random(4000), difficulty=1, max_steps=100)
    states = batch.states
    states["minerals"] = 500
    batch.step(np.full(4000, rules.PYLON))
    assert (states["sites"] == 0).mean() == pytest.approx(0.1, abs=0.02)
    assert (states["marines"] == 6).mean() == pytest.approx(0.1, abs=0.02)
    assert set(500 + 36 - states["minerals_spent"] - states["minerals"]) == set(range(6))


def test_queued_orders_arrive_a_step_late():
    assert trail(calm(zealots=1), [rules.ATTACK, 0, rules.RETREAT]) == [1, 2, 1]
    assert trail(calm(zealots=1), [spaces.QUEUED_ATTACK, 0, spaces.QUEUED_RETREAT, 0]) == [0, 1, 2, 1]


def test_a_raid_halts_short_of_the_main_base():
    raid, main = spaces.ATTACK_EXPANSION, spaces.ATTACK_MAIN
    assert trail(calm(zealots=1), [raid, 0, 0, 0, raid, main]) == [1, 2, 3, 3, 3, 4]
    assert trail(calm(zealots=1), [main, 0, 0, 0]) == [1, 2, 3, 4]


def test_fill_gas_moves_workers_until_the_assimilators_are_full():
    batch = calm()
    assert trail(batch, [spaces.FILL_GAS], "gas_workers") == [0]
    batch.states["buildings"][:, rules.ASSIMILATOR] = 1
    assert trail(batch, [spaces.FILL_GAS] * 4, "gas_workers") == [1, 2, 3, 3]
    assert batch.observe()["obs"][0, [1, 2, 14]].tolist() == [9, 6, 12]


def test_unfinished_buildings_are_counted():
    batch = calm(minerals=100 + 1)
    batch.step(np.array([rules.PYLON]))
    assert batch.observe()["obs"][0, [5, 9]].tolist() == [15, 1]


def test_the_minimap_shows_the_enemy_only_when_it_is_near():
    far, near = (calm(zealots=4, cell=cell).observe()["obs_map"][0] for cell in (0, 3))
    assert far[..., 6].any() and not far[..., 9].any()
    assert near[..., 6].any() and near[..., 9].any()


def test_random_play_stays_in_the_spaces_and_a_finished_game_stays_as_it_is():
    rng, space = np.random.default_rng(1), spaces.observation_space()
    batch = StandInGames(100, lambda: rng.random(100), difficulty=9, max_steps=100, inputs=("obs", "obs_add"))
    while not (over := batch.over).all():
        before = batch.observe()
        batch.step(rng.integers(15, size=100))
        for name, array in batch.observe().items():
            assert (space[name].low <= array).all() and (array <= space[name].high).all()
            np.testing.assert_array_equal(array[over], before[name][over])
    assert len(set(batch.lengths)) > 1
