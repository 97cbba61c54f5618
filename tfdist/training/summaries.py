"""TensorBoard events, `metrics.jsonl` and `evaluations.jsonl`, each one curve however often the run resumes."""

import collections
import io
import json
import math
import os
import re
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from PIL import Image
from tensorboard.plugins.hparams.summary_v2 import hparams_pb  # Its `api` module would import Keras.

from tfdist.checkpoint.writer import disk_error
from tfdist.training import rewind
from tfdist.training.run_directory import EVALUATIONS, OwnFiles, RunDirectory

_Summary = tf.compat.v1.Summary
_HISTOGRAM_BUCKETS = 30
_FLUSHED = "tfdist/events"  # A key of the state: the event file and its size, before which a resume need not read.
_UNMARKED_FILE = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}\..+\.\d+")


class Summaries:
    """Writes summaries in TF1's forms, which old log readers understand.

    Attributes:
        directory: The folder to point TensorBoard at.
    """

    def __init__(
        self, run: RunDirectory, files: OwnFiles, state: dict[str, Any], current_step: Callable[[], int], resumed: bool
    ) -> None:
        self._state = state
        self.directory = run.events
        self._run = run
        self._current_step = current_step
        self._restored_step = current_step() if resumed else -1
        try:
            self._last_line = rewind.rewind_metrics(run.metrics, self._restored_step)
            self._last_evaluated = rewind.rewind_metrics(run.path / EVALUATIONS, self._restored_step)
            self._rewind_events(run, files)
        except OSError as error:
            raise disk_error(error.filename or run.path, error) from None
        self._line: dict[str, Any] = {}  # The last one, if this coordinator wrote it.
        self._last_steps: dict[str, int] = {}
        self._since_line: dict[str, list[float]] = collections.defaultdict(list)
        self._events: list[bytes] = []
        # TensorBoard reads files in the order of their names, and a run can restart within a second.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}.run-{files.run_id}"
        self._events_path = run.events / name
        self._writer: tf.io.TFRecordWriter | None = None
        self._add(file_version="brain.Event:2")
        # START makes TensorBoard's Python reader drop the later points that it has loaded already, or that TF1 wrote.
        # That reader ignores the first START of a run, so a new run writes one too.
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._add(step=self._restored_step + 1, session_log=start)

    def scalar(self, tag: str, value: float, step: int | None = None) -> None:
        """Adds a point, unless the tag has one at that step. The mean also goes into the next line of metrics."""
        self._since_line[tag].append(float(value))
        self._add_value(step, tag=tag, simple_value=float(value))

    def point(self, tag: str, value: float) -> None:
        """Like `scalar`, for TensorBoard alone."""
        self._add_value(None, tag=tag, simple_value=value)

    def series(self, tag: str, values: npt.ArrayLike) -> None:
        """Adds a whole curve with its own x axis, from 0, such as the course of one episode."""
        for x, value in enumerate(np.asarray(values, np.float64)):
            self._add(step=x, summary=_Summary(value=[_Summary.Value(tag=tag, simple_value=value)]))

    def histogram(self, tag: str, values: npt.ArrayLike, step: int | None = None) -> None:
        """Adds a histogram of the values."""
        numbers = np.asarray(values, np.float64).ravel()
        if not (numbers := numbers[np.isfinite(numbers)]).size:
            return
        counts, edges = np.histogram(numbers, _HISTOGRAM_BUCKETS)
        histogram = tf.compat.v1.HistogramProto(
            min=numbers.min(),
            max=numbers.max(),
            num=numbers.size,
            sum=numbers.sum(),
            sum_squares=np.square(numbers).sum(),
            bucket_limit=edges[1:],
            bucket=counts,
        )
        self._add_value(step, tag=tag, histo=histogram)

    def text(self, tag: str, text: str, step: int | None = None) -> None:
        """Adds Markdown to the Text tab."""
        metadata = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "text"})
        self._add_value(step, tag=tag, metadata=metadata, tensor=tf.make_tensor_proto(text))

    def image(self, tag: str, file: bytes, step: int | None = None) -> None:
        """Adds a PNG, a JPEG or an animated GIF to the Images tab."""
        width, height = Image.open(io.BytesIO(file)).size
        self._add_value(step, tag=tag, image=_Summary.Image(height=height, width=width, encoded_image_string=file))

    def graph(self, graph: tf.Graph) -> None:
        """Fills the Graphs tab."""
        self._add(step=self._restored_step + 1, graph_def=graph.as_graph_def().SerializeToString())

    def hparams(self, values: Mapping[str, bool | float | str]) -> None:
        """Gives the run its row of the HParams tab."""
        summary = hparams_pb(values, trial_id=str(self._run.path))
        self._add(step=self._restored_step + 1, summary=_Summary.FromString(summary.SerializeToString()))

    @property
    def has_evaluation(self) -> bool:
        """Whether `evaluations.jsonl` has a line for the current step."""
        return self._last_evaluated == self._current_step()

    def evaluation(self, step: int, env_steps: int, scalars: Mapping[str, float]) -> None:
        """Adds scalars that were measured at an earlier step, with their own line of `evaluations.jsonl`."""
        for tag, value in scalars.items():
            self._since_line[tag] = [value]  # The next line of metrics has the latest.
            self._add(step=step, summary=_Summary(value=[_Summary.Value(tag=tag, simple_value=value)]))
        self._last_evaluated = step
        _append(self._run.path / EVALUATIONS, {"step": step, "env_steps": env_steps, **scalars})

    def write_line(self, values: Mapping[str, Any]) -> None:
        """Writes this step's line of `metrics.jsonl`. A second call adds to it, unless it was there at the resume."""
        step = self._current_step()
        if self._line.get("step") == step:
            rewind.rewind_metrics(self._run.metrics, step - 1)
            values = {**self._line, **values}
        elif step <= self._last_line:
            return
        means = {tag: sum(points) / len(points) for tag, points in self._since_line.items()}
        self._last_line = step
        self._since_line.clear()
        self._line = {"step": step, **values, **means}
        _append(self._run.metrics, self._line)

    def complete_line(self) -> None:
        """Adds the scalars that came after this step's line, such as its evaluation, to that line."""
        if self._since_line and self._line.get("step") == self._current_step():
            self.write_line({})

    def flush(self) -> None:
        """Makes the events so far visible to TensorBoard."""
        events, self._events = self._events, []
        try:
            self._writer = self._writer or tf.io.TFRecordWriter(str(self._events_path))
            for event in events:
                self._writer.write(event)
            self._writer.flush()
            self._state[_FLUSHED] = [self._events_path.name, self._events_path.stat().st_size]
        except FileNotFoundError:  # The user has cleared TensorBoard's folder, which stops no training.
            pass
        except tf.errors.OpError as error:
            raise disk_error(self._events_path, error) from None

    def _add_value(self, step: int | None, tag: str, **content: Any) -> None:
        step = max(self._current_step() if step is None else int(step), self._restored_step + 1)
        if step > self._last_steps.get(tag, -1):
            self._last_steps[tag] = step
            self._add(step=step, summary=_Summary(value=[_Summary.Value(tag=tag, **content)]))

    def _add(self, **content: Any) -> None:
        self._events.append(tf.compat.v1.Event(wall_time=time.time(), **content).SerializeToString())

    def _rewind_events(self, run: RunDirectory, files: OwnFiles) -> None:
        """Goes back through the run's own event files, as far as the restored checkpoint."""
        is_private = run.events.resolve() in (run.path.resolve(), (run.path / "events").resolve())
        flushed_name, flushed_size = self._state.get(_FLUSHED, ("", 0))
        last_step = self._restored_step
        for path in sorted(run.events.glob("events.out.tfevents.*"), reverse=True):
            is_early = files.began_unmarked and is_private and _UNMARKED_FILE.fullmatch(path.name)
            if path.name >= flushed_name and (is_early or path.name.endswith(f".run-{files.run_id}")):
                last_step = rewind.rewind_events(path, flushed_size if path.name == flushed_name else 0, last_step)


def _append(path: Path, values: Mapping[str, Any]) -> None:
    plain = {key: np.asarray(value).tolist() for key, value in values.items()}
    line = {key: None if isinstance(item, float) and not math.isfinite(item) else item for key, item in plain.items()}
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
    except OSError as error:
        raise disk_error(path, error) from None
