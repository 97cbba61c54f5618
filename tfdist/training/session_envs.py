"""`session.envs`: the environments of all workers, as a hook on the chief reaches them."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from tfdist.envs.user_code import keywords
from tfdist.envs.user_code.imports import remember_trust, require_trust
from tfdist.errors import UserError
from tfdist.settings.stored_code import ATTRIBUTES, StoredName

KEY = "tfdist/env_attributes"  # In the state: each attribute that has been set, as `keywords.to_text({name: value})`.
_MAX_BYTES = 1 << 24


class SessionEnvs:
    """The training environments, with the methods of a Gymnasium `VectorEnv`. Evaluations have their own.

    Args:
        state: The session's.
        workers: How many there are.
        ask: Has every worker do `attributes.answer` with these keywords, and returns the answers.
    """

    def __init__(self, state: dict[str, Any], workers: int, ask: Callable[..., list[dict[str, str]]]) -> None:
        self._state, self._workers, self._ask = state, workers, ask
        self._changes: dict[str, tuple[int, str, str]] = {}  # Each name's version, name and text, oldest first.
        self._versions: dict[int, int] = {}  # The newest version that each worker has.

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of every environment, from the next unit of work on. A list goes whole to each.

        The value is saved with the run, and environments that are built later get it before their first reset. Only
        the first call for a name waits for the workers, to check that they have it. Later ones send no message.

        Raises:
            UserError: The environment has no such attribute, or the value is not plain data.
        """
        text = _as_text(f"set_attr({name!r})", {name: value})
        if len(text) > _MAX_BYTES:
            raise UserError(
                f"session.envs.set_attr({name!r}): the value takes {len(text) >> 20} MB, and every checkpoint would "
                f"store it. The most is {_MAX_BYTES >> 20} MB: write it to a file, and set the path."
            )
        stored = self._state.setdefault(KEY, {})
        stored[name] = text  # Before the check, since a worker may be lost during that.
        if name not in self._changes:
            try:
                self._request("check", name)
            except UserError:
                del stored[name]
                raise
        self._changes.pop(name, None)
        self._changes[name] = time.monotonic_ns(), name, text

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The attribute of every environment, worker by worker. It waits for the units that are running."""
        return self._request("get_attr", name)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every environment, like `get_attr`. Those that are built later do not get the call."""
        return self._request("call", name, _as_text(f"call({name!r})", {"args": args, "kwargs": kwargs}))

    def _request(self, request: str, name: str, arguments: str = "{}") -> tuple[Any, ...]:
        answers = self._ask(request=request, name=name, arguments=arguments)
        if problem := next((answer["problem"] for answer in answers if "problem" in answer), None):
            raise UserError(f"session.envs.{'set_attr' if request == 'check' else request}({name!r}): {problem}")
        return tuple(value for answer in answers for value in keywords.from_text(answer["results"])["results"])

    def _unsent(self) -> list[tuple[int, str, str]]:
        """The changes that some worker may lack. They go with every unit, since any worker may get it."""
        oldest = min(self._versions.values()) if len(self._versions) == self._workers else 0
        return [change for change in self._changes.values() if change[0] > oldest]

    def _confirm(self, worker: int, version: int) -> None:
        self._versions[worker] = max(version, self._versions.get(worker, 0))


def _as_text(what: str, values: Mapping[str, Any]) -> str:
    try:
        return keywords.to_text(values)
    except keywords.NotDataError as error:
        raise UserError(
            f"session.envs.{what} takes {keywords.DATA}, and was given a {error.kind}. Send what the environment can "
            "build it from, such as a name or the path that session.save returns."
        ) from None


def require_usable(state: Mapping[str, Any], trust_code: bool) -> None:
    """Checks a checkpoint's attributes. Like `--env_kwargs`, they may name a file that a simulator would run."""
    for name, text in state.get(KEY, {}).items():
        try:
            keywords.from_text(text)[name]
        except (ValueError, KeyError):
            raise UserError(f"the checkpoint's value for the environment's attribute {name!r} is damaged") from None
        if not trust_code:
            require_trust(ATTRIBUTES, StoredName(text))


def remember_paths(state: Mapping[str, Any]) -> None:
    """Records that this user's own run has set these attributes, so that it resumes without `--trust_code`."""
    remember_trust({ATTRIBUTES: tuple(state.get(KEY, {}).values())})
