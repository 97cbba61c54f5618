"""A worker's side of `session.envs`: the attributes that hooks have set on its environments, and their other requests.

The worker's process keeps the values, so that it can give them to every simulator that it builds later on.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tfdist.console import log
from tfdist.envs.user_code import keywords
from tfdist.errors import UserError
from tfdist.process import watchdog

# How an environment says that a request is wrong. Any other error may be a simulator's crash, which a rebuild can mend.
_REFUSALS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError, UserError)
_REQUEST = "a hook's request to its environments"
_current: contextvars.ContextVar["EnvAttributes | None"] = contextvars.ContextVar("attributes", default=None)


class EnvAttributes:
    """What has been set for one worker. A value is text, as `keywords.to_text({name: value})` writes it.

    Attributes:
        version: The chief's time at the newest change that has arrived here. It is 0 for the values of a checkpoint.
    """

    def __init__(self) -> None:
        self.version = 0
        self._texts: dict[str, str] = {}
        self._due: dict[str, bool] = {}  # The names that `apply` has yet to set, and whether a hook has just set them.

    def start_from(self, texts: Mapping[str, str]) -> bool:
        """Takes a checkpoint's values. Returns False if they lack one that is set, which only a rebuild can undo."""
        is_enough = self._texts.keys() <= texts.keys()
        self.version, self._texts, self._due = 0, dict(texts), dict.fromkeys(texts, False)
        return is_enough

    def update(self, changes: Sequence[tuple[int, str, str]]) -> None:
        """Takes each (version, name, text) that is new here. They come in the order in which they were set."""
        for version, name, text in changes:
            if version > self.version:
                self.version, self._texts[name], self._due[name] = version, text, True

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Inside the block, `restore` gives these values."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def apply(self, batches: Callable[[], Sequence[Any]], is_new: bool) -> None:
        """Sets the values that have changed on the worker's batched environments, or all of them if it `is_new`.

        Raises:
            UserError: They refuse what a hook has just set. A checkpoint's value is dropped with a warning instead,
                or the run could never be resumed.
        """
        if is_new:
            self._due = dict.fromkeys(self._texts, False) | self._due
        for name, is_a_hooks in list(self._due.items()):
            try:
                with watchdog.timed(_REQUEST):
                    for batch in batches():
                        if not is_a_hooks:  # Setting a missing name would create it. The chief has checked a hook's.
                            batch.get_attr(name)
                        batch.set_attr(name, self._value(name))
            except _REFUSALS as error:
                problem = f"the environment refuses {self._texts.pop(name)[:200]} ({type(error).__name__}: {error})"
                del self._due[name]
                if is_a_hooks:
                    raise UserError(f"session.envs.set_attr: {problem}") from None
                log.warning(f"{problem}, which a hook of this run once set. It keeps its own value.")
            else:
                del self._due[name]

    def _value(self, name: str) -> Any:
        return keywords.from_text(self._texts[name])[name]


def restore(set_attr: Callable[[str, Any], object]) -> None:
    """Gives a new simulator what hooks have set. Call it before the first reset. Outside a worker it does nothing.

    `set_attr` must not create an attribute that is missing, which could hide one that the reset is about to make.
    """
    if attributes := _current.get():
        for name in attributes._texts:
            with contextlib.suppress(*_REFUSALS), watchdog.timed(_REQUEST):  # `apply` reports a refusal.
                set_attr(name, attributes._value(name))


def answer(batches: Sequence[Any], request: str, name: str, arguments: str) -> dict[str, str]:
    """Does a hook's "get_attr" or "call", or a "check" that the attribute is there.

    Returns:
        The `results` as text, or else a `problem`. Raising that here would make the worker start afresh.
    """
    if not batches:
        return {"problem": "this system's workers have no batched environment among their attributes"}
    given, results = keywords.from_text(arguments), []
    try:
        with watchdog.timed(_REQUEST):
            for batch in batches:
                is_call = request == "call"
                results += batch.call(name, *given["args"], **given["kwargs"]) if is_call else batch.get_attr(name)
    except _REFUSALS as error:
        if isinstance(error, AttributeError) and f"no attribute {name!r}" in str(error):
            return {"problem": f"the environment and its wrappers have no attribute {name!r}"}
        return {"problem": f"the environment raised {type(error).__name__}: {error}"}
    try:
        return {"results": keywords.to_text({"results": [] if request == "check" else results})}
    except keywords.NotDataError as error:
        return {"problem": f"the result holds a {error.kind}, and only {keywords.DATA} can leave a worker"}
