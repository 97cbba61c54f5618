"""Running TF1's `SessionRunHook`s as they are.

There is no graph to run. A hook gets one that holds only names, and a session that looks them up: the global step, a
shared variable, or a value that a step has reported.
"""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster.groups import Group
from tfdist.console import log
from tfdist.errors import UserError
from tfdist.tensorflow_internals import SYNC_REPLICAS_HOOK, step_read_collection
from tfdist.training.hooks import Hook
from tfdist.training.session import Report, Session

_v1 = tf.compat.v1
_STEP = "global_step"
_LAUNCH = "tfdist/launch"  # In the state: the latest launch, and the step at which it began.

# By class name: TensorFlow's hooks that never work without a graph, and those that do if they are given names.
_NEED_A_GRAPH = {
    "CheckpointSaverHook": "tfdist.CheckpointSaverHook",
    "SummarySaverHook": "Report.scalars or session.summaries",
    "ProfilerHook": "--profile_step",
    "FeedFnHook": "the arguments of session.submit",
    "GlobalStepWaiterHook": "a test of session.step in System.step",
    SYNC_REPLICAS_HOOK: "session.wait and session.apply_gradients",
}
_TAKE_NAMES = {
    "LoggingTensorHook": "names in place of tensors, or tfdist.LoggingHook",
    "NanTensorHook": "a name in place of the tensor, or the NaN guard that is always on",
    "FinalOpsHook": "names in place of tensors, or tfdist.Hook.end",
}


def require_usable(hooks: Sequence[object]) -> None:
    """Refuses a script's use of a TF1 graph, as far as that shows before its hooks run."""
    for hook in hooks:
        if isinstance(hook, _v1.train.SessionRunHook):
            if _NEED_A_GRAPH.keys() & _stock_classes(hook):
                raise _refusal(hook, "works on a TF1 graph")
            if parts := list(_parts_of_graphs(hook)):
                raise _refusal(hook, f"holds a {type(parts[0]).__name__} of a TF1 graph")
    if not tf.executing_eagerly():
        raise UserError("tfdist runs eagerly: call it outside `Graph.as_default`, and do not disable eager execution")


def adapted(hooks: Sequence[Any], groups: Sequence[Group], launch: str) -> list[Hook]:
    """The hooks, with each of TF1's inside one of ours. `launch` is the same for all coordinators of one launch."""
    require_usable(hooks)
    return [_Adapter(hook, groups, launch) if isinstance(hook, _v1.train.SessionRunHook) else hook for hook in hooks]


class _Names(tf.Graph):
    """Has a placeholder for the global step, for each shared variable, and for any other name that is asked for."""

    def __init__(self, groups: Sequence[Group]) -> None:
        super().__init__()
        self.tensors: dict[str, tf.Tensor] = {}
        for collection in (_v1.GraphKeys.GLOBAL_STEP, step_read_collection()):
            self.add_to_collection(collection, self._tensor(_STEP, tf.int64, ()))
        for group in groups:
            for name, array in group.weights.items():
                tensor = self._tensor(name, tf.float32, np.shape(array))
                self.add_to_collection(_v1.GraphKeys.GLOBAL_VARIABLES, tensor)
                if group.optimizer:
                    self.add_to_collection(_v1.GraphKeys.TRAINABLE_VARIABLES, tensor)

    def as_graph_element(self, obj: Any, allow_tensor: bool = True, allow_operation: bool = True) -> Any:
        if isinstance(obj, str) and not re.search(r":[1-9]\d*$", obj):
            tensor = self._tensor(obj.removesuffix(":0"), tf.float32, ())
            obj = tensor if allow_tensor else tensor.op
        return super().as_graph_element(obj, allow_tensor, allow_operation)

    def name_of(self, fetch: object) -> str | None:
        """None for what is neither a name nor one of the placeholders."""
        if isinstance(fetch, str):
            return fetch.removesuffix(":0")
        return next((name for name, tensor in self.tensors.items() if tensor is fetch), None)

    def _tensor(self, name: str, dtype: tf.DType, shape: tuple[int, ...]) -> tf.Tensor:
        if name not in self.tensors:
            with self.as_default(), self.name_scope(None):
                legal = re.sub(r"[^A-Za-z0-9_./-]", "_", name).strip("_/-")
                self.tensors[name] = _v1.placeholder(dtype, shape, legal or None)
        return self.tensors[name]


class _NotReportedError(Exception):
    """Its argument is a name that has no value yet."""


class _Lookup:
    """What a hook takes for its `tf.compat.v1.Session`."""

    def __init__(self, hook: object, groups: Sequence[Group]) -> None:
        self.graph = _Names(groups)
        self.reported: dict[str, Any] = {}
        self.session: Session
        self.step: int
        self._hook = hook
        self._groups = {name: group.name for group in groups for name in group.weights}

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        """The values, in the structure of `fetches`."""
        names = self.names_in(fetches, feed_dict)
        values = {**self.reported, _STEP: np.int64(self.step)}
        for group in {self._groups[name] for name in names if name in self._groups}:
            with ThreadPoolExecutor(1) as eager:  # This thread is inside the hook's graph.
                values |= eager.submit(self.session.read, group).result()
        if missing := [name for name in names if name not in values]:
            raise _NotReportedError(missing[0])
        return tf.nest.pack_sequence_as(fetches, [np.asarray(values[name])[()] for name in names])

    def complaint(self, name: str) -> str:
        """Says that the name has no value, and which have."""
        known = ", ".join([_STEP, *self.reported, *list(self._groups)[:8]])
        return f"{type(self._hook).__name__} fetches {name}, which no step has reported (there are {known})"

    def names_in(self, fetches: Any, feed_dict: Any) -> list[str]:
        """Raises `UserError` unless everything is fetched by name, and nothing is fed."""
        if feed_dict:
            raise _refusal(self._hook, "feeds a TF1 graph", _NEED_A_GRAPH["FeedFnHook"])
        names = []
        for fetch in tf.nest.flatten(fetches):
            if (name := self.graph.name_of(fetch)) is None:
                raise _refusal(self._hook, f"fetches {fetch!r} from a TF1 graph")
            names.append(name)
        return names


class _Adapter(Hook):
    """Calls a `SessionRunHook` as `MonitoredSession` would. What it fetches has its value of after the step."""

    def __init__(self, hook: Any, groups: Sequence[Group], launch: str) -> None:
        self._hook = hook
        self._launch = launch
        self._lookup = _Lookup(hook, groups)
        self._context: Any = None
        self._fetches: Any = None
        self._awaited: set[str] = set()

    def begin(self) -> None:
        try:
            with self._as_in_tf1():
                self._hook.begin()
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if not _is_tensorflows(frame.f_globals.get("__name__", "")):
                raise
            raise _refusal(self._hook, f"needs a TF1 graph ({error})") from None

    def after_create_session(self, session: Session) -> None:
        self._lookup.session, self._lookup.step = session, session.step
        self._coordinator = _v1.train.Coordinator()
        if isinstance(self._hook, _v1.train.StopAtStepHook):  # Its `num_steps` must not start again after a recovery.
            if session.state.get(_LAUNCH, [None])[0] != self._launch:
                session.state[_LAUNCH] = [self._launch, session.step]
            self._lookup.step = session.state[_LAUNCH][1]
        try:
            with self._as_in_tf1():
                self._hook.after_create_session(self._lookup, self._coordinator)
        except _NotReportedError as error:
            raise UserError(self._lookup.complaint(*error.args)) from None
        self._lookup.step = session.step

    def before_run(self, session: Session) -> None:
        self._context = self._fetches = None
        if session.finished:  # Units that are still in flight are counted, but TF1 ran no step after a stop.
            return
        context = _v1.train.SessionRunContext(_v1.train.SessionRunArgs(fetches=None), self._lookup)
        with _ending_with_the_input(session), self._waiting_for_reports(), self._as_in_tf1():
            request = self._hook.before_run(context)
            if request is not None:
                self._lookup.names_in([] if request.fetches is None else request.fetches, request.feed_dict)
                self._fetches = request.fetches
            self._context = context

    def after_run(self, session: Session, report: Report) -> None:
        self._lookup.step = session.step
        self._lookup.reported.update({**report.extras, **report.scalars})
        if self._context is None:
            return
        with _ending_with_the_input(session), self._waiting_for_reports(), self._as_in_tf1():
            results = None if self._fetches is None else self._lookup.run(self._fetches)
            self._hook.after_run(
                self._context, _v1.train.SessionRunValues(results, _v1.RunOptions(), _v1.RunMetadata())
            )
        if self._context.stop_requested or self._coordinator.should_stop():
            session.request_stop()

    def end(self, session: Session) -> None:
        if not session.finished:  # `MonitoredSession` skips `end` when an exception, Ctrl-C's too, leaves its block.
            return
        try:
            with self._as_in_tf1():
                self._hook.end(self._lookup)
        except _NotReportedError as error:
            self._awaited.update(error.args)
        reported = self._lookup.reported  # It is empty if there was nothing left to do.
        self._coordinator.raise_requested_exception()
        if reported and (never := self._awaited - reported.keys()):
            raise UserError(self._lookup.complaint(min(never)))

    @contextlib.contextmanager
    def _waiting_for_reports(self) -> Iterator[None]:
        """Skips a call that comes too early: an episode's return is first reported when one has ended."""
        try:
            yield
        except _NotReportedError as error:
            if (name := error.args[0]) not in self._awaited and self._lookup.reported:
                self._awaited.add(name)
                log.info(f"{self._lookup.complaint(name)}. It waits for one that does.")

    @contextlib.contextmanager
    def _as_in_tf1(self) -> Iterator[None]:
        """With its graph as the default one, and with the log that such hooks print to."""
        graph, logger = self._lookup.graph, tf.get_logger()
        with contextlib.ExitStack() as stack, graph.as_default():
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
            yield
        if len(operations := graph.get_operations()) > len(graph.tensors):
            built = [op.name for op in operations if not op.outputs or graph.name_of(op.outputs[0]) is None]
            raise _refusal(self._hook, f"adds the op {built[-1]} to a TF1 graph")


@contextlib.contextmanager
def _ending_with_the_input(session: Session) -> Iterator[None]:
    """To `MonitoredSession` these two errors are no failure: they say that the input has run out."""
    try:
        yield
    except (tf.errors.OutOfRangeError, StopIteration):
        session.request_stop()


def _refusal(hook: object, reason: str, counterpart: str = "") -> UserError:
    counterparts = _NEED_A_GRAPH | _TAKE_NAMES
    named = (counterparts[name] for name in _stock_classes(hook) if name in counterparts)
    counterpart = counterpart or next(named, "fetches by name, or a tfdist.Hook")
    return UserError(f"the hook {type(hook).__name__} {reason}, but tfdist has no graph to run. Use {counterpart}.")


def _stock_classes(hook: object) -> list[str]:
    return [kind.__name__ for kind in type(hook).__mro__ if _is_tensorflows(kind.__module__)]


def _is_tensorflows(module: str) -> bool:
    return module.startswith("tensorflow.")


def _parts_of_graphs(hook: object) -> Iterator[object]:
    """The tensors, ops and savers among a hook's attributes, apart from the names that an earlier run gave it."""
    for attribute in vars(hook).values():
        items = attribute.values() if isinstance(attribute, Mapping) else attribute
        for value in items if isinstance(attribute, Mapping | list | tuple) else [attribute]:
            part = value.handle if isinstance(value, tf.Variable) and hasattr(value, "handle") else value
            is_symbolic = isinstance(part, tf.Operation) or tf.is_symbolic_tensor(part)
            if isinstance(part, _v1.train.Saver) or (is_symbolic and not isinstance(part.graph, _Names)):
                yield value
