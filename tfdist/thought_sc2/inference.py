"""A Thought-SC2 checkpoint of any generation, from either trainer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.console import log
from tfdist.envs.factory import find_spec
from tfdist.envs.preprocessing.parts import Part
from tfdist.envs.starcraft.settings import STAND_IN, STARCRAFT
from tfdist.envs.thought_game.games import Games
from tfdist.envs.wrappers.normalisation import Normalisers
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays, Params
from tfdist.rl import evaluation
from tfdist.rl.model import ActSignature, Model, PredictSignature, Trial, one_choice
from tfdist.settings import Sources
from tfdist.thought_sc2 import legacy, network
from tfdist.thought_sc2.config import ThoughtGameConfig
from tfdist.thought_sc2.rollouts import Played, Series, play_batch
from tfdist.thought_sc2.source_game import arenas
from tfdist.thought_sc2.source_game.config import SourceGameConfig, ThoughtModelConfig

_DEFAULT_GAMES = 1000
_GAMES_AT_ONCE = 2000
# These two hold for a network with images, and for an environment that plays one game at a time.
_DEFAULT_SLOW_GAMES = 10
_SLOW_GAMES_AT_ONCE = 20


class ThoughtModel(Model[ThoughtModelConfig]):
    """A checkpoint's policy and value network, with batch norm's moving statistics."""

    system = "thought_sc2"
    config_class = ThoughtModelConfig

    def __init__(self, checkpoint: Checkpoint, config: ThoughtModelConfig) -> None:
        super().__init__(checkpoint, config)
        self._weights = legacy.modernise(checkpoint).take(network.initial_weights(self.config))
        self._network = network.make_network(self.config)

    @classmethod
    def derive(
        cls, config: ThoughtModelConfig, checkpoint: Checkpoint, sources: Sources[ThoughtModelConfig]
    ) -> ThoughtModelConfig:
        config = legacy.match(config, checkpoint, sources)
        config = sources.fill(config, when="max_agent_steps", other_game_steps=config.max_agent_steps)
        # Only source_game stores where it trained. Any other checkpoint gets the simplest game that fits it.
        is_extended = config.ob_space_add or config.act_space_add
        return sources.fill(config, env_name=STAND_IN if is_extended else arenas.THOUGHT_GAME)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return legacy.is_thought_checkpoint(checkpoint)

    def predict(
        self, obs: npt.ArrayLike, obs_add: npt.ArrayLike | None = None, obs_map: npt.ArrayLike | None = None
    ) -> dict[str, np.ndarray]:
        """`probs` [N, actions] and `values` [N] for raw inputs. Those that the network lacks are ignored."""
        given, inputs = {"obs": obs, "obs_add": obs_add, "obs_map": obs_map}, {}
        for name, spec in self._network.inputs.items():
            inputs[name] = np.asarray(given[name], np.float32)
            if not spec.shape.is_compatible_with(inputs[name].shape):
                got = "nothing" if given[name] is None else list(inputs[name].shape)
                raise UserError(f"this network needs {name} of shape {['N', *spec.shape[1:]]}, and got {got}")
        if len(set(map(len, inputs.values()))) > 1:
            raise UserError(f"the inputs differ in length: {', '.join(f'{k} {len(x)}' for k, x in inputs.items())}")
        return self._run(**inputs)

    def describe(self) -> dict[str, Any]:
        names = ("use_sep_net", "use_bn", "base_inputs", "base_actions", "ob_space_add", "act_space_add", "add_image")
        facts: dict[str, Any] = {"family": legacy.family(self.checkpoint)}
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
        config = self.config
        is_extended = config.ob_space_add or config.act_space_add
        if find_spec(config.env_name).id == arenas.THOUGHT_GAME and not (is_extended or config.alters_env):
            return self._play_thought_game(trial)
        return self._play_source_game(trial, config.env_name)

    def serving(self) -> PredictSignature:
        def serve(params: Params, **inputs: tf.Tensor) -> Params:
            probs, values = self._network(params, inputs)
            return {"probs": probs, "values": values}

        return PredictSignature(serve, self._network.inputs, self._weights)

    def acting(self) -> ActSignature:
        """An observation is the thought game's vector, or a dictionary with the inputs of an extended network."""
        specs = self._network.inputs
        parts = [
            Part((name,) if len(specs) > 1 else (), tuple(spec.shape[1:]), "float32") for name, spec in specs.items()
        ]

        def logits(params: Params, *inputs: Any) -> Any:
            return self._network.logits(params, dict(zip(specs, inputs, strict=True)))

        def policy(step: Any, raw: list[Any], _: Params, choose: Any) -> tuple[Any, list[Any]]:
            return choose(step(*raw)), []

        distribution = one_choice(self.config.base_actions + self.config.act_space_add)
        return self.as_trained(ActSignature(self._network, logits, policy, distribution, parts))

    def _step_limit(self, command: str, default: int) -> int:
        """A stored `max_agent_steps` holds in its own trainer's game, and a given one in both."""
        config = self.config
        return config.max_agent_steps if self.checkpoint.command == command else config.other_game_steps or default

    def _play_thought_game(self, trial: Trial) -> dict[str, Any]:
        self.config.require_protoss(arenas.THOUGHT_GAME)
        level = trial.difficulty or self.checkpoint.state.get("difficulty", self.config.initial_diff)
        limit = self._step_limit("thought_game", ThoughtGameConfig.max_agent_steps)
        if trial.max_steps:
            limit = trial.max_steps + 1
        play = functools.partial(play_batch, lambda count, _: Games(count, level, self.config.max_distance, limit))
        return self._results(play, trial, True, arenas.THOUGHT_GAME, difficulty=level)

    def _play_source_game(self, trial: Trial, env_name: str) -> dict[str, Any]:
        env_id = find_spec(env_name).id
        has_levels = env_id in (STARCRAFT, STAND_IN)
        if trial.difficulty and not has_levels:
            raise UserError(f"--difficulty does not reach {env_name}; choose its level with --env_kwargs")
        quick = env_id == STAND_IN and not self.config.add_image
        config = self.config.replace(
            difficulty=str(trial.difficulty or self.config.difficulty),
            max_agent_steps=self._step_limit("source_game", SourceGameConfig.max_agent_steps),
            num_for_update=trial.episodes or _DEFAULT_SLOW_GAMES,
        )
        normalisers = Normalisers(learning=False)
        with contextlib.closing(arenas.open_arena(config, normalisers, trial.max_steps)) as arena:
            normalisers.load(self.statistics)
            log.info(arenas.describe_reading(config))
            level = {"difficulty": config.level} if has_levels else {}
            return self._results(arena.play, trial, quick, env_name, **level)

    def _results(
        self, play: Callable[..., list[Played]], trial: Trial, quick: bool, env_name: str, **level: int
    ) -> dict[str, Any]:
        """Plays the trial's games in batches, and sums them up. A draw at the game's own limit is not a cut-off."""
        total = trial.episodes or (_DEFAULT_GAMES if quick else _DEFAULT_SLOW_GAMES)
        size = _GAMES_AT_ONCE if quick else _SLOW_GAMES_AT_ONCE
        outcomes = []
        for index, first in enumerate(range(0, total, size)):
            batches = play(self._policy, [Series(min(size, total - first), [trial.seed, index])])
            outcomes += [[*played.episodes.T, played.results] for played in batches]
        returns, lengths, results = np.concatenate(outcomes, axis=1)
        cut_off = (results == 0) & (lengths == trial.max_steps)
        rates = {"win_rate": (results > 0).mean(), "loss_rate": (results < 0).mean()}
        return evaluation.summarise(np.column_stack([returns, lengths, cut_off]), env_name, **level, **rates)

    def _policy(self, inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        outputs = self.predict(**inputs)
        return outputs["probs"], outputs["values"]
