"""The flags of every trainer that takes a Gymnasium environment."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from tfdist.envs.user_code import keywords, live
from tfdist.envs.user_code.imports import require_trust
from tfdist.errors import UserError
from tfdist.limits import MAX_ENV_THREADS
from tfdist.settings import Settings, flag, sticky

# The fields of an `envs.preprocessing.parts.Part`, against which a checkpoint's are checked.
StoredPart = tuple[tuple[Any, ...], tuple[int, ...], str, tuple[tuple[int, int], ...], tuple[Any, ...], tuple[int, ...]]
_KEYWORD_FLAGS = ("env_kwargs", "eval_env_kwargs")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvSettings(Settings):
    """Mixed into a system's settings, which declare `env_name` with their own default.

    Attributes:
        image_rule: The name of the rule that says which observations are images. Empty means the trainer's own.
        scale_integers: A user's torso gets integers scaled as the built-in layers do, and not as they are.
        keras_weight_order: A user's torso numbers its weights as Keras lists them, with the frozen ones last.
        observation_keys: The keys that lead to each part of an observation, in the order that the network reads them.
        observation_parts: The parts of an observation that the network reads.
        preprocessing: The steps that those go through: see `envs.preprocessing`. None if the run does not store them.
        first_action: The number that the environment gives to the first of its `Discrete` actions.
        for_gymnasium: The other flags that make `env_name` mean a Gymnasium environment, as `learn` and `evaluate` do.
    """

    for_gymnasium: ClassVar[Mapping[str, Any]] = {}

    env_kwargs: str = flag("", 'Arguments for the environment, as JSON: {"max_episode_steps": 200}.', sticky=True)
    eval_env_kwargs: str = flag(
        "", "Arguments for the environment of evaluations, as JSON. They are laid over --env_kwargs."
    )
    env_wrappers: tuple[str, ...] = flag(
        (), "Wrappers for the environment, as module:Name, innermost first. Each is called with it.", sticky=True
    )
    env_threads: int = flag(
        0,
        "For simulators that wait: each worker keeps this many steps in flight, on threads, and the policy serves "
        "whichever environments are ready. 0 steps them one after another.",
        minimum=0,
        maximum=MAX_ENV_THREADS,
    )
    vectorization_mode: str = flag(
        "sync",
        "How a worker steps its environments. sync: one after another. async: at once, each in a process of its own. "
        "vector_entry_point: as one batch, by the VectorEnv that the id has registered.",
        choices=("sync", "async", "vector_entry_point"),
        sticky=True,
    )
    atari_protocol: bool = flag(
        False,
        "Play an Atari game as published results do: no-op starts, each action held for 4 frames, the last two "
        "max-pooled into one grey frame, and the next two flags.",
        sticky=True,
    )
    clip_rewards: bool | None = flag(
        None, "Learn from the sign of each reward. Scores stay whole. The default is --atari_protocol.", sticky=True
    )
    episodic_life: bool | None = flag(
        None,
        "A lost life is an ending for learning, and the game goes on. The default is --atari_protocol.",
        sticky=True,
    )
    noop_max: int = flag(
        30, "With max-pooled Atari frames: the most frames without an action that start a game.", minimum=0, sticky=True
    )
    use_action_mask: bool = flag(
        True,
        'Choose only among the actions that a mask allows: info["action_mask"], action_masks(), or the '
        'observation\'s "action_mask".',
        sticky=True,
    )

    image_rule: str = sticky("")
    scale_integers: bool = sticky(False)
    keras_weight_order: bool = sticky(False)
    observation_keys: tuple[tuple[str, ...], ...] = sticky(())
    observation_parts: tuple[StoredPart, ...] = ()
    preprocessing: tuple[tuple[Any, ...], ...] | None = None
    first_action: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.env_arguments()
        self.env_arguments("eval_env_kwargs")

    @property
    def alters_env(self) -> bool:
        """Whether the environment is other than its id says, so that no shortcut may stand in for it."""
        return bool(self.env_kwargs or self.env_wrappers or self.atari_protocol or self.clip_rewards)

    @property
    def uses_vector_entry_point(self) -> bool:
        """Whether the id's `VectorEnv` is played, which for an Atari game has its own frames and no emulator to ask."""
        return self.vectorization_mode == "vector_entry_point"

    def env_arguments(self, name: str = "env_kwargs") -> dict[str, Any]:
        """`--env_kwargs`, or the other flag of that form, parsed."""
        try:
            return keywords.from_text(getattr(self, name) or "{}")
        except ValueError:
            raise UserError(
                f"--{name}={getattr(self, name)[:200]}: must be a JSON object, such as "
                f"""--{name}='{{"max_episode_steps": 200, "continuous": true}}'"""
            ) from None

    def for_evaluation(self) -> Self:
        """These settings, with `--eval_env_kwargs` laid over `--env_kwargs`. Both must be trusted."""
        if not self.eval_env_kwargs:
            return self
        for name in _KEYWORD_FLAGS:
            require_trust(name, getattr(self, name))
        merged = self.env_arguments() | self.env_arguments("eval_env_kwargs")
        return self.replace(env_kwargs=keywords.to_text(merged) if merged else "", eval_env_kwargs="")

    @classmethod
    def outdated(cls, stored: Mapping[str, Any], changed: Mapping[str, Any]) -> set[str]:
        """One environment's arguments mean nothing to another.

        But an environment that was stored as `__main__:name` can only be given again under a new name.
        """
        is_another = "env_name" in changed and not stored.get("env_name", "").startswith(f"{live.MAIN}:")
        return super().outdated(stored, changed) | set(_KEYWORD_FLAGS if is_another else ())
