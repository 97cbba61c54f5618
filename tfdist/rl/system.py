"""The base classes of the trainers, which connect a system to its workers, its model and a user's environment."""

import functools
import posixpath
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.console import log, muted
from tfdist.envs.wrappers import normalisation
from tfdist.errors import UserError
from tfdist.nn import seeding
from tfdist.nn.layout import Arrays
from tfdist.nn.network import Layer, with_substitutes
from tfdist.rl import episodes, evaluation, schedules
from tfdist.rl.model import MASK_SIZES, Model, Trial
from tfdist.settings import Sources
from tfdist.training.session import Session
from tfdist.training.system import C, Report, System


class AsynchronousSystem(System[C]):
    """Keeps every worker running its method `learn`, which may train all groups, and reports the episodes.

    That method returns a dictionary of the environment `steps` that it took, the `episodes` that ended, and `scalars`.
    """

    def __init__(self, config: C) -> None:
        super().__init__(config)
        self._group_names = [group.name for group in self.groups(config)]

    def step(self, session: Session) -> Report:
        result = session.stream(lambda: session.submit("learn", trains=self._group_names))
        scalars = result["scalars"] | episodes.record(session.state, result["episodes"])
        return Report(result["steps"], result["steps"], scalars, episodes.progress(session.state))


class ModelSystem(System[C]):
    """A system whose checkpoints a `Model` plays, which gives it evaluations and a graph for TensorBoard.

    Attributes:
        model_class: That model.
    """

    model_class: ClassVar[type[Model[Any]]]
    state_types: ClassVar[dict[str, Any]] = {"episodes": int, "recent_returns": list[float]}

    @classmethod
    def evaluate(
        cls, checkpoint: Checkpoint, episodes: int, record: Callable[[np.ndarray], None] | None = None
    ) -> dict[str, float]:
        seed = (checkpoint.settings["seed"] + evaluation.SEED_OFFSET) % 2**32
        model = cls._model(checkpoint).for_evaluation()
        return evaluation.as_scalars(model.evaluate(Trial(episodes, seed, record=record)))

    def check_start(self, start: Checkpoint) -> None:
        """Plays one step under `--eval_env_kwargs`, so that a misfit shows now and not at the first evaluation."""
        if not (text := getattr(self.config, "eval_env_kwargs", "")):
            return
        model = self._model(start.replace(command=self.name, settings=self.config.as_dict())).for_evaluation()
        try:
            with muted(), seeding.preserved():
                model.evaluate(Trial(episodes=1, max_steps=1))
        except UserError as error:
            raise UserError(f"--eval_env_kwargs={text} does not suit this run: {error}") from None

    @classmethod
    def graph(cls, checkpoint: Checkpoint) -> tf.Graph:
        serving, placeholder = cls._model(checkpoint).serving(), tf.compat.v1.placeholder

        def draw() -> None:
            weights = {name: placeholder(array.dtype, array.shape, name) for name, array in serving.weights.items()}
            inputs = {name: placeholder(spec.dtype, spec.shape, name) for name, spec in serving.inputs.items()}
            for name, output in serving.function(weights, **inputs).items():
                tf.identity(output, name)

        # It is traced by `tf.function` because in a plain `tf.Graph`, `==` on tensors compares identities as in TF1.
        return tf.function(with_substitutes(_InScopes(), draw), autograph=False).get_concrete_function().graph

    def evaluation_command(self, run_dir: str) -> str:
        return f"tfdist evaluate {run_dir}"

    @classmethod
    def _model(cls, checkpoint: Checkpoint) -> Model[Any]:
        trusting = Sources(cls.model_class.config_class, {"trust_code": True})  # The checkpoint is this run's own.
        return cls.model_class.load(checkpoint, trusting)


class GymnasiumSystem(ModelSystem[C]):
    """A system that plays a user's environment, and saves its workers' findings with the run.

    Findings are what only playing reveals and a trained policy needs: the sizes of masks, and the statistics of
    normalising wrappers. The chief sends `statistics` with each unit of work, and gives its findings to `take_in`.

    Attributes:
        statistics: Those of the normalising wrappers. They are among a checkpoint's arrays, since like weights they may
            be large, and go along into a run that starts from it.
    """

    def __init__(self, config: C) -> None:
        super().__init__(config)
        self.statistics: normalisation.Statistics = {}

    def scheduled(self, step: int) -> dict[str, float]:
        """Only the chief calls the functions. Send their values with each unit of work."""
        remaining = max(0.0, 1 - step / max(self.last_step or 0, 1))
        return {name: function(remaining) for name, function in self._schedules.items()}

    @functools.cached_property
    def _schedules(self) -> dict[str, Callable[[float], float]]:
        return {name: schedules.find(name, function) for name, function in schedules.named_in(self.config).items()}

    def check_start(self, start: Checkpoint) -> None:
        super().check_start(start)
        for name, value in self.scheduled(start.step).items():
            log.info(f"{name} follows the function {schedules.named_in(self.config)[name]}, from {value:.3g}.")

    def take_in(self, session: Session, findings: Mapping[str, Any]) -> None:
        """Adds one worker's findings to the run's."""
        self.statistics = normalisation.pooled(self.statistics, findings["statistics"])
        if any(sizes := sorted({*session.state.get(MASK_SIZES, ()), *findings["mask_sizes"]})):
            session.state[MASK_SIZES] = sizes

    def restore(self, checkpoint: Checkpoint, resuming: bool) -> Checkpoint:
        self.statistics = normalisation.from_arrays(checkpoint.arrays)
        return super().restore(checkpoint, resuming)

    def checkpoint_arrays(self, session: Session, arrays: Arrays) -> Arrays:
        return {**super().checkpoint_arrays(session, arrays), **normalisation.as_arrays(self.statistics)}


class _InScopes(dict[Layer, Callable[..., Any]]):
    """Puts every layer's ops beside its weights, so that TensorBoard draws one box for it."""

    def get(self, layer: Layer, forward: Any = None) -> Any:
        def in_scope(*arguments: Any, **options: Any) -> Any:
            scope = posixpath.commonpath(list(layer.weights) or [""])
            with tf.name_scope(f"{scope}/" if scope else type(layer).__name__):
                return forward(*arguments, **options)

        return in_scope
