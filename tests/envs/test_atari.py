"""Frames and the rules of a game."""

import gymnasium
import numpy as np
import pytest
import threadpoolctl

from tests.envs.helpers import always, collect
from tests.helpers import metrics, tfdist
from tests.legacy import legacy
from tfdist.envs.factory import make_env
from tfdist.envs.games import atari
from tfdist.envs.preprocessing.steps import Grey, Resize
from tfdist.envs.settings import EnvSettings
from tfdist.envs.wrappers.game_rules import SAME_GAME, SCORE, GameRules
from tfdist.errors import UserError
from tfdist.rl import evaluation
from tfdist.rl.model import Trial


class Scripted(gymnasium.Env):
    """Observes its step count, pays 2 a step, and loses a life every 10 steps."""

    observation_space = gymnasium.spaces.Discrete(1000)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, lives=2):
        self.lives = lives
        self.resets = 0
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        self.time = 0
        return 0, self.info()

    def step(self, action):
        self.actions.append(action)
        self.time += 1
        return self.time, 2.0, self.time >= 10 * max(1, self.lives), False, self.info()

    def info(self):
        return {"lives": self.lives - self.time // 10} if self.lives else {}


def rules(env, action_repeat=1, random_start=0, episodic_lives=True):
    return GameRules(env, action_repeat=action_repeat, random_start=random_start, episodic_lives=episodic_lives)


def finish_episode(game):
    while True:
        time, reward, terminated, truncated, info = game.step(1)
        if terminated or truncated:
            return time, reward, terminated, info[SCORE]


def resize(grey, *arguments):
    return Resize(*arguments)(grey[..., None])[..., 0]


@pytest.mark.parametrize("folder", ["breakout_plain_v1", "breakout_dueling_v2"])
def test_frames_equal_the_originals(folder):
    golden = np.load(legacy(f"async_q/{folder}/golden.npz"))
    greys = np.array([Grey()(picture)[..., 0] for picture in golden["atari_raw"]])
    np.testing.assert_array_equal(greys, golden["atari_gray"])
    for resize_filter, key in [("opencv", "atari_screen_cv2"), ("pillow", "atari_screen_scipy")]:
        np.testing.assert_array_equal([resize(grey, 84, 84, resize_filter) for grey in greys], golden[key])


def test_grey_is_truncated():
    pixels = np.array([[200, 72, 72], [0, 1, 0], [0, 0, 255]], np.uint8)  # 99.2, 0.7 and 18.4.
    assert Grey()(pixels[None]).ravel().tolist() == [99, 0, 18]


def test_only_pillow_sees_a_line_between_the_samples():
    image = np.zeros((8, 16), np.uint8)
    image[:, 7] = 240
    assert resize(image, 2, 4, "opencv").tolist() == [[0, 0, 0, 0]] * 2
    assert resize(image, 2, 4, "pillow").tolist() == [[0, 38, 23, 0]] * 2  # Weights 5/32 and 3/32.


@pytest.mark.parametrize("env_id", ["Breakout-v0", "Seaquest-v0"])
def test_the_palette_table_equals_the_arithmetic(env_id):
    env = atari.GreyScreen(make_env(env_id, defaults={"obs_type": "ram"}))
    env.reset(seed=0)
    for action in np.random.default_rng(0).integers(env.action_space.n, size=200):
        grey, *_ = env.step(action)
        np.testing.assert_array_equal(grey, Grey()(env.unwrapped.ale.getScreenRGB())[..., 0])


def test_a_lost_life_costs_one_and_the_game_goes_on():
    game = rules(env := Scripted())
    game.reset()
    assert finish_episode(game) == (10, 1.0, True, 2.0)
    assert (game.reset(), env.resets) == ((10, {"lives": 1, SCORE: 0, SAME_GAME: True}), 1)
    assert finish_episode(game) == (20, 1.0, True, 2.0)
    assert (game.reset(), env.resets) == ((0, {"lives": 2, SCORE: 0, SAME_GAME: False}), 2)


@pytest.mark.parametrize(("lives", "episodic_lives", "length"), [(2, False, 20), (0, True, 10)])
def test_without_the_life_rule_an_episode_is_a_game(lives, episodic_lives, length):
    game = rules(Scripted(lives), episodic_lives=episodic_lives)
    for _ in range(2):
        assert game.reset()[0] == 0
        assert finish_episode(game) == (length, 2.0, True, 2.0)


def test_repeats_are_summed_and_stop_at_a_lost_life():
    game = rules(Scripted(), action_repeat=4)
    game.reset()
    assert [game.step(1)[:3] for _ in range(3)] == [(4, 8.0, False), (8, 8.0, False), (10, 3.0, True)]


def test_a_time_limit_starts_a_new_game_with_lives_left():
    game = rules(gymnasium.wrappers.TimeLimit(Scripted(), 3))
    for _ in range(2):
        assert game.reset()[0] == 0
        assert finish_episode(game) == (3, 2.0, False, 2.0)


def test_random_starts_idle_for_one_to_the_limit():
    game = rules(env := Scripted(), random_start=5)
    assert {game.reset(seed=seed)[0] for seed in range(60)} == {1, 2, 3, 4, 5}
    assert set(env.actions) == {0}


def test_a_game_keeps_its_own_whole_score_when_it_ends_during_a_random_start():
    env = rules(Scripted(), random_start=1)  # The first idle step belongs to no game.
    episodes = collect(env, always(1), 36).episodes
    assert [episode[:2] for episode in episodes] == [(38, 18)] * 2
    env = rules(Scripted(), random_start=15)
    episodes = collect(env, always(1), 300).episodes
    assert max(episode.score for episode in episodes) == 40  # All of one game, and never more.


def test_a_random_start_never_leaves_a_finished_game():
    game = rules(Scripted(lives=0), random_start=30)
    assert max(game.reset(seed=seed)[0] for seed in range(60)) == 9


@pytest.mark.parametrize(("game", "size"), [("Pong", (84, 84)), ("SpaceInvaders", (60, 47)), ("Qbert", (105, 200))])
def test_standard_frames_equal_gymnasiums(game, size):
    ours = make_env(f"{game}NoFrameskip-v4", frame_size=size)
    theirs = gymnasium.wrappers.AtariPreprocessing(make_env(f"{game}NoFrameskip-v4"), screen_size=size[::-1])
    np.testing.assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    for action in np.random.default_rng(0).integers(6, size=100):
        np.testing.assert_equal(ours.step(action), theirs.step(action))


@pytest.mark.parametrize("env_id", ["Pong-v4", "PongNoFrameskip-v4", "ALE/Pong-v5"])
def test_the_protocol_holds_an_action_for_four_frames_on_any_id(env_id):
    env = make_env(env_id, EnvSettings(atari_protocol=True, noop_max=0))
    assert env.reset(seed=0)[0].shape == (84, 84)
    assert [env.step(0)[4]["episode_frame_number"] for _ in range(3)] == [4, 8, 12]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pong-ram-v0"])
def test_the_protocol_needs_a_screen(env_id):
    with pytest.raises(UserError, match="--noatari_protocol"):
        make_env(env_id, EnvSettings(atari_protocol=True))


@pytest.mark.parametrize("outer_rules", [False, True])
def test_learning_sees_lives_and_signs_and_scores_are_whole_games(outer_rules):
    def game():
        spec = gymnasium.envs.registration.EnvSpec("Scripted-v0", Scripted)
        env = make_env(spec, EnvSettings(clip_rewards=True, episodic_life=True))
        return GameRules(env) if outer_rules else env

    rollout = collect(game(), always(1), 20)
    assert set(rollout.rewards.ravel()) == {1} and rollout.terminated.nonzero()[0].tolist() == [9, 19]
    assert [episode[:2] for episode in rollout.episodes] == [(40, 20)]
    assert [row[:3] for row in evaluation.play_episodes(game(), always(1), Trial(2, 0), 100)] == [(40, 20, False)] * 2
    assert [row[:3] for row in evaluation.play_episodes(game(), always(1), Trial(2, 0), 15)] == [(30, 15, True)] * 2


@pytest.mark.parametrize("game", ["Frogger", "Atlantis"])
def test_a_game_that_goes_on_at_no_lives_ends_when_the_emulator_ends_it(game):
    def first_game(episodic_life):
        env = make_env(f"ALE/{game}-v5", EnvSettings(episodic_life=episodic_life), defaults={"obs_type": "ram"})
        return next(evaluation.play_episodes(env, always(1), Trial(1, 0), 9999))[:3]

    assert first_game(episodic_life=True) == first_game(episodic_life=False)


def test_an_evaluation_plays_on_one_blas_thread_and_then_gives_the_others_back():
    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    def policy(seen):
        in_play.update(threads())
        return always(1)(seen)

    in_play, env = set(), make_env(gymnasium.envs.registration.EnvSpec("Scripted-v0", Scripted))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        list(evaluation.play_episodes(env, policy, Trial(1, 0), 2))
        assert in_play == {1} and threads() == before != {1}


def test_an_evaluation_scores_a_game_that_ends_during_a_random_start():
    game = rules(make_env(gymnasium.envs.registration.EnvSpec("Scripted-v0", Scripted)), random_start=15)
    rows = list(evaluation.play_episodes(game, always(1), Trial(30, 0), 100))
    assert all(0 < score <= 40 and not cut_off for score, _, cut_off, _ in rows)
    assert game.unwrapped.resets <= 31  # No game is played and then dropped.


def test_the_protocol_drives_a_continuous_joystick():
    env = make_env("ALE/Pong-v5", EnvSettings(atari_protocol=True, env_kwargs='{"continuous": true}'))
    idled = env.reset(seed=0)[1]["episode_frame_number"]
    assert idled > 0 and env.step(env.action_space.sample())[4]["episode_frame_number"] == idled + 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "async_q --max_step=640 --num_actors=1 --hidden_size=8 --screen_width=20 --screen_height=20",
        "ppo --total_steps=640 --num_envs=1 --rollout_steps=640 --epochs=1 --image_size=36",
        "unreal --preset=a3c --env_type=gym --max_time_step=400 --parallel_size=1",
    ],
)
def test_every_trainer_scores_whole_games_under_the_protocol(command, tmp_path):
    place = [f"--run_dir={tmp_path}", "--num_workers=0", "--num_threads=1"]
    tfdist(*command.split(), "--env_name=BreakoutNoFrameskip-v4", "--atari_protocol", *place)
    lengths = [line["episode/length"] for line in metrics(tmp_path) if "episode/length" in line]
    assert lengths and all(100 < length < 400 for length in lengths)  # Five lives. One lasts 25 steps or more.
