"""An UNREAL checkpoint outside training."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.errors import UserError
from tfdist.nn.layout import Params
from tfdist.rl import evaluation
from tfdist.rl.model import Model, Serving, Trial
from tfdist.unreal import frames as framing
from tfdist.unreal import loading, network, weights
from tfdist.unreal.agent import Agent
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import env_id, make_environment
from tfdist.unreal.experience import zero_state

_MAX_EPISODE_STEPS = 10_000  # The maze has no limit of its own.


class UnrealModel(Model[UnrealConfig]):
    """The shared network of an UNREAL run of any age.

    Attributes:
        weights: By today's checkpoint names, less any head that a flag turns off.
    """

    system = "unreal"
    config_class = UnrealConfig

    def __init__(self, checkpoint: Checkpoint, config: UnrealConfig) -> None:
        checkpoint = loading.modernised(checkpoint)
        super().__init__(checkpoint, loading.fitted(config.with_env_type(), checkpoint))
        shapes = loading.architecture(self.config).shapes()
        self.weights = checkpoint.take({name: np.empty(shape, np.float32) for name, shape in shapes.items()})

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return weights.CONV1[0] in checkpoint.arrays

    def predict(
        self, frames: npt.ArrayLike, action_reward: npt.ArrayLike, state: tuple[Any, Any] | None = None
    ) -> dict[str, Any]:
        """Runs the network over consecutive steps of one episode.

        Args:
            frames: [T, 84, 84, 3], uint8, or float on the same scale of 0 to 255.
            action_reward: [T, A + 1]: the previous action, one-hot, and the previous reward.
            state: The LSTM's (c, h) before the first frame, [256] or [1, 256] each. None starts an episode.

        Returns:
            `probs` [T, A], `values` [T], and the `state` after the last frame, as (c, h) of [1, 256] each.
        """
        frames, action_reward = np.asarray(frames, np.float32), np.asarray(action_reward, np.float32)
        if frames.shape[1:] != framing.SHAPE or not len(frames):
            raise UserError(f"frames must be [T, 84, 84, 3] with T at least 1, not {list(frames.shape)}")
        wanted = [len(frames), self.weights[weights.POLICY[1]].size + 1]
        if list(action_reward.shape) != wanted:
            raise UserError(f"action_reward must be {wanted}, not {list(action_reward.shape)}")
        parts = [np.asarray(part, np.float32).reshape(1, -1) for part in (zero_state() if state is None else state)]
        if [part.size for part in parts] != [weights.UNITS] * 2:
            raise UserError(f"state must be (c, h) of {weights.UNITS} numbers each")
        outputs = {name: output.numpy() for name, output in self._predict(frames, action_reward, *parts).items()}
        return {"probs": outputs["probs"], "values": outputs["values"], "state": (outputs["c"], outputs["h"])}

    def describe(self) -> dict[str, Any]:
        config = self.config
        facts: dict[str, Any] = {
            "actions": config.num_actions,
            "pixel_control": config.use_pixel_change,
            "reward_prediction": config.use_reward_prediction,
            "action_input": config.action_input,
            "parameters": sum(array.size for array in self.weights.values()),
            "step": self.checkpoint.step,
        }
        if self.checkpoint.command:
            facts["environment"] = "maze" if config.env_type == "maze" else config.env_name
        return facts

    def evaluate(self, trial: Trial) -> dict[str, Any]:
        config = self.config
        if trial.env_name:
            config = config.overridden(env_name=trial.env_name).inherit(self.checkpoint.settings, same_run=True)
            if config.env_type == "maze":
                config = config.with_defaults(env_type="gym")
        agent = Agent(self.weights, np.random.default_rng(trial.seed), clip_rewards=config.corrected)
        outcomes = evaluation.play(make_environment(config), agent.new_policy, trial, _MAX_EPISODE_STEPS)
        return evaluation.summarise(list(outcomes), env_id(config))

    def serving(self) -> Serving:
        inputs = {
            "frames": tf.TensorSpec([None, *framing.SHAPE], tf.uint8),
            "action_reward": tf.TensorSpec([None, self.weights[weights.POLICY[1]].size + 1]),
            "c": tf.TensorSpec([1, weights.UNITS]),
            "h": tf.TensorSpec([1, weights.UNITS]),
        }
        return Serving(_run_sequence, inputs, self.weights)

    @functools.cached_property
    def _predict(self) -> Callable[..., Params]:
        params = {name: tf.Variable(array, trainable=False) for name, array in self.weights.items()}
        specs = [tf.TensorSpec(spec.shape) for spec in self.serving().inputs.values()]
        return tf.function(functools.partial(_run_sequence, params), input_signature=specs, autograph=False)


def _run_sequence(params: Params, frames: tf.Tensor, action_reward: tf.Tensor, c: tf.Tensor, h: tf.Tensor) -> Params:
    projected = network.project(params, network.features(params, frames), action_reward)
    c, h = network.unroll(params, projected[:, None], (c, h))
    return {"probs": network.policy(params, h[:, 0]), "values": network.value(params, h[:, 0]), "c": c[-1], "h": h[-1]}
