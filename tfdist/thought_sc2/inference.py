"""A Thought-SC2 checkpoint of any generation, from either trainer."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.console import say
from tfdist.envs.making import find_spec
from tfdist.envs.starcraft.settings import STAND_IN, STARCRAFT
from tfdist.envs.thought_game.games import Games
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays, Params
from tfdist.rl import evaluation
from tfdist.rl.model import Model, Serving, Trial
from tfdist.thought_sc2 import network, playing
from tfdist.thought_sc2.legacy import checkpoints
from tfdist.thought_sc2.source_game import arenas
from tfdist.thought_sc2.source_game.config import ModelConfig

_DEFAULT_GAMES = 1000
_GAMES_AT_ONCE = 2000
# With images, or a game at a time.
_DEFAULT_SLOW_GAMES = 10
_SLOW_GAMES_AT_ONCE = 20


class ThoughtModel(Model[ModelConfig]):
    """The policy network, in playing mode."""

    system = "ppo"
    config_class = ModelConfig

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        modern = checkpoints.modernise(checkpoint)
        super().__init__(checkpoint, checkpoints.match(config, modern).with_step_limits(checkpoint.command))
        # Only source_game stores where it trained. Any other checkpoint gets the simplest game that fits it.
        self.config = self.config.with_defaults(env_name=STAND_IN if self._is_extended else arenas.THOUGHT_GAME)
        self._weights = modern.take(network.initial_weights(self.config))
        self._specs = network.input_specs(self.config)
        self._network = network.ThoughtNetwork(self.config)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoints.is_thought_checkpoint(checkpoint)

    def predict(
        self, obs: npt.ArrayLike, obs_add: npt.ArrayLike | None = None, obs_map: npt.ArrayLike | None = None
    ) -> dict[str, np.ndarray]:
        """`probs` [N, actions] and `values` [N] for raw inputs. Those that the network lacks are ignored."""
        given, inputs = {"obs": obs, "obs_add": obs_add, "obs_map": obs_map}, {}
        for name, spec in self._specs.items():
            inputs[name] = np.asarray(given[name], np.float32)
            if not spec.shape.is_compatible_with(inputs[name].shape):
                got = "nothing" if given[name] is None else list(inputs[name].shape)
                raise UserError(f"this network needs {name} of shape {['N', *spec.shape[1:]]}, and got {got}")
        if len(set(map(len, inputs.values()))) > 1:
            raise UserError(f"the inputs differ in length: {', '.join(f'{k} {len(x)}' for k, x in inputs.items())}")
        return self._run(**inputs)

    def describe(self) -> dict[str, Any]:
        arrays = self.checkpoint.arrays
        family = "main" if "global_step" in arrays else "add_bn"
        if any("/tech_output/" in name for name in arrays):
            family = "2019"
        names = ("use_sep_net", "use_bn", "ob_space_add", "act_space_add", "add_image")
        facts = {"family": self.checkpoint.settings.get("network", family)}
        facts |= {name: getattr(self.config, name) for name in names}
        if self.config.ob_space_add:
            facts["weighted_sum_type"] = self.config.weighted_sum_type
        if self.checkpoint.command == "source_game":
            facts |= {"env_name": self.config.env_name, "difficulty": self.config.level}
        facts["parameters"] = self._network.size
        return facts | {
            key: self.checkpoint.state[key] for key in ("games", "difficulty") if key in self.checkpoint.state
        }

    def evaluate(self, trial: Trial) -> dict[str, Any]:
        if trial.record:
            raise UserError("--video: Thought-SC2's games have no images. For StarCraft II, use --save_replay.")
        env_name = trial.env_name or self.config.env_name
        if find_spec(env_name).id == arenas.THOUGHT_GAME and not (self._is_extended or self.config.alters_env):
            return self._play_thought_game(trial)
        return self._play_source_game(trial, env_name)

    def serving(self) -> Serving:
        return Serving(self._serve, self._specs, self._weights)

    def _serve(self, params: Params, **inputs: tf.Tensor) -> Params:
        probs, values = self._network(params, inputs)
        return {"probs": probs, "values": values}

    @property
    def _is_extended(self) -> bool:
        return bool(self.config.ob_space_add or self.config.act_space_add)

    def _play_thought_game(self, trial: Trial) -> dict[str, Any]:
        config = self.config
        difficulty = trial.difficulty or self.checkpoint.state.get("difficulty", config.initial_diff)
        limit = trial.max_steps + 1 if trial.max_steps else config.thought_game_steps
        rng, outcomes = np.random.default_rng(trial.seed), []
        for count in _batches(trial.episodes or _DEFAULT_GAMES, _GAMES_AT_ONCE):
            games = Games(count, difficulty, config.max_distance, limit)
            draw: Callable[[], Any] = functools.partial(rng.random, count)
            played = playing.play(games, lambda obs: self._policy({"obs": obs}), draw)
            outcomes.append([*played.episodes().T, played.results])
        return _summary(outcomes, trial, arenas.THOUGHT_GAME, difficulty=difficulty)

    def _play_source_game(self, trial: Trial, env_name: str) -> dict[str, Any]:
        env_id = find_spec(env_name).id
        has_levels = env_id in (STARCRAFT, STAND_IN)
        if trial.difficulty and not has_levels:
            raise UserError(f"--difficulty does not reach {env_name}; choose its level with --env_kwargs")
        quick = env_id == STAND_IN and not self.config.add_image
        episodes = trial.episodes or (_DEFAULT_GAMES if quick else _DEFAULT_SLOW_GAMES)
        keeps_arguments = env_name == self.config.env_name or "env_kwargs" not in self.config.inherited
        config = self.config.replace(
            env_name=env_name,
            env_kwargs=self.config.env_kwargs if keeps_arguments else "",
            difficulty=str(trial.difficulty or self.config.difficulty),
            max_agent_steps=self.config.source_game_steps,
            num_for_update=episodes,
        )
        outcomes = []
        with contextlib.closing(arenas.open_arena(config, trial.max_steps)) as arena:
            say(arena.reading)
            for index, count in enumerate(_batches(episodes, _GAMES_AT_ONCE if quick else _SLOW_GAMES_AT_ONCE)):
                (played,) = arena.play(self._policy, [arenas.Series(count, [trial.seed, index])])
                outcomes.append([*played.episodes().T, played.results])
        return _summary(outcomes, trial, env_name, **({"difficulty": config.level} if has_levels else {}))

    def _policy(self, inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        outputs = self._run(**inputs)
        return outputs["probs"], outputs["values"]


def _batches(total: int, size: int) -> list[int]:
    return [min(size, total - first) for first in range(0, total, size)]


def _summary(outcomes: Sequence[Any], trial: Trial, env_name: str, **setting: Any) -> dict[str, Any]:
    """From each batch's returns, lengths and results. A draw at the game's own time limit is not cut off."""
    returns, lengths, results = np.concatenate(outcomes, axis=1)
    cut_off = (results == 0) & (lengths == trial.max_steps)
    rates = {"win_rate": (results > 0).mean(), "loss_rate": (results < 0).mean()}
    return evaluation.summarise(np.column_stack([returns, lengths, cut_off]), env_name, **setting, **rates)
