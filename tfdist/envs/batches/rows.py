"""A simulator that steps several rows at once, and one of its rows as a `gymnasium.Env`."""

import abc
import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from tfdist.envs.structure import layers
from tfdist.errors import UserError

Outcomes = tuple[np.ndarray, np.ndarray, np.ndarray]  # Each row's reward, terminated and truncated.
# The open simulators, by the `id` of the user's bare one. It reveals a function that returns the same one twice.
_open: "weakref.WeakValueDictionary[int, BatchSimulator]" = weakref.WeakValueDictionary()


class BatchSimulator(abc.ABC):
    """Rows with the same spaces that take each step together. Call `reset`, and then `step` and `renew` in turns.

    A row is empty between the end of one episode and the beginning of the next. Its action is then ignored.

    Attributes:
        name: What messages call it.
        env: The user's object.
        playing: [rows], False for the rows that are empty.
        finished: [rows], True where the last step ended the row's whole environment, and not just one agent's part.
        has_gaps: Whether a row can be empty during a step.
        is_game: Whether the rows are the agents of one environment.
        is_resizable: Whether it has as many rows as it was asked for, and so could have any other number.
        is_driven: Whether a batched environment steps it. Until then, its only row may step it.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    has_gaps, is_game, is_resizable, is_driven = True, False, False, False

    def __init__(self, env: Any, name: str, size: int) -> None:
        if _open.setdefault(id(env.unwrapped), self) is not self:
            raise UserError(
                f"{name} gave a simulator that is in use already. Every worker and every evaluation needs its own, so "
                "build a new one inside the function."
            )
        self.env, self.name = env, name
        self.playing, self.finished = np.zeros(size, bool), np.zeros(size, bool)

    def __len__(self) -> int:
        return len(self.playing)

    @abc.abstractmethod
    def reset(self, seed: int | None) -> None:
        """Starts all rows afresh. At least one is then playing."""

    @abc.abstractmethod
    def step(self, actions: Sequence[Any] | np.ndarray) -> Outcomes:
        """Takes an action for every row. The outcomes of an empty row are 0 and False."""

    @abc.abstractmethod
    def renew(self) -> np.ndarray:
        """Begins the episodes that can begin now, and says in which rows. At least one row is then playing."""

    @abc.abstractmethod
    def seen(self, row: int) -> tuple[Any, dict[str, Any]]:
        """The row's newest observation and info, which no later step overwrites. They are final until `renew`."""

    @abc.abstractmethod
    def render(self, row: int) -> Any:
        """An image that shows the row."""

    @abc.abstractmethod
    def layers(self) -> list[Any]:
        """The user's wrappers from the outside in, and last the bare simulator."""

    @abc.abstractmethod
    def cut(self, rows: np.ndarray) -> None:
        """Ends the episodes of the rows that are True, because a wrapper has. Raises `UserError` if it cannot."""

    def mask_method(self) -> Callable[[int], Any] | None:
        """From a row to its mask, if the simulator gives masks by a method."""
        return None

    def stack_size(self) -> int:
        """How many frames an observation holds along its first axis, or 0 if that is not known."""
        return 0

    def has_attr(self, name: str) -> bool:
        """Whether `get_attr` would find it."""
        return self._holder(name) is not None

    def get_attr(self, name: str) -> list[Any]:
        """The attribute of the outermost layer that has it."""
        return [getattr(self._holder(name, self.env.unwrapped), name)]

    def set_attr(self, name: str, value: Any) -> None:
        """Sets it on that layer, or else on the bare simulator."""
        setattr(self._holder(name, self.env.unwrapped), name, value)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> list[Any]:
        """Calls that attribute, or reads it if it is no method."""
        return [found(*arguments, **keywords) if callable(found) else found for found in self.get_attr(name)]

    def close(self) -> None:
        if _open.get(id(self.env.unwrapped)) is self:
            del _open[id(self.env.unwrapped)]
            self.env.close()

    def _holder(self, name: str, default: Any = None) -> Any:
        # `hasattr` would also find what a wrapper only passes on, and setting that would hide the real attribute.
        return next((x for x in self.layers() if name in vars(x) or hasattr(type(x), name)), default)


@dataclasses.dataclass(frozen=True)
class RowRequest:
    """What `make_env` is to do if its environment turns out to be a batch.

    Attributes:
        count: The rows to ask a new simulator for.
        seed: For a new simulator that takes its seed when it is built.
        simulator: One that exists. No other is then built, and the environment is its row `row`.
    """

    count: int = 1
    seed: int = 0
    simulator: BatchSimulator | None = None
    row: int = 0

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Applies to the environments that are made inside the block, however many functions lie in between."""
        token = _request.set(self)
        try:
            yield
        finally:
            _request.reset(token)


_request: contextvars.ContextVar[RowRequest] = contextvars.ContextVar("request")


def current_request() -> RowRequest:
    """The request that is in force. Outside any, it is for one row."""
    return _request.get(RowRequest())


class BatchRow(gymnasium.Env):
    """One row of a simulator. Its `step` hands out its share of a step that the whole batch has just taken.

    A simulator with only one row needs nobody to drive it, so that row also works as an ordinary environment. The first
    row closes the simulator.

    Attributes:
        due: The action that the batch has taken for this row, with its reward, terminated and truncated.
        is_fresh: Whether the batch has begun an episode here, which `reset` has yet to hand out.
    """

    def __init__(self, simulator: BatchSimulator, row: int) -> None:
        self.simulator, self._row = simulator, row
        self.observation_space, self.action_space = simulator.observation_space, simulator.action_space
        self.metadata = {"render_modes": getattr(simulator.env, "metadata", {}).get("render_modes", ())}
        self.render_mode = getattr(simulator.env, "render_mode", None)
        self.due: tuple[Any, float, bool, bool] | None = None
        self.is_fresh = False
        if method := simulator.mask_method():
            self.action_masks = lambda: method(row)
        if stack_size := simulator.stack_size():
            self.stack_size = stack_size

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        simulator = self.simulator
        if simulator.is_driven:
            if not self.is_fresh:
                raise self._refusal("resets it by itself")
            self.is_fresh = False
            return simulator.seen(self._row)
        if seed is None and simulator.finished.all():
            simulator.renew()
        else:
            simulator.reset(seed)
        return simulator.seen(int(simulator.playing.argmax()))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        simulator = self.simulator
        if not simulator.is_driven:
            if len(simulator) > 1:
                raise UserError(
                    f"{simulator.name} has {len(simulator)} rows or agents, and this plays a single environment. "
                    "ppo, a3c, async_q, unreal and evaluate take it."
                )
            rewards, terminated, truncated = simulator.step([action])
            self.due = action, rewards.item(), terminated.item(), truncated.item()
        due, self.due = self.due, None
        if due is None:
            raise self._refusal("takes steps of its own, as --action_repeat and --random_start do")
        require_same(due[0], action, simulator.name)
        observation, info = simulator.seen(self._row)
        return observation, *due[1:], info

    def render(self) -> Any:
        return self.simulator.render(self._row)

    def close(self) -> None:
        if self._row == 0:
            self.simulator.close()

    def _refusal(self, fault: str) -> UserError:
        return UserError(
            f"the rows of {self.simulator.name} can only step together, and a wrapper around one of them {fault}. "
            "Leave that out (--action_repeat=1 --random_start=0), or do it inside the simulator."
        )


def require_same(foreseen: Any, action: Any, name: str) -> None:
    """Refuses an action that reaches a layer of wrappers in another form than the one that the batch has acted on."""
    if foreseen is not action and not np.array_equal(foreseen, action):
        raise UserError(
            f"a wrapper changes the actions of {name} in its step, which comes after the whole batch has acted. Make "
            "it a gymnasium.ActionWrapper, or wrap the simulator itself inside the function that builds it."
        )


def simulator_of(env: gymnasium.Env) -> BatchSimulator | None:
    """The simulator of which the environment is a row, if it is one."""
    *_, bare = layers(env)
    return bare.simulator if isinstance(bare, BatchRow) else None
