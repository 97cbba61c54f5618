"""What changes as training goes on. `step` counts from the start of the phase."""

import math

from tfdist.dl2.config import LearningSettings

_LEAST_ANNEALED_ENTROPY_WEIGHT = 0.1


def learning_rates(settings: LearningSettings, mode: str, step: int) -> tuple[float, float]:
    """The rates of the policy and of the critic."""
    halvings = 0 if settings.fix_learning_rate else sum(step >= mark for mark in settings.adjust_lr_steps)
    rate = settings.learning_rate / 2**halvings
    return 0.0 if mode == "RL" and step < settings.step_train_critic_net else rate, rate


def rates_at(settings: LearningSettings, global_step: int) -> tuple[float, float]:
    """`learning_rates`, from the settings of the whole run."""
    mode = settings.mode_after(global_step)
    return learning_rates(settings.phase(mode), mode, global_step - settings.phase_start(mode))


def entropy_weight(settings: LearningSettings, step: int) -> float:
    """The weight of the entropy bonus."""
    if settings.fix_entropy_weight:
        return settings.entropy_weight
    return max(settings.max_entropy_weight * _annealed(settings, step), _LEAST_ANNEALED_ENTROPY_WEIGHT)


def epsilon(settings: LearningSettings, step: int, agent: int = 0) -> float:
    """How often an agent takes a random action."""
    return _annealed(settings, step) * (1 + agent / settings.num_agents if settings.varying_epsilon else 1)


def _annealed(settings: LearningSettings, step: int) -> float:
    """2 / (1 + exp(step / temperature)), in a form that cannot overflow."""
    return 1 - math.tanh(step / settings.annealing_temperature / 2)


def num_models(settings: LearningSettings, step: int) -> int:
    """The kinds of job in new training traces."""
    return 4 + 2 * min(step // 1000, 2) if settings.changing_job_types else 8
