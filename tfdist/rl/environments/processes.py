"""`--vectorization_mode=async`: a worker's environments step at the same time, each in a process of its own.

A child holds the environment with all its wrappers, so whatever works in the plain list works here, with the same
results. It does not import TensorFlow.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from tfdist.envs.hosting import HostedEnv
from tfdist.envs.wrappers import normalisation
from tfdist.errors import UserError
from tfdist.rl.environments.base import OwnedEnvList, StepResult, findings


class ProcessEnvs(OwnedEnvList):
    """Sends every row its action before it waits for the first result."""

    def __init__(self, name: str, make: Callable[[], gymnasium.Env], seed: Callable[[int], int]) -> None:
        """`name` is the environment's id. If this program has registered it, the children are given that spec too."""
        try:
            recipe = cloudpickle.dumps((make, gymnasium.registry.get(name)))
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(f"--vectorization_mode=async must pickle what makes {name}, and cannot: {error}") from None
        super().__init__(functools.partial(_RemoteRow, name, f"{__name__}:_ChildRow", recipe), seed)

    def step(self, actions: np.ndarray, rows: np.ndarray) -> StepResult:
        for index, command in zip(rows.tolist(), self.commands(actions), strict=True):
            if not self[index].is_over:
                self._remote(index).start_call("step", command)
        return super().step(actions, rows)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> list[Any]:
        return [self._remote(index).ask("call", name, arguments, keywords) for index in range(len(self))]

    def begin_unit(self, statistics: normalisation.Statistics | None) -> None:
        for index in range(len(self) if statistics else 0):
            self._remote(index).ask("load", statistics)
        super().begin_unit(statistics)

    def findings(self) -> dict[str, Any]:
        """Each child has its own copy of the normalisers' moments, so their reports are joined here."""
        reports = [self._remote(index).ask("report") for index in range(len(self))]
        return findings(self._normalisers, self.mask_sizes) | {"statistics": normalisation.joined(reports)}

    def _remote(self, index: int) -> "_RemoteRow":
        env = self[index].env
        assert isinstance(env, _RemoteRow)
        return env


class _RemoteRow(HostedEnv):
    """The parent's end, whose attributes are those of the child's environment."""

    def get_wrapper_attr(self, name: str) -> Any:
        return self.ask("get", name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return self.ask("set", name, value, force)

    def ask(self, request: str, *arguments: Any) -> Any:
        """Runs a method of `_ChildRow`. What that raises is raised here, and the child lives on."""
        error, value = self._call("answer", request, arguments)
        if error:
            raise error
        return value


class _ChildRow(gymnasium.Wrapper):
    """The child's end."""

    def __init__(self, recipe: bytes) -> None:
        import ale_py  # noqa: F401 (it registers its ids first, so that the parent's spec replaces its own)

        make, spec = pickle.loads(recipe)
        if spec:
            gymnasium.registry[spec.id] = spec
        super().__init__(make())
        self._normalisers = normalisation.Normalisers()
        self._normalisers.share(self.env)

    def answer(self, request: str, arguments: tuple[Any, ...]) -> tuple[Exception | None, Any]:
        methods: dict[str, Callable[..., Any]] = {
            "get": self._get,
            "set": lambda name, value, force: self.env.set_wrapper_attr(name, value, force=force),
            "call": self._call,
            "load": self._normalisers.load,
            "report": self._normalisers.report,
        }
        try:
            return None, methods[request](*arguments)
        except Exception as error:
            return error, None

    def _get(self, name: str) -> Any:
        """A method stays here, since sending it would send the whole environment. Its description stands in."""
        return repr(found) if callable(found := self.env.get_wrapper_attr(name)) else found

    def _call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return found(*arguments, **keywords) if callable(found := self.env.get_wrapper_attr(name)) else found
