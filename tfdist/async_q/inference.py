"""A trained Q network, for `tfdist.load_model` and the commands built on it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.async_q import environment
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.legacy import directories
from tfdist.async_q.network import SCOPE, make_network
from tfdist.checkpoint import Checkpoint
from tfdist.envs.preprocessing.steps import Preprocessing
from tfdist.envs.preprocessing.wrapper import is_up_to_date, with_preprocessing
from tfdist.errors import UserError
from tfdist.nn import ops
from tfdist.nn.compiler import Compiler
from tfdist.nn.layout import Arrays, Params
from tfdist.rl import evaluation, torsos
from tfdist.rl.distributions import epsilon_greedy
from tfdist.rl.environments.threads import play_on_threads
from tfdist.rl.model import STATE, ActSignature, Model, PredictSignature, Trial, not_included, one_choice
from tfdist.rl.preprocessing import preprocess, state_size
from tfdist.rl.trajectory import Decision, PolicyInput
from tfdist.settings import Sources, stored_code

STEP = "step"  # The name of the original's counter of global steps.


class AsyncQModel(Model[AsyncQConfig]):
    """The online network of a checkpoint."""

    system = "async_q"
    config_class = AsyncQConfig

    def __init__(self, checkpoint: Checkpoint, config: AsyncQConfig) -> None:
        super().__init__(checkpoint, config)
        self._network = make_network(self.config)
        self._weights = checkpoint.take(self._network.blank_weights())
        self._states = tf.TensorSpec([None, *self.config.state_shape], tf.uint8 if self.config.images else tf.float32)

    @classmethod
    def derive(cls, config: AsyncQConfig, checkpoint: Checkpoint, sources: Sources[AsyncQConfig]) -> AsyncQConfig:
        """Takes the architecture from the names and shapes, and an old run's game from the names of its folders."""
        arrays = checkpoint.arrays
        if (output := _output_layer(arrays)) is None:
            hint = checkpoint.rename_hint({f"{SCOPE}/l1/w": (8, 8, None, 16)})
            held = ", ".join(sorted(arrays)[:4])
            raise UserError(f"{checkpoint.path} is not a checkpoint of async_q: it holds {held}.{hint}")
        if checkpoint.command is None:
            named = directories.settings_in_name(checkpoint.path.parent)
            config = sources.fill(config, **(named if config.trust_code else stored_code.marked(named)))
        hidden_size, num_actions = arrays[output].shape
        config = sources.fill(config, dueling="adv_out" in output, hidden_size=hidden_size)
        if (kernel := arrays.get(f"{SCOPE}/l1/w")) is not None:
            config = sources.fill(config, history_length=kernel.shape[2])
            config = config.replace(frame_shape=(config.screen_height, config.screen_width))
        return config.replace(num_actions=num_actions)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return _output_layer(checkpoint.arrays) is not None

    def predict(self, states: npt.ArrayLike) -> dict[str, np.ndarray]:
        """Gives "q", [N, actions].

        Args:
            states: Frames on the last axis, oldest first: [N, height, width, history] grey levels from 0 to 255, or
                [N, size, history] numbers. A history of one may be left out.
        """
        states, shape = np.asarray(states), self.config.state_shape
        if (*states.shape[1:], 1) == shape:
            states = states[..., None]
        if states.shape[1:] != shape:
            raise UserError(f"states must have the shape [N, {', '.join(map(str, shape))}], not {list(states.shape)}")
        converted = states.astype(self._states.dtype.as_numpy_dtype)
        if self.config.images and not np.array_equal(converted, states):
            raise UserError("states must be whole grey levels from 0 to 255; the network does the scaling")
        return self._run(states=converted)

    def describe(self) -> dict[str, Any]:
        return _facts(self.checkpoint, self.config, self._network.size)

    @classmethod
    def outline(cls, checkpoint: Checkpoint, config: AsyncQConfig) -> dict[str, Any]:
        if not config.network:
            return super().outline(checkpoint, config)
        return _facts(checkpoint, config, torsos.stored_size(checkpoint.arrays, (f"{SCOPE}/",)))

    def evaluate(self, trial: Trial) -> dict[str, Any]:
        threads = 0 if self.config.display else self.config.env_threads
        return evaluation.summarise(play_on_threads(self.play, trial, threads), self.config.env_name)

    def serving(self) -> PredictSignature:
        return PredictSignature(
            lambda params, states: {"q": self._network(params, states)}, {"states": self._states}, self._weights
        )

    def acting(self) -> ActSignature:
        """The policy's state is its recent frames. When it is not greedy, it draws from the softmax of Q."""
        config = self.config
        if not is_up_to_date(config, self.checkpoint.settings):
            with environment.make_environment(config, training=False) as env:
                config = with_preprocessing(config, env)
        preprocessing = Preprocessing.from_settings(config)

        def policy(q_values: Any, raw: list[Any], inputs: Params, choose: Any) -> tuple[Any, list[Any]]:
            images, numbers, stack = preprocess(preprocessing, raw, inputs.get(STATE))
            return choose(q_values(numbers if images is None else ops.cast(images, np.uint8))), stack

        assert config.num_actions is not None
        distribution = one_choice(config.num_actions, config.first_action)
        size = state_size(preprocessing, config.state_shape)
        left_out = not_included(preprocessing.parts, config.action_repeat)
        network, parts = self._network, preprocessing.parts
        return self.as_trained(ActSignature(network, network, policy, distribution, parts, size, left_out=left_out))

    def play(self, trial: Trial) -> Iterator[tuple[float, int, bool, float]]:
        """Plays whole games, in which a lost life neither costs nor ends anything. See `evaluation.play_episodes`."""
        config, rng = self.config, np.random.default_rng(trial.seed)
        q_values = Compiler(self._network, config.kernels, rng).predictor(self._network, lambda: self._weights)

        def policy(seen: PolicyInput) -> Decision:
            return Decision(epsilon_greedy(q_values(seen.observations), config.play_exploration, rng, seen.masks))

        render_mode = "rgb_array" if trial.record else "human" if config.display else None
        env = environment.make_environment(config, training=False, render_mode=render_mode)
        if (seen := environment.fit_to_environment(config, env)).state_shape != config.state_shape:
            env.close()
            raise UserError(
                f"the network sees {config.planes} frame(s) of shape {list(config.frame_shape)} a step, but "
                f"{config.env_name} gives {seen.planes} of {list(seen.frame_shape)}"
            )
        make = functools.partial(environment.make_environment, config, training=False)
        trial = dataclasses.replace(trial, seed=int(rng.integers(2**31)))
        return evaluation.play_episodes(env, policy, trial, config.n_step, self.statistics, make=make)


def _facts(checkpoint: Checkpoint, config: AsyncQConfig, parameters: int) -> dict[str, Any]:
    return {
        "env_name": config.env_name,
        "algorithm": config.algorithm,
        "head": "dueling" if config.dueling else "plain",
        "actions": config.num_actions,
        "state_shape": list(config.state_shape),
        "parameters": parameters,
        "step": global_step(checkpoint),
    }


def _output_layer(arrays: Arrays) -> str | None:
    """The name of the matrix that has a column per action, if these are this system's weights."""
    return next((name for layer in ("q", "adv_out") if (name := f"{SCOPE}/{layer}/Matrix") in arrays), None)


def global_step(checkpoint: Checkpoint) -> int:
    """The step that the checkpoint was saved at."""
    return checkpoint.step if checkpoint.command else int(checkpoint.arrays.get(STEP, 0))
