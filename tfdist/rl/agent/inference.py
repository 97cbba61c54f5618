"""A checkpoint of a trainer for any Gymnasium environment."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.envs.factory import closing_on_error
from tfdist.envs.preprocessing.steps import Preprocessing
from tfdist.errors import UserError
from tfdist.nn.compiler import Compiler
from tfdist.nn.layout import Params
from tfdist.rl import episodes, evaluation, torsos
from tfdist.rl.agent import environment, moments
from tfdist.rl.agent.config import GymnasiumConfig
from tfdist.rl.agent.environment import IMAGES, NUMBERS
from tfdist.rl.agent.network import BACKGROUND, STATES, AgentNetwork
from tfdist.rl.distributions import restrict
from tfdist.rl.environments.threads import play_on_threads
from tfdist.rl.model import STATE, ActSignature, Model, PredictSignature, Trial, not_included
from tfdist.rl.preprocessing import preprocess, state_size
from tfdist.rl.trajectory import Decision, PolicyInput

# What the weights' names begin with, in a network that has a torso.
_SCOPES = (BACKGROUND, "torso/", "lstm/", "policy/", "value/", "q/", "critic0/", "critic1/")


class AgentModel(Model[Any]):
    """The policy with its stored moments.

    A subclass gives `system`, `network_class`, and a `config_class` with the flag `greedy`.
    """

    network_class: ClassVar[type[AgentNetwork]]

    def __init__(self, checkpoint: Checkpoint, config: GymnasiumConfig) -> None:
        super().__init__(checkpoint, config.continuing(checkpoint.settings))
        self._network = self.network_class(config)
        self._memory = self._network.inputs[STATES].shape[0] if STATES in self._network.inputs else 0
        self._weights = checkpoint.take(self._network.blank_weights() | moments.initial(config))
        # What `predict` calls the network's inputs.
        names = {"obs": IMAGES, "numbers": NUMBERS} if config.images else {"obs": NUMBERS}
        self._names = {ours: name for ours, name in (names | {"state": STATES}).items() if name in self._network.inputs}

    def predict(
        self, obs: npt.ArrayLike, numbers: npt.ArrayLike | None = None, state: npt.ArrayLike | None = None
    ) -> dict[str, np.ndarray]:
        """Runs the network, without a mask, on a batch that has been prepared for it.

        Args:
            obs: Images or vectors.
            numbers: The vectors that go beside images, if the environment has both.
            state: With an LSTM, the last `next_state`. None starts an episode in every row.

        Returns:
            The best `actions`. An actor-critic adds the `values` [N], with `probs` if discrete and `mean` and `std` if
            not. DQN adds `q`, and SAC the `mean` and `std` from before its tanh.
        """
        given = {"obs": obs, "numbers": numbers, "state": state}
        inputs: dict[str, np.ndarray] = {}
        for name, spec in self.serving().inputs.items():
            rows = len(inputs["obs"]) if inputs else None
            if name == "state" and state is None:
                given[name] = np.zeros((rows or 0, *spec.shape[1:]))
            array = np.asarray(given[name])
            if not tf.TensorShape([rows, *spec.shape[1:]]).is_compatible_with(array.shape):
                got = "nothing" if given[name] is None else [*array.shape]
                raise UserError(f"this network needs {name} of shape {[rows or 'N', *spec.shape[1:]]}, and got {got}")
            if spec.dtype == tf.uint8 and not np.issubdtype(array.dtype, np.integer):
                raise UserError(f"this network needs pixels from 0 to 255 as uint8, and got {array.dtype}")
            inputs[name] = array.astype(spec.dtype.as_numpy_dtype)
        return self._run(**inputs)

    def describe(self) -> dict[str, Any]:
        return _facts(self.checkpoint, self.config, self._network.size)

    @classmethod
    def outline(cls, checkpoint: Checkpoint, config: GymnasiumConfig) -> dict[str, Any]:
        if not config.network:
            return super().outline(checkpoint, config)
        return _facts(checkpoint, config, torsos.stored_size(checkpoint.arrays, _SCOPES))

    def evaluate(self, trial: Trial) -> dict[str, Any]:
        return evaluation.summarise(play_on_threads(self._play, trial, self.config.env_threads), self.config.env_name)

    def _play(self, trial: Trial) -> Iterator[tuple[float, int, bool, float]]:
        config = self.config
        with closing_on_error(environment.make_environment(config, "rgb_array" if trial.record else None)) as env:
            config = environment.with_spaces(config, env)
            environment.require_fit(config, GymnasiumConfig.from_dict(self.checkpoint.settings))
        network = self._network
        compiler = Compiler(network, config.kernels, np.random.default_rng([trial.seed, 2]))
        predictor = compiler.predictor(network.policy_step, lambda: self._weights)
        rng = None if config.greedy else np.random.default_rng([trial.seed, 1])  # Apart from the environment's.

        def policy(seen: PolicyInput) -> Decision:
            inputs = environment.as_inputs(seen.observations, config).values()
            heads, state = (predictor(*inputs), None) if seen.state is None else predictor(*inputs, seen.state)
            actions = network.distribution.choose(restrict(heads, seen.masks), rng)
            return Decision(network.distribution.for_env(actions), {}, state)

        limit, env = evaluation.step_limit(env), environment.for_network(env, config)
        make = functools.partial(environment.make_for_network, config)
        return evaluation.play_episodes(env, policy, trial, limit, self.statistics, self._memory, make)

    def serving(self) -> PredictSignature:
        types = {ours: self._network.inputs[name] for ours, name in self._names.items()}
        specs = {name: tf.TensorSpec([None, *dtype.shape], dtype.base) for name, dtype in types.items()}
        return PredictSignature(self._serve, specs, self._weights)

    def acting(self) -> ActSignature:
        config = self.config
        if config.preprocessing is None:
            with environment.make_environment(config) as env:
                config = environment.with_spaces(config, env)
        preprocessing, network = Preprocessing.from_settings(config), self._network
        policy = ActSignature(
            network,
            network.policy_step,
            functools.partial(self._act, preprocessing),
            network.distribution,
            preprocessing.parts,
            state_size=state_size(preprocessing, config.observation_shape) + self._memory,
            mask_sizes=[network.distribution.width] if config.masked else [],
            left_out=not_included(preprocessing.parts),
        )
        return self.as_trained(policy)

    def _serve(self, params: Params, **given: tf.Tensor) -> Params:
        return self._network.serve(params, {self._names[name]: x for name, x in given.items()})

    def _act(
        self,
        preprocessing: Preprocessing,
        step: Callable[..., Any],
        raw: list[Any],
        given: Params,
        choose: Callable[[Any], Any],
    ) -> tuple[Any, list[Any]]:
        images, numbers, stack = preprocess(preprocessing, raw, given.get(STATE))
        inputs = [x for x in (images, numbers) if x is not None]
        if not self._memory:
            return choose(step(*inputs)), stack
        head, memory = step(*inputs, given[STATE][:, -self._memory :])
        return choose(head), [*stack, memory]


def _facts(checkpoint: Checkpoint, config: GymnasiumConfig, parameters: int) -> dict[str, Any]:
    facts = {"env_name": config.env_name, **environment.describe_spaces(config)}
    facts |= {name: value for name in ("network", "lstm_size", "masked") if (value := getattr(config, name, None))}
    return facts | {"parameters": parameters} | episodes.progress(checkpoint.state)
