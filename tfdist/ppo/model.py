"""A Thought-SC2 checkpoint of any generation, from either trainer."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.envs.thought_game.games import Games
from tfdist.errors import UserError
from tfdist.model import Model, Serving, Trial
from tfdist.nn.layout import Params
from tfdist.ppo import architecture, network, playing
from tfdist.ppo.config import ModelConfig

_DEFAULT_GAMES = 1000
_GAMES_AT_ONCE = 2000


class ThoughtModel(Model[ModelConfig]):
    """The policy network, in playing mode."""

    system = "ppo"
    config_class = ModelConfig

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        modern = architecture.modernise(checkpoint)
        super().__init__(checkpoint, architecture.match(config, modern))
        self._weights = modern.take(architecture.initial_weights(self.config))
        self._specs = network.input_specs(self.config)
        params = {name: tf.constant(array) for name, array in self._weights.items()}
        self._predict = tf.function(lambda inputs: self._serve(params, **inputs), [self._specs], autograph=False)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return architecture.is_thought_checkpoint(checkpoint)

    def predict(
        self, obs: npt.ArrayLike, obs_add: npt.ArrayLike | None = None, obs_map: npt.ArrayLike | None = None
    ) -> dict[str, np.ndarray]:
        """`probs` [N, actions] and `values` [N] for raw inputs. Those that the network lacks are ignored."""
        given, inputs = {"obs": obs, "obs_add": obs_add, "obs_map": obs_map}, {}
        for name, spec in self._specs.items():
            if given[name] is None or not spec.shape.is_compatible_with(shape := np.shape(given[name])):
                got = "nothing" if given[name] is None else list(shape)
                raise UserError(f"this network needs {name} of shape {['N', *spec.shape[1:]]}, and got {got}")
            inputs[name] = np.asarray(given[name], np.float32)
        return {name: value.numpy() for name, value in self._predict(inputs).items()}

    def describe(self) -> dict[str, Any]:
        arrays = self.checkpoint.arrays
        family = "main" if "global_step" in arrays else "add_bn"
        if any("/tech_output/" in name for name in arrays):
            family = "2019"
        names = ("use_sep_net", "use_bn", "ob_space_add", "act_space_add", "add_image")
        facts = {"family": self.checkpoint.settings.get("network", family)}
        facts |= {name: getattr(self.config, name) for name in names}
        facts["parameters"] = sum(array.size for array in self._weights.values())
        return facts | {
            key: self.checkpoint.state[key] for key in ("games", "difficulty") if key in self.checkpoint.state
        }

    def evaluate(self, trial: Trial) -> dict[str, Any]:
        config = self.config
        if trial.record:
            raise UserError("--video: the thought game has no pictures")
        if config.ob_space_add or config.act_space_add or trial.env_name:
            raise UserError("only the thought game can be played")
        difficulty = trial.difficulty or self.checkpoint.state.get("difficulty", config.initial_diff)
        limit = trial.max_steps + 1 if trial.max_steps else config.max_agent_steps
        episodes, rng = trial.episodes or _DEFAULT_GAMES, np.random.default_rng(trial.seed)
        batches = []
        for first in range(0, episodes, _GAMES_AT_ONCE):
            games = Games(count := min(_GAMES_AT_ONCE, episodes - first), difficulty, config.max_distance, limit)
            playing.play(games, self._policy, functools.partial(rng.random, count))
            batches.append((games.results, games.lengths))
        results, lengths = np.concatenate(batches, axis=1)
        return {
            "episodes": episodes,
            "difficulty": difficulty,
            "mean_return": results.mean(),
            "win_rate": (results > 0).mean(),
            "loss_rate": (results < 0).mean(),
            "mean_length": lengths.mean(),
        }

    def serving(self) -> Serving:
        return Serving(self._serve, self._specs, self._weights)

    def _serve(self, params: Params, **inputs: tf.Tensor) -> Params:
        outputs = network.forward(params, inputs, self.config)
        return {"probs": outputs.probs, "values": outputs.values}

    def _policy(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = self.predict(obs)
        return outputs["probs"], outputs["values"]
