"""Settings that are functions of a run's progress, as Stable-Baselines3's are.

The setting `learning_rate` stays a number, and the flag `learning_rate_schedule` names the function that replaces it.
Like a user's network, the function is stored only by its name.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from tfdist.envs.user_code import live
from tfdist.envs.user_code.imports import UntrustedError, find_callable
from tfdist.errors import UserError
from tfdist.settings import Settings, flag
from tfdist.settings.stored_code import SCHEDULES


def schedule_flag(what: str) -> Any:
    """Declares one of the flags of `SCHEDULES`."""
    return flag(
        "", f"A function, as module:name, from the progress remaining (1 at the start, 0 at the end) to {what}."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleSettings(Settings):
    """Mixed into a trainer's settings, which may declare the other flags of `SCHEDULES` too."""

    learning_rate_schedule: str = schedule_flag("the learning rate, in place of the built-in decay")

    @classmethod
    def outdated(cls, stored: Mapping[str, Any], changed: Mapping[str, Any]) -> set[str]:
        """A new number replaces the function."""
        return super().outdated(stored, changed) | {SCHEDULES[name] for name in SCHEDULES.keys() & changed}


def named_in(config: Settings) -> dict[str, str]:
    """The name of the function of each setting that has one."""
    return {name: value for name, flag in SCHEDULES.items() if (value := getattr(config, flag, ""))}


def find(name: str, function_name: str) -> Callable[[float], float]:
    """A setting's function, wrapped so that it refuses what cannot be that setting's value."""
    flag = SCHEDULES[name]
    try:
        function = find_callable(flag, function_name)
    except UntrustedError:
        raise
    except UserError as error:
        if not function_name.startswith(f"{live.MAIN}:"):
            raise UserError(f"{error} To go on without it, give an empty --{flag}=") from None
        raise UserError(
            f"this run's {name} was a function of the program that trained it, and a checkpoint holds no code. Pass it "
            f"to tfdist.learn as {name} again, or name it by --{flag}=module:name. An empty --{flag}= drops it."
        ) from None
    if any(base.__name__ == "LearningRateSchedule" for base in type(function).__mro__):
        raise UserError(
            f"a Keras schedule takes a step. Write {name}=lambda remaining: schedule((1 - remaining) * STEPS)"
        )

    def checked(remaining: float) -> float:
        try:
            value = float(function(remaining))
        except (TypeError, ValueError) as error:
            raise UserError(f"the function for {name} must take one number and return one: {error}") from error
        if not 0 <= value < math.inf:
            raise UserError(f"the function for {name} gave {value} at {remaining:.3g} remaining: it must be 0 or more")
        return value

    return checked
