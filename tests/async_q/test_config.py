"""The original's flags and launcher variables."""

import pytest

from tests.helpers import tfdist
from tfdist.async_q import defaults
from tfdist.async_q.config import AsyncQConfig
from tfdist.cluster import spec
from tfdist.errors import UserError
from tfdist.settings import arguments, flagfiles

ORIGINAL_DEFAULTS = """
    --model=m1 --dueling=False --double_q=False --env_name=Breakout-v0 --action_repeat=1 --decay=0.99 --epsilon=0.1
    --momentum=0.0 --beta=0.01 --ps_hosts=0.0.0.0:2222 --worker_hosts=0.0.0.0:2223,0.0.0.0:2224 --job_name=
    --task_index=0 --gpu_fraction=1/1 --display=False --is_train=True --random_seed=123 --max_step=80000000
    --learning_rate=0.0007 --discount=0.99 --target_q_update_step=40000 --ep_start=1.0 --ep_end_t=4000000
    --train_frequency=32 --learn_start=32 --history_length=4 --screen_width=84 --screen_height=84 --random_start=30
    --min_reward=-1.0 --max_reward=1.0 --_test_step=5000.0 --env_type=detail --cnn_format=NHWC --batch_size=32
    --scale=10000 --backend=tf --min_delta=-1 --max_delta=1
"""


def parse(*argv):
    return arguments.parse(AsyncQConfig, list(argv), "async_q").settings


def with_recipe(*argv):
    sources = arguments.parse(AsyncQConfig, argv, "async_q").sources
    return defaults.with_recipe(sources.resolve(), sources)


def ports(*argv):
    cluster = spec.resolve(parse(*argv))
    return [task.port for task in cluster.ps], [task.port for task in cluster.workers]


def test_every_original_setting_is_a_flag_with_its_default():
    assert parse(*ORIGINAL_DEFAULTS.split()) == AsyncQConfig()


def test_the_original_preset_keeps_those_defaults_on_a_short_budget():
    config = with_recipe("--preset=original", "--max_step=1000")
    assert config == parse(*ORIGINAL_DEFAULTS.split(), "--max_step=1000", "--nocorrected")


def test_a_job_name_alone_means_the_originals_hosts():
    assert ports("--job_name=ps") == ([2222], [2223, 2224])


def test_the_launchers_variables_shape_the_cluster_unless_flags_do(monkeypatch):
    for name, value in {"ps_num": "2", "worker_num": "3", "start_port": "4000"}.items():
        monkeypatch.setenv(name, value)
    assert ports() == ports("--job_name=worker", "--task_index=2") == ([4000, 4001], [4002, 4003, 4004])
    assert ports("--num_ps=1", "--num_workers=1") == ([4000], [4001])
    monkeypatch.setenv("worker_num", "two")
    with pytest.raises(UserError, match="worker_num is 'two'"):
        ports()


@pytest.mark.parametrize(("batch", "actors"), [(32, 8), (20, 5), (11, 1)])
def test_the_actors_divide_the_batch(batch, actors):
    assert AsyncQConfig(train_frequency=batch).actors == actors


@pytest.mark.parametrize(
    ("flags", "workers", "actors", "rollout"),
    [
        ("--preset=cartpole", 1, 32, 32),
        ("--preset=cartpole", 2, 32, 32),
        ("--preset=cartpole", 5, 8, 32),
        ("--preset=cartpole", 16, 4, 32),
        ("--preset=cartpole", 100, 1, 32),
        ("--preset=cartpole_n_step_q", 5, 12, 120),
        ("--env_name=CartPole-v1 --max_step=50000", 16, 4, 32),
        ("--env_name=CartPole-v1 --max_step=50000 --num_actors=16", 16, 16, 32),
        ("--max_step=50000", 16, 4, 32),
        ("--preset=original --max_step=50000", 16, 8, 32),
    ],
)
def test_many_workers_share_the_actors_of_a_short_run(flags, workers, actors, rollout):
    config = with_recipe(*flags.split()).shared_among(workers)
    assert (config.actors, config.rollout_size) == (actors, rollout)


@pytest.mark.parametrize("name", sorted(set(flagfiles.presets("async_q")) - {"original"}))
def test_presets_have_a_short_budget(name):
    assert parse(f"--preset={name}").max_step < AsyncQConfig().max_step


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--num_actors=5", "must divide --train_frequency=32"),
        ("--min_reward=2", "at most --max_reward"),
        ("--model=m2", "one of m1"),
        ("--screen_width=10", "at least 20"),
        ("--env_name=Brekout-v0", "Did you mean Breakout-v0"),
        ("--env_name=Pendulum-v1", "discrete actions"),
        ("--is_train=False", "no checkpoint"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(flag, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in tfdist("async_q", flag, "--num_workers=0", status=2).err
    assert not list(tmp_path.iterdir())
