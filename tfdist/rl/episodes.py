"""The statistics of a run's episodes. They live in `session.state`, and so are saved with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

_RECENT = 100


def record(state: dict[str, Any], episodes: npt.ArrayLike, recent: Sequence[float] | None = None) -> dict[str, float]:
    """Counts the episodes that ended in one step of training, and gives their scalars by tag.

    Args:
        state: The session's.
        episodes: Rows of a score and a length.
        recent: What goes into the recent returns in place of their scores, where an original counts otherwise.
    """
    scores, lengths = np.asarray(episodes, np.float64).reshape(-1, 2).T
    state["episodes"] = state.get("episodes", 0) + len(scores)
    returns = [*state.get("recent_returns", []), *(scores.tolist() if recent is None else recent)]
    state["recent_returns"] = returns[-_RECENT:]
    return {"episode/return": scores.mean(), "episode/length": lengths.mean()} if len(scores) else {}


def progress(state: Mapping[str, Any], key: str = "recent_return", count: int = _RECENT) -> dict[str, Any]:
    """The number of `episodes` so far and, under `key`, the mean of the last `count` returns if there are any."""
    facts = {"episodes": state.get("episodes", 0)}
    if recent := state.get("recent_returns", [])[-count:]:
        facts[key] = sum(recent) / len(recent)
    return facts
