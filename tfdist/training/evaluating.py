"""`--eval_every`: playing snapshots of the weights beside the training, and keeping the best."""

import collections
import contextlib
import functools
import io
import math
import multiprocessing
import operator
import threading
import traceback
from collections.abc import Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfdist.checkpoint import Checkpoint
from tfdist.cluster import generators, host, messages, processes, signals, tensorflow_setup
from tfdist.console import muted, say
from tfdist.errors import DisconnectedError, TfdistError, UserError
from tfdist.training.best import KeepBestHook
from tfdist.training.hooks import Hook, passed
from tfdist.training.session import Report, Session
from tfdist.training.system import System

_MOST_WAITING = 8  # Each holds a copy of the weights.
_CLIP_SIDE, _CLIP_FRAMES, _FRAME_MS = 240, 250, 40


class Result(NamedTuple):
    """An evaluation's scalars, its clip as a GIF, and why either is missing."""

    scalars: Mapping[str, float] = {}
    clip: bytes | None = None
    problem: str = ""


def evaluate(system: type[System[Any]], snapshot: Checkpoint, episodes: int, wants_clip: bool) -> Result:
    """Plays the episodes, and then the start of one more for the clip, since drawing is slow."""
    try:
        with muted():
            scalars = {name: float(value) for name, value in system.evaluate(snapshot, episodes).items()}
    except (Exception, SystemExit):
        return Result(problem=traceback.format_exc().rstrip())
    try:
        with muted():
            return Result(scalars, _clip(system, snapshot) if wants_clip else None)
    except (Exception, SystemExit) as error:  # A renderer may need a screen or a package that training does not.
        return Result(scalars, problem=str(error) or type(error).__name__)


class _ClipIsFull(BaseException):
    """Ends the episode."""


def _clip(system: type[System[Any]], snapshot: Checkpoint) -> bytes | None:
    images: list[Image.Image] = []

    def record(pixels: np.ndarray) -> None:
        image = Image.fromarray(pixels)
        image.thumbnail((_CLIP_SIDE, _CLIP_SIDE))
        images.append(image.quantize(method=Image.Quantize.FASTOCTREE))
        if len(images) == _CLIP_FRAMES:
            raise _ClipIsFull

    with contextlib.suppress(_ClipIsFull):
        system.evaluate(snapshot, 1, record)
    if not images:
        return None
    images[0].save(gif := io.BytesIO(), "GIF", save_all=True, append_images=images[1:], duration=_FRAME_MS, loop=0)
    return gif.getvalue()


class EvaluatorProcess:
    """Calls `evaluate` in a child. Start it before TensorFlow, so that it can be forked."""

    def __init__(self, system: type[System[Any]]) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end:
            self._child = processes.Child("tfdist-eval", functools.partial(_serve, system, far_end))

    def __call__(self, *arguments: Any) -> Result:
        try:
            self._pipe.send(arguments)
            return self._pipe.recv()
        except (EOFError, OSError):  # The next coordinator starts another.
            self._child.wait(1)
            raise DisconnectedError(f"the evaluator {self._child.fate}. --noeval_clip avoids its renderer.") from None


def _serve(system: type[System[Any]], pipe: Connection) -> int:
    tensorflow_setup.claim_devices(cores=1, gpu=None)
    tensorflow_setup.one_blas_thread()
    processes.tie_forks()
    processes.start_reaper()
    with signals.handling(lambda _: None, signals.STOP), contextlib.suppress(EOFError):  # It dies with its parent.
        while arguments := pipe.recv():
            pipe.send(evaluate(system, *arguments))
    return 0


class EvaluationHook(Hook):
    """Takes a snapshot every `--eval_every` steps and at the end. Each is reported at its own step once it is played.

    No worker plays them, since a synchronous round would wait for it. On a cluster the chief has a process for that,
    and threads have one more thread. A lone worker has nobody to keep waiting, and keeps the caller's thread.
    """

    def __init__(self, system: System[Any], process: EvaluatorProcess | None) -> None:
        self._system, self._config = type(system), system.config
        if not any("evaluate" in vars(base) for base in self._system.__mro__ if base is not System):
            raise UserError(f"--eval_every needs a System that overrides evaluate, and {system.name} does not")
        self._process = process
        self._best = KeepBestHook("best", "eval/best", operator.gt)
        self._failures = processes.RestartBudget(self._config.max_env_restarts)
        self._waiting: collections.deque[Checkpoint] = collections.deque()
        self._playing: Future[Result] | None = None
        self._wants_clip = self._config.eval_clip
        self._has_skipped = False

    def after_create_session(self, session: Session) -> None:
        self._best.after_create_session(session)
        self._last_step = session.step

    def before_run(self, session: Session) -> None:
        self._best.before_run(session)

    def after_run(self, session: Session, report: Report) -> None:
        is_last = session.finished and not session.in_flight
        is_due = passed(session.env_steps - report.env_steps, session.env_steps, self._config.eval_every)
        if (is_last or is_due) and session.step > self._last_step:
            if is_last or len(self._waiting) < _MOST_WAITING:
                self._waiting.append(session.snapshot())
                self._last_step = session.step
            elif not self._has_skipped:
                self._has_skipped = True
                say("Warning: evaluations fall behind, so some are skipped. Raise --eval_every or cut --eval_episodes.")
        while self._waiting:
            self._playing = self._playing or self._start(session, self._waiting[0])
            if not (is_last or self._playing.done()):
                break
            playing, self._playing = self._playing, None
            self._report(session, self._waiting.popleft(), *session.wait([playing]))

    def end(self, session: Session) -> None:
        self._best.end(session)

    def _start(self, session: Session, snapshot: Checkpoint) -> Future[Result]:
        function = self._process or functools.partial(evaluate, self._system)
        play = functools.partial(function, snapshot, self._config.eval_episodes, self._wants_clip)
        future: Future[Result] = Future()
        if self._process or session.workers > 1:
            threading.Thread(target=messages.fulfil, args=(future, play), daemon=True).start()
        else:
            # A seed then gives the same run with evaluations and without, and a signal can end a long one.
            with generators.preserved(), host.at_work():
                messages.fulfil(future, play)
        return future

    def _report(self, session: Session, snapshot: Checkpoint, result: Result) -> None:
        when = f"after {snapshot.env_steps:,} environment steps"
        measure = "return" if "return" in result.scalars else next(iter(result.scalars), "return")
        if not math.isfinite(score := result.scalars.get(measure, math.nan)):
            cause = result.problem or f'Its "{measure}" is missing or not finite: {result.scalars}'
            if not self._failures.take():
                raise TfdistError(f"the evaluation {when} failed, and --max_env_restarts is used up:\n{cause}")
            say(f"Warning: the evaluation {when} failed:\n{cause}")
            return
        step, scalars = snapshot.step - int(self._system.iterations), result.scalars
        session.summaries.evaluation(step, snapshot.env_steps, {f"eval/{name}": scalars[name] for name in scalars})
        if result.clip:
            session.summaries.image("eval/clip", result.clip, step)
        elif result.problem:
            say(f"Evaluations will have no clip: {result.problem}")
        self._wants_clip = bool(result.clip)
        session.summaries.flush()
        session.state["evaluation"] = {"step": snapshot.step, **scalars}
        shown = [f"{name} {scalars[name]:.5g}" for name in scalars if name == measure or name.endswith("_rate")]
        say(f"Evaluation {when}: {', '.join(shown)}.")
        # Along a curriculum, any return at a harder level beats those before it.
        self._best.offer(session, [scalars.get("difficulty", 0), score], snapshot)
