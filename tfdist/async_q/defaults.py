"""The defaults that follow from the environment, the algorithm and the budget, and warnings about long schedules."""

from typing import Any

import gymnasium

from tfdist.async_q.config import AsyncQConfig
from tfdist.console import log
from tfdist.envs.games import atari
from tfdist.envs.preprocessing import steps
from tfdist.envs.preprocessing.steps import Preprocessing
from tfdist.envs.preprocessing.wrapper import preprocessing_of
from tfdist.settings import Sources

_OF_PQN: dict[str, Any] = {
    "optimizer": "adam",
    "learning_rate": 5e-4,
    "clip_norm": 10.0,
    "minibatch_size": 64,
    "epochs": 2,
    "exchange_period": 1,  # Its rollout is long enough to pay for an exchange.
}
_ROLLOUT_STEPS = {"n_step_q": 5, "pqn": 32}
_EXPLORING_SHARE = 5  # Exploration falls over at most the first fifth of a budget.
_TARGET_COPIES = 200
_MOST_ACTORS = 64
_LARGEST_RATE = 0.004
# Whoever set one of these meant it for RMSProp.
_OF_RMSPROP = {"learning_rate", "learning_rate_schedule", "decay", "epsilon", "momentum"}


def for_environment(
    config: AsyncQConfig, env: gymnasium.Env, sources: Sources[AsyncQConfig], *, is_new: bool
) -> AsyncQConfig:
    """Replaces those defaults of the original that only suit Atari. Trained weights keep the input that they know."""
    # Clipping lets one learning rate serve all Atari games. In any other task it would change which policy is best.
    if not env.has_wrapper_attr("ale") or config.clip_rewards is False:
        config = sources.fill(config, min_reward=None, max_reward=None)
    if not is_new:
        return config
    if config.atari_protocol or not atari.can_idle(env):
        config = sources.fill(config, random_start=0)
    if config.algorithm == "pqn":
        config = sources.fill(config, layer_norm=True, initializer="he")
    if not config.images:
        config = sources.fill(config, initializer="he")
    read, (*frame_steps, _) = preprocessing_of(env)
    if not read[0].image or read[0].image.frames:  # A vector needs no history, and a stack brings its own.
        config = sources.fill(config, history_length=1)
    return config.replace(**Preprocessing(read, [*frame_steps, steps.Stack(config.history_length)]).as_settings())


def with_recipe(config: AsyncQConfig, sources: Sources[AsyncQConfig], *, follow_budget: bool = True) -> AsyncQConfig:
    """Replaces the original's defaults where they do not suit the algorithm or the budget."""
    if config.algorithm == "pqn":
        config = sources.fill(config, **_OF_PQN)
        config = sources.fill(config, unless=["ep_end_choices"], ep_end=0.01)
    config = sources.fill(config, unless=["train_frequency"], rollout_steps=_ROLLOUT_STEPS.get(config.algorithm))
    is_short = follow_budget and config.max_step < _EXPLORING_SHARE * AsyncQConfig.ep_end_t
    if is_short:  # RMSProp's first thousand steps are tiny.
        config = sources.fill(config, unless=_OF_RMSPROP, optimizer="adam")
    if config.optimizer == "adam":
        config = sources.fill(config, decay=0.999, epsilon=1e-8)
    if not is_short:
        return config
    if config.optimizer == "adam" and not config.images:
        # Adam moves a weight by about the learning rate in an update. With few updates at the usual rate, the values
        # would never grow to the size of the rewards, and the first weights would decide which action looks best.
        updates = max(1, config.max_step // config.rollout_size * config.updates_per_rollout)
        config = sources.fill(config, learning_rate=max(config.learning_rate, min(1 / updates, _LARGEST_RATE)))
    # The original's epsilon makes RMSProp's steps tiny. A small one needs weights that are scaled to their layers.
    return sources.fill(
        config,
        ep_end_t=max(1, config.max_step // _EXPLORING_SHARE),
        target_q_update_step=max(1, min(config.max_step // _TARGET_COPIES, AsyncQConfig.target_q_update_step)),
        max_actors=None if config.num_actors else _MOST_ACTORS,
        epsilon=1e-8,
        initializer="he",
    )


def warn_of_long_schedules(config: AsyncQConfig) -> None:
    """Says so if exploration cannot end within the budget, or the target network would never be copied."""
    budget = config.max_step
    floors = config.ep_end_choices if config.ep_end is None else [config.ep_end]
    if 0 < budget < config.ep_end_t and config.ep_start > min(floors):
        log.warning(
            f"exploration falls over --ep_end_t={config.ep_end_t} steps, and the run ends at "
            f"--max_step={budget}, while actions are still random. Try --ep_end_t={max(1, budget // _EXPLORING_SHARE)}."
        )
    if 0 < budget <= config.target_q_update_step and config.has_target:
        log.warning(
            f"with --target_q_update_step={config.target_q_update_step}, the target network keeps its first "
            f"weights until --max_step={budget}. Try --target_q_update_step={max(1, budget // _TARGET_COPIES)}."
        )
