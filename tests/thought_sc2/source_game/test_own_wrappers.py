"""`source_game` on a user's environment that has masks, under wrappers that normalise and change its rewards."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from tests.helpers import metrics, tfdist
from tests.thought_sc2.source_game.test_trainer import train
from tfdist import UserError, load_checkpoint, load_model
from tfdist.thought_sc2.network import CONTROLLER

STATISTICS = "tfdist/wrappers/NormalizeObservation_0"


class Forced(gymnasium.Env):
    """Allows only its second or its third action, and has one more than the network. Any game is won with 1."""

    observation_space, action_space = gymnasium.spaces.Box(0, 9, (24,)), gymnasium.spaces.Discrete(16)

    def action_masks(self):
        return np.isin(range(16), [1, 2, 15])

    def reset(self, *, seed=None, options=None):
        return np.full(24, 4, np.float32), {}

    def step(self, action):
        assert action in (1, 2)
        return np.full(24, 6, np.float32), 1.0, True, False, {}


def wrapped():
    return wrappers.TransformReward(wrappers.NormalizeObservation(Forced()), lambda reward: reward - 3)


@pytest.mark.slow
def test_masks_scores_and_statistics_hold_in_training_and_playing(tmp_path):
    flags = [f"--env_name={__name__}:wrapped", "--restore_model=False", "--thread_num=2", "--max_env_restarts=0"]
    train(tmp_path, *flags, "--max_iters=1")
    train(tmp_path, *flags, "--max_iters=2")
    assert [(line["episode/return"], line["win_rate"]) for line in metrics(tmp_path)] == [(1, 1)] * 2
    first, last = (load_checkpoint(tmp_path / f"model.ckpt-{step}").arrays for step in (0, 2))
    assert (last[f"{STATISTICS}/count"], last[f"{STATISTICS}/mean"][0]) == pytest.approx((16, 5), abs=0.01)
    bias = f"{CONTROLLER}/output/bias"
    assert np.flatnonzero(first[bias] != last[bias]).tolist() == [1, 2]  # The loss has the mask too.

    result = tfdist("evaluate", tmp_path, "--episodes=5", "--json").json()
    assert (result["mean_return"], result["win_rate"]) == (1, 1)
    model, observation = load_model(tmp_path), {"obs": np.full(20, 4), "obs_add": np.full(4, 4)}
    assert model.act(observation, None, Forced().action_masks())[0] in (1, 2)
    with pytest.raises(UserError, match="trained with action masks"):
        model.act(observation)
