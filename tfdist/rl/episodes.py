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
        episodes: Rows of a score, a length and, optionally, a success.
        recent: What goes into the recent returns in place of their scores, where an original counts otherwise.
    """
    rows = np.asarray(episodes, np.float64)
    scores, lengths, *successes = rows.T if rows.size else np.zeros((2, 0))
    state["episodes"] = state.get("episodes", 0) + len(scores)
    returns = [*state.get("recent_returns", []), *(scores.tolist() if recent is None else recent)]
    state["recent_returns"] = returns[-_RECENT:]
    means = {"return": scores.mean(), "length": lengths.mean(), **success_rate(successes)} if len(scores) else {}
    return {f"episode/{name}": mean for name, mean in means.items()}


def success_rate(successes: npt.ArrayLike) -> dict[str, float]:
    """The mean of the last steps' `info["is_success"]`, over the episodes that had one. The others have NaN."""
    known = np.asarray(successes)[~np.isnan(successes)]
    return {"success_rate": float(known.mean())} if known.size else {}


def progress(state: Mapping[str, Any], key: str = "recent_return", count: int = _RECENT) -> dict[str, Any]:
    """The number of `episodes` so far and, under `key`, the mean of the last `count` returns if there are any."""
    facts = {"episodes": state.get("episodes", 0)}
    if recent := state.get("recent_returns", [])[-count:]:
        facts[key] = sum(recent) / len(recent)
    return facts
