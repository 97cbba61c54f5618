"""Each kind of batched environment plays what the plain list plays, and refuses what it cannot. No network runs."""

import contextlib
import functools
import subprocess
import sys

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from tests.envs.batches import Copied, Relay, Walk, four_walks, vector
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.environment import ActorMaker
from tfdist.envs.user_code import live
from tfdist.errors import UserError
from tfdist.ppo.config import PPOConfig
from tfdist.rl import evaluation
from tfdist.rl.agent.environment import make_for_network
from tfdist.rl.collector import Collector
from tfdist.rl.environments.base import EnvList
from tfdist.rl.environments.choice import make_worker_envs
from tfdist.rl.environments.lockstep import ArrayRows
from tfdist.rl.model import Trial
from tfdist.rl.trajectory import Decision

MODES = [mode.value for mode in AutoresetMode]
SEED = 100


def maker(env, **flags):
    config = PPOConfig.of(**live.named({"env_name": env, **flags}))
    return config, functools.partial(make_for_network, config)


def opened(env, count=4, **flags):
    return contextlib.closing(make_worker_envs(*maker(env, **flags), count, lambda row: SEED + row))


def policy(seen):
    """One of the first two allowed actions. It follows from the observation, so a row's gaps do not change it."""
    numbers = seen.observations.reshape(len(seen.rows), -1)
    second = np.abs(1001 * numbers.astype(float)).sum(axis=1).round() % 2
    if seen.masks is None:
        return Decision(second.astype(int))
    return Decision((seen.masks.cumsum(axis=1) > second[:, None]).argmax(axis=1))


def play(envs, steps=60):
    """For each row, everything about each of its real steps. Then the episodes."""
    trajectory = Collector(envs, policy).collect(steps)
    following, masks, next_masks = trajectory.next_observations(), trajectory.masks, trajectory.next_masks()
    rows = [[] for _ in range(len(envs))]
    for t, n in zip(*trajectory.valid.nonzero(), strict=True):
        step = [getattr(trajectory, x)[t, n] for x in ("observations", "actions", "rewards", "scores", "terminated")]
        step += [trajectory.truncated[t, n], None if masks is None else masks[t, n]]
        if not trajectory.terminated[t, n]:
            step += [following[t, n], None if masks is None or trajectory.truncated[t, n] else next_masks[t, n]]
        rows[n].append(step)
    assert not trajectory.rewards[~trajectory.valid].any()
    return rows, trajectory.episodes


def assert_same_play(batch, plain, steps=60, at_least=20):
    (rows, episodes), (expected, plain_episodes) = play(batch, steps), play(plain, steps)
    for row, theirs in zip(rows, expected, strict=False):
        assert len(row) >= at_least
        np.testing.assert_equal(row, theirs[: len(row)])
    assert len(episodes) == sum(step[4] or step[5] for row in rows for step in row)
    assert {repr(tuple(map(float, x))) for x in episodes} <= {repr(tuple(map(float, x))) for x in plain_episodes}
    return [step for row in rows for step in row], episodes


@pytest.mark.parametrize("masks", ["", "info", "method", "observation"])
@pytest.mark.parametrize("mode", MODES)
def test_a_vector_env_plays_as_the_plain_list_does(mode, masks):
    with (
        opened(functools.partial(vector, mode=mode, masks=masks)) as batch,
        opened(functools.partial(Walk, masks)) as plain,
    ):
        assert isinstance(batch._parts[0], ArrayRows) == (masks in ("", "info"))
        steps, episodes = assert_same_play(batch, plain)
        assert any(step[4] for step in steps) and any(step[5] for step in steps)
        assert (len(steps) < 240) == batch.has_gaps == (mode == "NextStep")
        assert all(episode.info["clock"] == episode.length for episode in episodes)
        assert batch.findings() == plain.findings()


class Trembling(gymnasium.ActionWrapper):
    def action(self, action):
        self.calls = getattr(self, "calls", 0) + 1
        return (action + self.calls) % 3


@pytest.mark.parametrize("mode", MODES)
def test_wrappers_work_on_each_row(mode):
    stack = functools.partial(wrappers.FrameStackObservation, stack_size=2)
    flags = {"env_wrappers": [Trembling, stack, functools.partial(wrappers.ClipReward, max_reward=2)]}
    with (
        opened(functools.partial(vector, mode=mode), **flags) as batch,
        opened(lambda: Copied(Walk()), **flags) as plain,
    ):
        steps, _ = assert_same_play(batch, plain)
        assert (max(step[2] for step in steps), max(step[3] for step in steps)) == (2, 3)
        assert sum(batch.get_attr("calls")) == len(steps)


def test_the_q_learners_frames_are_read_in_whole_arrays():
    def envs(env):
        flags = {"env_name": env, "history_length": 1, "random_start": 0}
        config = AsyncQConfig.of(**live.named(flags))
        return contextlib.closing(make_worker_envs(config, ActorMaker(config), 4, lambda row: SEED + row))

    with envs(vector) as batch, envs(Walk) as plain:
        assert isinstance(batch._parts[0], ArrayRows)
        assert_same_play(batch, plain)


def test_a_function_that_fixes_its_rows_is_called_until_there_are_enough():
    with opened(four_walks, 6) as batch, opened(Walk, 8) as plain:
        assert (len(batch), batch.rows_for(1), batch.rows_for(9)) == (8, 4, 12)
        assert_same_play(batch, plain)
        batch.resize(3)
        assert len(batch) == 4
    with opened(vector, 3) as batch, opened(Walk, 5) as plain:
        batch.resize(5)  # As when a worker takes over the share of one that is lost.
        assert len(batch) == 5
        assert_same_play(batch, plain)


def test_a_batch_of_one_row_has_no_gaps_and_also_works_as_a_single_environment():
    with opened(vector, 1) as batch, opened(Walk, 1) as plain:
        assert_same_play(batch, plain, at_least=60)
    with maker(vector)[1]() as env, opened(Walk, 1) as plain:
        assert_same_play(EnvList([env], [SEED]), plain, at_least=60)


def test_native_cartpoles_play_as_plain_ones_from_the_same_states():
    limit = {"max_episode_steps": 14}
    with opened("CartPole-v1", env_kwargs=limit, vectorization_mode="vector_entry_point") as batch:
        assert isinstance(batch._parts[0], ArrayRows)
        rows, episodes = play(batch)
    assert {episode.score for episode in episodes} == {episode.length for episode in episodes} > {14}
    # The batch draws all its starts from one generator, so each plain episode is given its start.
    plain, is_over = gymnasium.make("CartPole-v1", **limit), True
    for row in rows:
        for t, (observation, action, reward, _, terminated, truncated, _, *following) in enumerate(row):
            if is_over or not t:
                plain.reset()
                plain.unwrapped.state = observation.astype(float)
            seen, *outcome, _ = plain.step(action)
            assert [reward, terminated, truncated] == [*outcome[:2], outcome[2] and not outcome[1]]
            np.testing.assert_allclose(following[0] if following else seen, seen, atol=1e-5)
            is_over = terminated or truncated


def as_plain_list(stack, env, count, **flags):
    return EnvList([stack.enter_context(maker(env, **flags)[1]()) for _ in range(count)], range(SEED, SEED + count))


@pytest.mark.parametrize("mode", MODES[:2])
def test_ale_pys_batch_plays_as_a_list_of_its_single_games_does(mode):
    flags = {"env_kwargs": {"max_num_frames_per_episode": 100, "autoreset_mode": mode, "num_threads": 1}}
    flags["vectorization_mode"] = "vector_entry_point"
    with opened("ALE/Breakout-v5", 2, **flags) as batch, contextlib.ExitStack() as stack:
        steps, _ = assert_same_play(batch, as_plain_list(stack, "ALE/Breakout-v5", 2, **flags))
    assert steps[0][0].shape == (84, 84, 4) and any(step[5] for step in steps)


def test_envpool_plays_as_a_list_of_its_single_environments_does():
    envpool = pytest.importorskip("envpool", reason="the extra envpool is too large for the dev extra")
    flags = {"env_kwargs": {"max_episode_steps": 14}}
    with opened("envpool:CartPole-v1", **flags) as batch, contextlib.ExitStack() as stack:
        steps, _ = assert_same_play(batch, as_plain_list(stack, "envpool:CartPole-v1", 4, **flags))
    assert any(step[4] for step in steps) and any(step[5] for step in steps)
    with pytest.raises(UserError, match="same episodes"):
        opened(lambda num_envs: envpool.make_gymnasium("CartPole-v1", num_envs=num_envs))


@pytest.mark.parametrize("masks", ["", "info", "observation"])
def test_each_agent_plays_as_a_row_of_the_plain_list_does(masks):
    with opened(functools.partial(Relay, masks=masks), 8) as games, opened(functools.partial(Walk, masks), 8) as plain:
        steps, _ = assert_same_play(games, plain, at_least=0)
        assert len(steps) == sum(games.get_attr("steps_taken")) > 150
        assert any(step[4] for step in steps) and any(step[5] for step in steps)
        assert [bool(row) for row in play(games)[0]] == [True, True, True, False] * 2


def test_empty_rows_stay_out_of_the_normalisers_statistics():
    with opened(Relay, env_wrappers=[wrappers.NormalizeReward, wrappers.NormalizeObservation]) as game:
        play(game)
        found = game.findings()["statistics"]
        assert found["NormalizeReward_0"]["new"]["count"] == sum(game.get_attr("steps_taken"))
        assert "low" in found["NormalizeObservation_0"]["all"]  # Without that, `act` could not include the wrapper.


def children():
    return [child for child in psutil.Process().children() if "tfdist.envs.hosting" in child.cmdline()]


def test_processes_play_as_the_plain_list_does():
    flags = {"env_kwargs": {"masks": "method"}, "env_wrappers": ["gymnasium.wrappers:NormalizeReward"]}
    name = "tests.envs.batches:Walk"
    with opened(name, 2, vectorization_mode="async", **flags) as processes, opened(name, 2, **flags) as plain:
        assert len(children()) == 2 and not any("tensorflow" in x.path for x in children()[0].memory_maps())
        (rows, episodes), (expected, plain_episodes) = play(processes), play(plain)
        # Each child normalises with its own moments until the unit of work ends, so only the scores are the same.
        np.testing.assert_equal(*([[step[:2] + step[3:] for step in row] for row in x] for x in (rows, expected)))
        assert episodes == plain_episodes
        ours, theirs = (envs.findings()["statistics"]["NormalizeReward_0"] for envs in (processes, plain))
        assert ours["new"] == pytest.approx(theirs["new"]) and ours["all"] == pytest.approx(theirs["all"])
        processes.begin_unit({"NormalizeReward_0": {"mean": 0.0, "variance": 100.0, "count": 1e12}})
        assert all(step[2] == pytest.approx(step[3] / 10) for step in play(processes, 3)[0][1])
        assert_attributes_are_reached(processes, 2)
    assert not children()


def assert_attributes_are_reached(envs, simulators):
    with pytest.raises(AttributeError):
        envs.get_attr("absent")
    envs.set_attr("prize", 10.0)
    assert envs.get_attr("prize") == envs.call("prize") == [10] * simulators
    assert min(step[3] for step in play(envs, 2)[0][1]) >= 10


def test_attributes_reach_every_kind_of_simulator():
    with opened(Relay, 8) as games:
        assert_attributes_are_reached(games, 2)
    with opened(functools.partial(vector, kind=AsyncVectorEnv), 2) as batch:
        assert_attributes_are_reached(batch, 2)
        assert batch.call("scaled_prize", factor=2) == [20, 20]
    with opened("CartPole-v1", vectorization_mode="vector_entry_point") as batch:
        batch.set_attr("max_episode_steps", 3)
        assert {episode.length for episode in play(batch, 8)[1]} == {3}
    with opened("mpe2.simple_spread_v4:parallel_env", 2, env_kwargs={"N": 2}) as game:
        game.set_attr("max_cycles", 3)  # It lies under several of PettingZoo's wrappers.
        assert [episode.length for episode in play(game, 4)[1]] == [3, 3]


def evaluated(env, episodes, limit=100, **flags):
    (_, make), frames = maker(env, **flags), []
    first = make_for_network(*maker(functools.partial(env, render_mode="rgb_array"), **flags)[:1])
    trial = Trial(episodes, SEED, record=frames.append)
    return list(evaluation.play_episodes(first, policy, trial, limit, make=make)), frames


def test_an_evaluation_counts_each_rows_first_episode_and_not_the_quickest():
    results, frames = evaluated(four_walks, 3)
    with opened(Walk, 3) as plain:
        firsts = Collector(plain, policy).collect(5, until_end=True)
    assert sorted(x[:2] for x in results) == sorted(zip(firsts.scores.sum(axis=0), firsts.lengths, strict=True))
    assert [frame[0, 0, 0] for frame in frames] == [*range(1, firsts.lengths[0] + 1)]
    results, _ = evaluated(four_walks, 10, limit=2)
    assert len(results) == 10 and {(length, cut) for _, length, cut, _ in results} >= {(2, True), (2, False)}


def test_an_evaluation_counts_every_agent_of_whole_games():
    results, frames = evaluated(Relay, 6)
    clocks = [frame[0, 0, 0] for frame in frames]
    assert clocks.count(1) == 6 and 6 < len(results) <= 18 and not any(cut for _, _, cut, _ in results)


class Twice(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class Contrary(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(2 - action)


def undeclared(num_envs):
    inner, envs = vector(num_envs, "SameStep"), gymnasium.vector.VectorEnv()
    for name in ("num_envs", "single_observation_space", "single_action_space", "reset", "step"):
        setattr(envs, name, getattr(inner, name))
    envs.metadata = {}
    return envs


def normalised_inside(num_envs):
    return wrappers.vector.NormalizeObservation(vector(num_envs))


@pytest.mark.parametrize(
    ("env", "flags", "remedy"),
    [
        (vector, {"env_wrappers": [Twice]}, "steps of its own"),
        (vector, {"env_wrappers": [Contrary]}, "ActionWrapper"),
        (vector, {"env_wrappers": [Trembling, Contrary]}, "ActionWrapper"),
        (vector, {"env_wrappers": [functools.partial(wrappers.TimeLimit, max_episode_steps=2)]}, "DISABLED"),
        (Relay, {"env_kwargs": {"max_episode_steps": 2}}, "max_cycles"),
        (normalised_inside, {}, "--env_wrappers=gymnasium.wrappers:NormalizeObservation"),
        (Relay, {"env_threads": 2}, "--env_threads=0"),
        (undeclared, {}, "autoreset_mode"),
        ("mpe2.simple_spread_v4:env", {}, "take turns"),
        ("mpe2.simple_adversary_v3:parallel_env", {}, "pad_observations_v0"),
        ("Acrobot-v1", {"vectorization_mode": "vector_entry_point"}, "no vector_entry_point"),
        (Walk, {"vectorization_mode": "vector_entry_point"}, "single environment"),
        ("ALE/Pong-v5", {"vectorization_mode": "vector_entry_point", "atari_protocol": True}, "--noatari_protocol"),
    ],
)
def test_what_cannot_work_is_refused_with_its_remedy(env, flags, remedy):
    with pytest.raises(UserError, match=remedy), opened(env, **flags) as envs:
        play(envs)


def test_a_time_limit_of_a_wrapper_works_where_single_rows_can_be_reset():
    flags = {"env_kwargs": {"max_episode_steps": 2}}
    with opened(functools.partial(vector, mode="Disabled"), **flags) as batch, opened(Walk, **flags) as plain:
        assert max(episode.length for episode in assert_same_play(batch, plain)[1]) == 2


def test_no_trainers_environment_needs_tensorflow_in_a_child():
    modules = ", ".join(f"tfdist.{name}.environment" for name in ("async_q", "unreal"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'tensorflow' not in sys.modules"], check=True)
