"""The running moments of Gymnasium's `NormalizeObservation` and `NormalizeReward`, which belong to a run.

The weights mean nothing without them. So all of a worker's environments share them, the chief pools those of all
workers and saves them, and whatever plays the weights uses them as they were saved.
"""

import collections
import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd, update_mean_var_count_from_moments

from tfdist.envs.structure import layers
from tfdist.errors import UserError
from tfdist.process import watchdog

# The mean, variance, count and epsilon of each wrapper, by a name such as NormalizeObservation_0. If later wrappers
# only clip a `NormalizeObservation`'s output, it also has the `low` and `high` of that clipping.
Statistics = Mapping[str, Mapping[str, Any]]

SCOPE = "tfdist/wrappers/"
_ATTRIBUTES: dict[Any, str] = {NormalizeObservation: "obs_rms", NormalizeReward: "return_rms"}
_MOMENTS = ("mean", "variance", "count")
_HUGE = 1e30
_updating = threading.Lock()  # Thought-SC2 steps a worker's environments on several threads.


class Normalisers:
    """The normalising wrappers of one worker's environments."""

    def __init__(self, learning: bool = True) -> None:
        """If it is not `learning`, the statistics that `load` takes are frozen."""
        self._learning = learning
        self._moments: dict[str, _SharedMoments] = {}
        self._constants: dict[str, dict[str, Any]] = {}

    def share(self, env: gymnasium.Env) -> None:
        """Makes the wrappers of an environment that has not begun to play use the worker's moments."""
        for name, (wrapper, attribute) in _normalisers(env).items():
            if name not in self._moments:
                self._moments[name] = _SharedMoments(getattr(wrapper, attribute))
                bounds = _clipping_after(wrapper, env.get_wrapper_attr("users_env")) if attribute == "obs_rms" else {}
                self._constants[name] = {"epsilon": wrapper.epsilon, **bounds}
            setattr(wrapper, attribute, self._moments[name])

    def load(self, statistics: Statistics) -> None:
        """Goes on from the run's statistics."""
        for name in self._moments.keys() & statistics.keys():
            _assign(self._moments[name], name, statistics[name])
            self._moments[name].frozen = not self._learning

    def report(self) -> dict[str, Any]:
        """What `pooled` takes: each wrapper's statistics, and the moments of its samples since the last report."""
        return {
            name: {"all": _fields(moments) | self._constants[name], "new": _fields(moments.take_new())}
            for name, moments in self._moments.items()
        }


class _SharedMoments(RunningMeanStd):
    """Running moments that also keep those of the unreported samples, so that the chief counts each sample once."""

    def __init__(self, first: RunningMeanStd) -> None:
        self.mean, self.var, self.count = np.asarray(first.mean, float), np.asarray(first.var, float), first.count
        self.frozen = False
        self._new = RunningMeanStd(0, self.mean.shape)

    def update_from_moments(self, batch_mean: Any, batch_var: Any, batch_count: Any) -> None:
        if not self.frozen:
            with _updating:
                super().update_from_moments(batch_mean, batch_var, batch_count)
                self._new.update_from_moments(batch_mean, batch_var, batch_count)

    def take_new(self) -> RunningMeanStd:
        new, self._new = self._new, RunningMeanStd(0, self.mean.shape)
        return new


def pooled(statistics: Statistics, report: Mapping[str, Any]) -> Statistics:
    """The run's statistics after a worker's report. Those of a wrapper that the run no longer has are dropped."""
    result = {name: dict(news["all"]) for name, news in report.items()}
    for name in report.keys() & statistics.keys():
        result[name] |= _together(statistics[name], report[name]["new"])
    return result


def joined(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One report from those of several `Normalisers`, which have all begun from the same statistics."""
    whole = {name: dict(news) for name, news in reports[0].items()}
    for report in reports[1:]:
        for name, news in whole.items():
            if (new := report[name]["new"])["count"]:
                news.update({part: {**fields, **_together(fields, new)} for part, fields in news.items()})
    return whole


def _together(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    both = [fields[moment] for fields in (first, second) for moment in _MOMENTS]
    return dict(zip(_MOMENTS, update_mean_var_count_from_moments(*both), strict=True))


def freeze(env: gymnasium.Env, statistics: Statistics) -> None:
    """Gives the environment's wrappers a run's statistics, and stops them from changing."""
    for name, (wrapper, attribute) in _normalisers(env).items():
        if name in statistics:
            _assign(getattr(wrapper, attribute), name, statistics[name])
            wrapper.update_running_mean = False


def as_arrays(statistics: Statistics) -> dict[str, np.ndarray]:
    """The statistics under their names in a checkpoint."""
    return {
        f"{SCOPE}{name}/{field}": np.asarray(value, np.float64)
        for name, fields in statistics.items()
        for field, value in fields.items()
    }


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Statistics:
    """Inverts `as_arrays`. The checkpoint's other arrays are ignored."""
    statistics: dict[str, dict[str, Any]] = {}
    for key, array in arrays.items():
        if key.startswith(SCOPE):
            name, _, field = key.removeprefix(SCOPE).partition("/")
            statistics.setdefault(name, {})[field] = array
    return statistics


class Scaling(NamedTuple):
    """What the wrappers make of an observation x: (x - mean) / std, clipped to between low and high."""

    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray


def observation_scaling(statistics: Statistics) -> Scaling | None:
    """What `act` must do in place of the run's `NormalizeObservation`, or None if it had no such wrapper."""
    if not (found := _of_kind(statistics, NormalizeObservation)):
        return None
    if len(found) > 1 or "low" not in found[0]:
        raise UserError(
            "act has to include NormalizeObservation, and cannot include the later wrapper that changes its output. "
            "Train with NormalizeObservation after all other wrappers of observations but clipping, or prepare the "
            f"input of predict yourself from the checkpoint's arrays under {SCOPE}"
        )
    (fields,) = found
    return Scaling(fields["mean"], _std(fields), fields["low"], fields["high"])


def reward_std(statistics: Statistics) -> float:
    """What `NormalizeReward` divides rewards by."""
    return float(np.prod([_std(fields) for fields in _of_kind(statistics, NormalizeReward)]))


def _of_kind(statistics: Statistics, kind: type) -> list[Mapping[str, Any]]:
    return [fields for name, fields in statistics.items() if name.startswith(kind.__name__)]


def _std(fields: Mapping[str, Any]) -> np.ndarray:
    return np.sqrt(fields["variance"] + fields["epsilon"])


def _normalisers(env: gymnasium.Env) -> dict[str, tuple[Any, str]]:
    """Each wrapper by name, with the attribute that holds its moments. One that its user has frozen is left alone."""
    found, counts = {}, collections.Counter[type]()
    for layer in reversed(list(layers(env))):
        for kind, attribute in _ATTRIBUTES.items():
            if isinstance(layer, kind) and layer.update_running_mean:
                found[f"{kind.__name__}_{counts[kind]}"] = layer, attribute
                counts[kind] += 1
    return found


def _fields(moments: RunningMeanStd) -> dict[str, Any]:
    return {"mean": moments.mean, "variance": moments.var, "count": moments.count}


def _assign(moments: RunningMeanStd, name: str, fields: Mapping[str, Any]) -> None:
    if (saved := np.shape(fields["mean"])) != np.shape(moments.mean):
        raise UserError(
            f"the run's statistics for {name} have the shape {list(saved)}, and this environment's "
            f"{list(np.shape(moments.mean))}. Name the environment and the wrappers that it was trained with."
        )
    moments.mean, moments.var = np.array(fields["mean"], float), np.array(fields["variance"], float)
    moments.count = float(fields["count"])


def _clipping_after(wrapper: Any, env: gymnasium.Env) -> dict[str, np.ndarray]:
    """The bounds to which `env` clips the output of its `NormalizeObservation`, or none if it does more than clip.

    Wrappers are the user's code, so the only way to know is to send some observations through them.
    """
    moments, normalise = wrapper.obs_rms, wrapper.observation

    def through(observation: np.ndarray) -> np.ndarray:
        wrapper.observation = lambda _: normalise(observation)
        with watchdog.timed("reset"):
            return np.array(env.reset()[0], float)

    ordinary = np.random.default_rng(0).normal(0, 3, np.shape(moments.mean))
    expected = (ordinary - moments.mean) / np.sqrt(moments.var + wrapper.epsilon)
    bounds, wrapper.update_running_mean = {}, False
    with contextlib.suppress(Exception):  # A later wrapper may refuse such numbers.
        low, high, result = map(through, (ordinary - _HUGE, ordinary + _HUGE, ordinary))
        if result.shape == expected.shape and np.allclose(result, expected.clip(low, high), atol=1e-5):
            bounds = {"low": low, "high": high}
    vars(wrapper).pop("observation", None)
    wrapper.update_running_mean = True
    return bounds
