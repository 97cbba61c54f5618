"""UNREAL's network as a collector's policy, in training, in evaluation and in `tfdist display`."""

from collections.abc import Sequence

import numpy as np

from tfdist.nn.compiler import Predictor
from tfdist.rl.collector import Decision, PolicyInput
from tfdist.rl.distributions import restrict, sample, softmax
from tfdist.unreal.batch import action_reward
from tfdist.unreal.network import UNITS

STATE_SIZE = 2 * UNITS  # The LSTM's c and h, side by side.


class UnrealPolicy:
    """Draws each action from the network's probabilities. It also outputs those `probabilities`, and the `values`."""

    def __init__(
        self, step: Predictor, num_actions: int, rngs: Sequence[np.random.Generator], *, clip_rewards: bool
    ) -> None:
        """`step` runs `UnrealNetwork.step`. Each row has a generator, so that its draws do not depend on the others."""
        self._step, self._num_actions, self._rngs, self._clip_rewards = step, num_actions, rngs, clip_rewards

    def __call__(self, inputs: PolicyInput) -> Decision:
        assert inputs.state is not None
        last_steps = action_reward(inputs.observations, self._num_actions, self._clip_rewards)
        arrays = inputs.observations["frame"], last_steps, inputs.state[:, :UNITS], inputs.state[:, UNITS:]
        logits, values, c, h = self._step(*map(np.ascontiguousarray, arrays))
        probabilities = softmax(restrict(logits, inputs.masks))
        actions = sample(probabilities, np.array([self._rngs[row].random() for row in inputs.rows.tolist()]))
        return Decision(actions, {"probabilities": probabilities, "values": values}, np.concatenate([c, h], axis=1))
