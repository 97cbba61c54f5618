"""`--subtract_background`: an agent learns the same in front of any still backdrop."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.helpers import tfdist, untrained
from tfdist import load_checkpoint, load_model

SIDE = 36
HERE = [f"--env_name={__name__}:Spark", "--subtract_background", "--num_workers=0", "--num_threads=1", "--seed=1"]
SMALL = [f"--image_size={SIDE}", "--convolutions=small", "--rollout_steps=8", "--total_steps=48"]


def backdrop(number):
    return np.random.default_rng(number).integers(100, size=(SIDE, SIDE, 1), dtype=np.uint8)


class Spark(gymnasium.Env):
    """One row lights up at each step."""

    observation_space, action_space = spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8), spaces.Discrete(3)

    def __init__(self, scene=0):
        self.scene = scene

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        image = backdrop(self.scene)
        image[self.np_random.integers(SIDE)] += 150
        return image, {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.2, False, {}


@pytest.mark.parametrize("line", ["ppo --num_envs=2", "a3c --envs_per_worker=2", "dqn --envs_per_worker=2"])
def test_the_backdrop_is_stored_and_has_no_part_in_what_is_learned(line, tmp_path):
    learned, predicted = [], []
    for scene in (0, 1):
        run_dir = tmp_path / str(scene)
        tfdist(*line.split(), *HERE, *SMALL, f'--env_kwargs={{"scene": {scene}}}', f"--run_dir={run_dir}")
        learned.append(dict(load_checkpoint(run_dir).arrays))
        np.testing.assert_array_equal(learned[-1].pop("background"), backdrop(scene))
        predicted.append(load_model(run_dir).predict([Spark(scene).reset(seed=0)[0]]))
    assert learned[0]["trunk/conv0/bias"].any()
    np.testing.assert_equal(*learned)
    np.testing.assert_equal(*predicted)


def test_a_resume_keeps_the_background_that_the_weights_know(tmp_path):
    untrained(tmp_path, "dqn", *HERE, *SMALL)
    again = ["dqn", "--num_workers=0", f"--run_dir={tmp_path}", "--total_steps=16", "--updates_per_step=1e-9"]
    tfdist(*again, '--env_kwargs={"scene": 1}')
    np.testing.assert_array_equal(load_checkpoint(tmp_path).arrays["background"], backdrop(0))
    assert "--subtract_background cannot be False" in tfdist(*again, "--nosubtract_background", status=2).err


def test_async_qs_target_network_has_the_background_too(tmp_path):
    arrays = load_checkpoint(untrained(tmp_path, "async_q", *HERE, "--history_length=1")).arrays
    stored = [array for name, array in arrays.items() if name.endswith("background")]
    assert len(stored) == 2 and stored[0].any()
    np.testing.assert_array_equal(*stored)
