"""A checkpoint of `tfdist ppo`."""

from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.envs.making import closing_on_error
from tfdist.errors import UserError
from tfdist.nn.compiling import Compiler
from tfdist.nn.layout import Params
from tfdist.ppo import environment, moments
from tfdist.ppo.config import GymConfig, PlayingConfig
from tfdist.ppo.network import ActorCritic
from tfdist.rl import episodes, evaluation
from tfdist.rl.model import Model, Serving, Trial

_DEFAULT_MAX_STEPS = 27_000  # Half an hour of an Atari game, in which a greedy policy can get stuck for good.


class GymModel(Model[PlayingConfig]):
    """The policy with its stored moments, so that it takes observations as they come."""

    system = "ppo"
    config_class = PlayingConfig

    def __init__(self, checkpoint: Checkpoint, config: PlayingConfig) -> None:
        super().__init__(checkpoint, config.continuing(checkpoint.settings))
        self._network = ActorCritic(config)
        self._weights = checkpoint.take(self._network.blank_weights() | moments.initial(config))

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return False  # No original wrote these.

    def predict(self, obs: npt.ArrayLike) -> dict[str, np.ndarray]:
        """The most likely `actions` and the `values` [N], with `probs` if discrete and `mean` and `std` if not."""
        obs, spec = np.asarray(obs), self._network.observations
        if not spec.shape.is_compatible_with(obs.shape):
            raise UserError(f"this network needs obs of shape {['N', *spec.shape[1:]]}, and got {[*obs.shape]}")
        if self.config.images and not np.issubdtype(obs.dtype, np.integer):
            raise UserError(f"this network needs pixels from 0 to 255 as uint8, and got {obs.dtype}")
        return self._run(obs=obs.astype(spec.dtype.as_numpy_dtype))

    def describe(self) -> dict[str, Any]:
        facts = {"env_name": self.config.env_name, **environment.describe_spaces(self.config)}
        return facts | {"parameters": self._network.size} | episodes.progress(self.checkpoint.state)

    def evaluate(self, trial: Trial) -> dict[str, Any]:
        config = self.config.overridden(env_name=trial.env_name or self.config.env_name)
        config = config.inherit(self.checkpoint.settings, same_run=True)
        with closing_on_error(environment.make_environment(config, "rgb_array" if trial.record else None)) as env:
            environment.require_fit(environment.with_spaces(config, env), GymConfig.from_dict(self.checkpoint.settings))
        distribution = self._network.distribution
        forward = Compiler(self._network, config.kernels).predictor(self._network, lambda: self._weights)
        rng = None if config.greedy else np.random.default_rng([trial.seed, 1])  # Apart from the environment's.

        def policy(observations: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
            return distribution.for_env(distribution.choose(forward(observations)[0], rng)), {}

        limit = (env.spec and env.spec.max_episode_steps) or _DEFAULT_MAX_STEPS
        return evaluation.summarise(list(evaluation.play(env, lambda: policy, trial, limit)), config.env_name)

    def serving(self) -> Serving:
        return Serving(self._serve, {"obs": self._network.observations}, self._weights)

    def _serve(self, params: Params, obs: tf.Tensor) -> Params:
        head, values = self._network(params, obs)
        return {**self._network.distribution.serve(head), "values": values}
