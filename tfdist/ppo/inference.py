"""A checkpoint of `tfdist ppo`."""

import itertools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.envs.doom import is_doom
from tfdist.errors import UserError
from tfdist.nn.layout import Params
from tfdist.ppo import environment, moments, network
from tfdist.ppo.config import GymConfig, PlayingConfig
from tfdist.ppo.distributions import distribution_of
from tfdist.ppo.rollouts import as_commands
from tfdist.rl.model import Model, Serving, Trial

_DEFAULT_EPISODES = 10
_DEFAULT_MAX_STEPS = 27_000  # Half an hour of an Atari game, in which a greedy policy can get stuck for good.


class GymModel(Model[PlayingConfig]):
    """The policy with its stored moments, so that it takes observations as they come."""

    system = "ppo"
    config_class = PlayingConfig

    def __init__(self, checkpoint: Checkpoint, config: PlayingConfig) -> None:
        super().__init__(checkpoint, config.continuing(checkpoint.settings))
        trained = network.initial_weights(config)
        self._parameters = sum(array.size for array in trained.values())
        self._weights = checkpoint.take(trained | moments.initial(config))
        self._distribution = distribution_of(config)
        self._spec = network.observation_spec(config)
        params = {name: tf.constant(array) for name, array in self._weights.items()}
        self._predict = tf.function(lambda obs: self._serve(params, obs), [self._spec], autograph=False)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return False  # No original wrote these.

    def predict(self, obs: npt.ArrayLike) -> dict[str, np.ndarray]:
        """The most likely `actions` and the `values` [N], with `probs` if discrete and `mean` and `std` if not."""
        obs = np.asarray(obs)
        if not self._spec.shape.is_compatible_with(obs.shape):
            raise UserError(f"this network needs obs of shape {['N', *self._spec.shape[1:]]}, and got {[*obs.shape]}")
        if self.config.images and not np.issubdtype(obs.dtype, np.integer):
            raise UserError(f"this network needs pixels from 0 to 255 as uint8, and got {obs.dtype}")
        outputs = self._predict(obs.astype(network.observation_dtype(self.config)))
        return {name: value.numpy() for name, value in outputs.items()}

    def describe(self) -> dict[str, Any]:
        state = self.checkpoint.state
        facts = {"env_name": self.config.env_name, **environment.describe_spaces(self.config)}
        progress = {"parameters": self._parameters, "episodes": state.get("episodes", 0)}
        if recent := state.get("recent_returns"):
            progress["recent_return"] = sum(recent) / len(recent)
        return facts | progress

    def evaluate(self, trial: Trial) -> dict[str, Any]:
        if trial.difficulty is not None:
            raise UserError("""--difficulty is for thought_game runs; here write --env_kwargs='{"difficulty": 2}'""")
        config = self.config.overridden(env_name=trial.env_name or self.config.env_name)
        config = environment.with_spaces(config.inherit(self.checkpoint.settings, same_run=True))
        environment.require_fit(config, GymConfig.from_dict(self.checkpoint.settings))
        actor = network.Actor(config, self._weights)
        rng = None if config.greedy else np.random.default_rng([trial.seed, 1])  # Apart from the environment's.
        with environment.build(config, **(_render_arguments(config) if trial.record else {})) as env:
            limit = trial.max_steps or (env.spec and env.spec.max_episode_steps) or _DEFAULT_MAX_STEPS
            seeds = [trial.seed, *[None] * ((trial.episodes or _DEFAULT_EPISODES) - 1)]
            returns, lengths = np.transpose([self._play(env, seed, actor, rng, limit, trial.record) for seed in seeds])
        return {
            "env_name": config.env_name,
            "episodes": len(returns),
            "mean_return": returns.mean(),
            "std_return": returns.std(),
            "mean_length": lengths.mean(),
        }

    def serving(self) -> Serving:
        return Serving(self._serve, {"obs": self._spec}, self._weights)

    def _serve(self, params: Params, obs: tf.Tensor) -> Params:
        head, values = network.forward(params, obs, self.config)
        return {**self._distribution.serve(head), "values": values}

    def _play(
        self,
        env: gymnasium.Env,
        seed: int | None,
        actor: network.Actor,
        rng: np.random.Generator | None,
        limit: int,
        record: Callable[[np.ndarray], None] | None,
    ) -> tuple[float, int]:
        """The return and the length of one episode."""
        observation, score, dtype = env.reset(seed=seed)[0], 0.0, network.observation_dtype(self.config)
        for length in itertools.count(1):
            if record:
                record(_picture(env, observation))
            head, _ = actor(np.asarray([observation], dtype))
            actions = self._distribution.for_env(self._distribution.choose(head, rng))
            observation, reward, terminated, truncated, _ = env.step(as_commands(actions, env.action_space)[0])
            score += float(reward)
            if terminated or truncated or length == limit:
                break
        return score, length


def _render_arguments(config: GymConfig) -> dict[str, str]:
    """What makes the environment draw. One that cannot is filmed through the agent's eyes."""
    with environment.build(config) as env:
        if "rgb_array" in env.metadata.get("render_modes", ()) and not is_doom(config.env_name):
            return {"render_mode": "rgb_array"}
    if not config.images:
        raise UserError(f"--video: {config.env_name} has no rgb_array render mode, and does not observe images")
    return {}


def _picture(env: gymnasium.Env, observation: np.ndarray) -> np.ndarray:
    if env.render_mode != "rgb_array":
        return observation[..., -3:] if observation.shape[2] % 3 == 0 else observation[..., [-1, -1, -1]]
    try:
        return np.asarray(env.render())
    except gymnasium.error.DependencyNotInstalled as error:
        raise UserError(f"--video: {error}") from error
