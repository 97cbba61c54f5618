"""A user's wrappers change neither the score nor what a saved policy sees, and nor does the order of a Dict's keys."""

import copy

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec

from tests.envs import own
from tests.envs.helpers import always, collect
from tests.helpers import Process, metrics, tfdist, untrained
from tfdist import UserError, load_checkpoint, load_model
from tfdist.envs.factory import make_env
from tfdist.envs.settings import EnvSettings
from tfdist.envs.structure import key_order, with_key_order
from tfdist.envs.wrappers import normalisation
from tfdist.envs.wrappers.checks import Checked
from tfdist.envs.wrappers.game_rules import SCORE, with_own_score
from tfdist.rl.collector import Collector
from tfdist.rl.environments.base import EnvList

OWN = "tests.envs.own"
OBSERVATIONS = "tfdist/wrappers/NormalizeObservation_0"


@pytest.mark.parametrize(
    ("name", "names"),
    [
        (f"{OWN}:Ramp", (f"{OWN}:halved",)),
        (f"{OWN}:Ramp", (f"{OWN}:halved", "gymnasium.wrappers:RecordEpisodeStatistics", f"{OWN}:normalised")),
        (f"{OWN}:normalised_ramp", ()),
        (EnvSpec("Ramp-v0", own.Ramp, additional_wrappers=(wrappers.ClipReward.wrapper_spec(max_reward=1),)), ()),
        (EnvSpec("Ramp-v0", lambda: own.halved(wrappers.MaxAndSkipObservation(own.Ramp(), 2))), ()),
    ],
)
@pytest.mark.parametrize("clip_rewards", [False, True])
def test_the_score_is_the_games_own_and_learning_sees_the_wrappers(name, names, clip_rewards):
    env = make_env(name, EnvSettings(env_wrappers=names, clip_rewards=clip_rewards))
    rollout = collect(env, always(0), 18)
    assert {episode.score for episode in rollout.episodes} == {27}
    assert rollout.rewards.sum() != rollout.scores.sum()


def test_without_such_wrappers_a_step_passes_through_nothing_more():
    env = make_env("CartPole-v1", EnvSettings(env_wrappers=("gymnasium.wrappers:FlattenObservation",)))
    assert type(env) is Checked and "step" not in vars(env.unwrapped)


def test_a_vector_of_rewards_is_scored_where_it_becomes_a_number():
    game = own.Ramp()
    game.step = lambda _: (0, np.array([1.0, 2.0]), False, False, {})
    assert with_own_score(own.halved(wrappers.TransformReward(game, sum))).step(0)[4][SCORE] == 3


def test_a_copy_of_a_scored_game_plays_on_its_own():
    env = with_own_score(own.halved(game := own.Ramp()))
    env.reset()
    copy.deepcopy(game).step(0)
    assert (env.step(0)[4][SCORE], game.time) == (3, 1)


def test_statistics_are_those_of_all_workers_observations_each_counted_once():
    workers, statistics, seen = [EnvList(), EnvList()], {}, [100] * 4
    for envs in workers * 2:
        envs.add(make_env(f"{OWN}:normalised_ramp"), seed=0)
    for steps in (2, 3):
        for envs in workers:
            envs.begin_unit(statistics)
            Collector(envs, always(0)).collect(steps)
        for envs in workers:
            statistics = normalisation.pooled(statistics, envs.findings()["statistics"])
    seen += [101, 102, 103, 104, 105] * 4
    pooled = statistics["NormalizeObservation_0"]
    assert pooled["count"] == pytest.approx(len(seen), abs=1e-3)
    assert (pooled["mean"][0], pooled["variance"][0]) == pytest.approx((np.mean(seen), np.var(seen)), abs=0.05)
    assert (pooled["low"].tolist(), pooled["high"].tolist()) == ([-1, -1], pytest.approx([1.2, 1.2]))

    resumed = EnvList()
    resumed.add(make_env(f"{OWN}:normalised_ramp"), seed=0)
    resumed.begin_unit(statistics)
    assert resumed[0].observation.tolist() == pytest.approx([-1, 1.2])  # Fresh statistics would make these 0.


def test_a_wrapper_that_its_user_has_frozen_keeps_its_statistics():
    env = wrappers.NormalizeObservation(own.Ramp())
    env.update_running_mean = False
    normalisation.freeze(env, {"NormalizeObservation_0": {"mean": np.ones(2), "variance": np.ones(2), "count": 1}})
    assert env.reset()[0] == pytest.approx([100, -100])


@pytest.mark.parametrize("trainer", ["ppo", "a3c", "pqn"])
def test_statistics_are_saved_resumed_and_frozen_and_act_includes_them(trainer, tmp_path, monkeypatch):
    run_dir, raw = tmp_path / "run", np.float32([[100 + time, -100 - time] for time in range(10)])
    own.train(trainer, run_dir, "normalised_ramp", threads=2)
    count = load_checkpoint(run_dir).arrays[f"{OBSERVATIONS}/count"]
    own.train(trainer, run_dir, "normalised_ramp", steps=256)
    arrays = load_checkpoint(run_dir).arrays
    assert count > 128 and arrays[f"{OBSERVATIONS}/count"] > count + 128
    assert arrays["tfdist/wrappers/NormalizeReward_0/count"] == pytest.approx(256, abs=0.01)
    assert metrics(run_dir)[-1]["episode/return"] == 27

    seen, observe = [], wrappers.NormalizeObservation.observation
    monkeypatch.setattr(wrappers.NormalizeObservation, "observation", lambda *x: seen.append(observe(*x)) or seen[-1])
    assert tfdist("evaluate", run_dir, "--episodes=1", "--json").json()["mean_return"] == 27
    expected = (raw - arrays[f"{OBSERVATIONS}/mean"]) / np.sqrt(arrays[f"{OBSERVATIONS}/variance"])
    np.testing.assert_allclose(seen[-10:], expected, atol=1e-4)

    model = load_model(run_dir)
    outputs = model.predict(expected.clip(-1, 1.2))
    best = (outputs["q"].argmax(axis=1) if trainer == "pqn" else outputs["actions"]).tolist()
    assert len(set(best)) > 1 and [model.act(observation)[0] for observation in raw] == best
    if trainer == "ppo":
        assert "act includes NormalizeObservation" in tfdist("export", run_dir, tmp_path / "out").out
        exported = tf.saved_model.load(str(tmp_path / "out")).signatures["act"]
        assert exported(observation=tf.constant(raw))["action"].numpy().tolist() == best
        tuned = load_checkpoint(untrained(tmp_path / "tuned", "ppo", f"--init_from={run_dir}"))
        assert tuned.arrays[f"{OBSERVATIONS}/count"] == arrays[f"{OBSERVATIONS}/count"]


@pytest.mark.slow
def test_unreal_keeps_its_reward_statistics_and_act_applies_them(tmp_path):
    own.train("unreal", tmp_path, "Cards", "--env_wrappers=gymnasium.wrappers:NormalizeReward", steps=32, picture=True)
    assert metrics(tmp_path)[-1]["episode/return"] == 20
    model, frame = load_model(tmp_path), np.zeros((84, 84, 3), np.uint8)
    std = np.sqrt(model.checkpoint.arrays["tfdist/wrappers/NormalizeReward_0/variance"])
    c, h = model.predict([frame], [[1, 0, 0, 0, 0, 2 / std]])["state"]
    _, state = model.act(frame[:16, :16], None, [1] * 5, reward=2.0)
    assert std > 2 and state[:-1] == pytest.approx(np.ravel([c, h]), abs=1e-5)


@pytest.mark.slow
def test_a_cluster_pools_its_workers_statistics(tmp_path):
    flags = [*own.TRAINERS["ppo"].format(steps=128).split(), f"--env_name={OWN}:normalised_ramp", "--num_workers=2"]
    with Process.tfdist(*flags, f"--run_dir={tmp_path / 'run'}", log=tmp_path / "log") as process:
        assert process.wait() == 0, process.output
    # Each of the four environments has taken 32 steps, and has been reset four times.
    assert load_checkpoint(tmp_path / "run").arrays[f"{OBSERVATIONS}/count"] == pytest.approx(128 + 16, abs=0.01)


def test_act_refuses_where_it_cannot_follow_the_wrappers():
    normalisers = normalisation.Normalisers()
    normalisers.share(make_env(f"{OWN}:Ramp", EnvSettings(env_wrappers=(f"{OWN}:stacked",))))
    with pytest.raises(UserError, match="cannot include the later wrapper"):
        normalisation.observation_scaling(normalisation.pooled({}, normalisers.report()))


@pytest.mark.parametrize(
    "command",
    [["ppo"], ["async_q", "--test_ep=0"], ["ppo", "--env_wrappers=gymnasium.wrappers:FlattenObservation"]],
    ids=["ppo", "async_q", "flattened"],
)
def test_keys_in_another_order_give_the_same_result(command, tmp_path):
    run_dir, swapped = untrained(tmp_path / "run", *command, f"--env_name={OWN}:Pair"), '{"order": ["left", "right"]}'
    tuned = untrained(tmp_path / "tuned", *command, f"--init_from={run_dir}", f"--env_kwargs={swapped}")
    plays = [[run_dir], [run_dir, f"--env_kwargs={swapped}"], [tuned]]
    first, *others = (tfdist("evaluate", *play, "--episodes=30", "--json").json() for play in plays)
    assert first["std_return"] > 0 and others == [first] * 2
    if "Flatten" not in command[-1]:
        observations = [own.Pair().reset(seed=seed)[0] for seed in range(9)]
        models = [load_model(run_dir), load_model(run_dir, env_kwargs=swapped)]
        assert len({tuple(model.act(observation)[0] for observation in observations) for model in models}) == 1


def test_nested_keys_are_ordered_and_a_new_key_keeps_its_place():
    env, bit = gymnasium.Wrapper(own.Pair()), spaces.Discrete(2)
    env.observation_space = spaces.Dict([("a", bit), ("new", bit), ("b", spaces.Tuple([spaces.Dict(x=bit, y=bit)]))])
    ordered = Checked(with_key_order(env, [("b", "0", "y"), ("b", "0", "x"), ("a",)]), "")
    assert key_order(ordered, ()) == (("b", "0", "y"), ("b", "0", "x"), ("new",), ("a",))
