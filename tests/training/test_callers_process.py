"""The library leaves its caller's process as it found it, and the command's tuning hides nothing from a user's code."""

import sys

import pytest

from tests.helpers import Process

LIBRARY = """
import gc, logging, os, random, signal, sys
import cv2, gymnasium, numba, numpy as np, scipy.linalg, tensorflow as tf, threadpoolctl

def state():
    return {
        "hooks": list(sys.meta_path),
        "collector": (gc.isenabled(), gc.get_freeze_count()),
        "environment": dict(os.environ),
        "handlers": [signal.getsignal(number) for number in signal.Signals],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "logging": (tf.get_logger().level, logging.getLogger().level),
        "threads": (cv2.getNumThreads(), tf.config.threading.get_inter_op_parallelism_threads()),
        "blas": [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"],
        "process": (os.getcwd(), os._exit, random.getstate(), np.random.get_state()[1].tolist()),
    }

before = state()
import tfdist
from tests.toy import Config, Toy
from tfdist.ppo.trainer import PPO

tfdist.train(Toy, Config.of(run_dir="toy", num_workers=1, steps=1))
tiny = {"env_name": "CartPole-v1", "total_steps": 16, "num_workers": 0, "num_threads": 1}
tfdist.train(PPO, PPO.config_class.of(run_dir="ppo", **tiny))
tfdist.load_model("ppo")
changed = {name: (before[name], now) for name, now in state().items() if now != before[name]}
assert not changed, changed
"""

USERS_MODULE = """
import os
import gymnasium, numpy as np
from tensorflow.keras import layers

os.chdir("simulator")
assert layers.Dense and gymnasium.spec("tfdist/Maze-v0")

class Draws(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        with open(f"draws.{os.getpid()}", "a") as log:
            print(np.random.random(), file=log)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, True, False, {}

gymnasium.register("Draws-v0", Draws)
"""


@pytest.mark.slow
def test_the_library_leaves_the_process_as_it_found_it(tmp_path):
    with Process([sys.executable, "-c", LIBRARY], tmp_path / "log", cwd=tmp_path) as process:
        assert process.wait() == 0, process.output


@pytest.mark.slow
def test_a_users_module_may_import_keras_and_change_directory_and_workers_draw_differently(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_MODULE)
    (tmp_path / "simulator").mkdir()
    flags = ["--env_name=mine:Draws-v0", "--num_workers=2", "--total_steps=256", "--rollout_steps=16", "--run_dir=run"]
    with Process.tfdist("ppo", *flags, log=tmp_path / "log", fork=False, cwd=tmp_path) as process:
        assert process.wait() == 0, process.output
    assert (tmp_path / "run" / "model.ckpt-256.index").exists()
    first, second = sorted((set(log.read_text().split()) for log in tmp_path.glob("simulator/draws.*")), key=len)[-2:]
    assert len(first) > 1 and not first & second
