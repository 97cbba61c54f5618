"""The defaults that follow from the algorithm and the budget, and warnings about schedules that outlast the run."""

from typing import Any

from tfdist.async_q.config import AsyncQConfig
from tfdist.console import log

_OF_ALGORITHM: dict[str, dict[str, Any]] = {
    "pqn": {"optimizer": "adam", "learning_rate": 5e-4, "clip_norm": 10.0, "minibatch_size": 64, "epochs": 2},
}
_ROLLOUT_STEPS = {"n_step_q": 5, "pqn": 32}
_EXPLORING_SHARE = 5  # Exploration falls over at most the first fifth of a budget.
_TARGET_COPIES = 200
_MOST_ACTORS = 64
_LARGEST_RATE = 0.004
_OF_RMSPROP = {"learning_rate", "decay", "epsilon", "momentum"}  # Whoever set one of these meant it for RMSProp.


def with_recipe(config: AsyncQConfig, *, follow_budget: bool = True) -> AsyncQConfig:
    """Replaces the original's defaults where they do not suit. Given and stored settings stay."""
    config = config.with_defaults(**_OF_ALGORITHM.get(config.algorithm, {}))
    if config.algorithm == "pqn":  # Its rollout is long enough to pay for an exchange.
        config = config.with_defaults(exchange_period=1, ep_end=None if "ep_end_choices" in config.given else 0.01)
    if "train_frequency" not in config.given and config.train_frequency == AsyncQConfig.train_frequency:
        config = config.with_defaults(rollout_steps=_ROLLOUT_STEPS.get(config.algorithm))
    is_short = follow_budget and config.max_step < _EXPLORING_SHARE * AsyncQConfig.ep_end_t
    if is_short and not _OF_RMSPROP & (config.given | config.inherited):
        config = config.with_defaults(optimizer="adam")  # RMSProp's first thousand steps are tiny.
    if config.optimizer == "adam":
        config = config.with_defaults(decay=0.999, epsilon=1e-8)
    if not is_short:
        return config
    if config.optimizer == "adam" and not config.images:
        # Adam moves a weight by about the learning rate in an update. With few updates at the usual rate, the values
        # would never grow to the size of the rewards, and the first weights would decide which action looks best.
        updates = max(1, config.max_step // config.rollout_size * config.updates_per_rollout)
        config = config.with_defaults(learning_rate=max(config.learning_rate, min(1 / updates, _LARGEST_RATE)))
    # The original's epsilon makes RMSProp's steps tiny. A small one needs weights that are scaled to their layers.
    return config.with_defaults(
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
