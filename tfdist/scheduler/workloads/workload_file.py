"""A user's workload: from a table's cells to the jobs that can be simulated."""

import contextlib
import re
from pathlib import Path

import numpy as np

from tfdist.scheduler.simulator.settings import MAX_JOBS
from tfdist.scheduler.workloads.columns import RESOURCE_LISTS, Columns
from tfdist.scheduler.workloads.formats import workload_records
from tfdist.scheduler.workloads.throughput_file import model_key
from tfdist.scheduler.workloads.workload import Throughputs, Workload
from tfdist.tables.numbers import is_blank
from tfdist.tables.table import Table
from tfdist.tables.text import letters, reading
from tfdist.tables.times import UNITS, parse_duration, parse_times
from tfdist.tables.zones import may_be_repeated_hour

MAX_MEGABYTES = 256

# 501.batch, 501_3.0 and 501+1.extern are steps of sacct's jobs 501, 501_3 and 501+1.
_STEP = re.compile(r"(\d+(?:[_+]\d+)?)\.(?:\d+|(\S+))")
_CUT_SHORT = "has been cut short by sacct. Run it with --parsable2"
_UNFINISHED = {"pending", "running", "suspended", "waiting", "queued", "pd", "r"}
# gres/gpu=2, gres/gpu:a100=2, gpu:2 or gpu:a100:2(IDX:0-1). Old versions of Slurm write 7696487 for gpu.
_GPU_RESOURCE = re.compile(r"(?:gres[/:])?(?:gpu|7696487)(:[^:=(]+?)??(?:[:=](\d+))?(?:\(.*)?")
# As seconds since 1970, the years 2001 and 5138.
_UNIX_TIMES = (1e9, 1e11)
# As a spreadsheet's days since 1900, the years 2000 and 2050.
_SPREADSHEET_DAYS = (36526, 54789)
_MAX_LENGTH = 1e15
_HOUR, _DAY = 3600, 86400
_LONG_AFTER_1970 = 20 * 365 * _DAY


def read_workload(path: str | Path, columns: Columns, throughputs: Throughputs, capacity: int) -> tuple[Workload, str]:
    """The jobs of a file that can run on `capacity` GPUs, and a report of what was read, skipped and ignored."""
    with reading(path, MAX_MEGABYTES) as text:
        records = workload_records(text, columns)
        table = Table(records, columns.find(records.header), MAX_JOBS, "jobs")
        jobs = _Jobs(table, columns, throughputs)
        jobs.skip_steps_and_unfinished()
        jobs.read_gpus(capacity)
        jobs.read_lengths()
        jobs.read_submit_times()
        jobs.skip_never_started()
        workload = jobs.workload(str(path))
    return workload, " ".join([table.report(path, len(workload)), *jobs.notes])


class _Jobs:
    """The rows that are still in, and what has been read of them. Skipped rows' other cells are never parsed."""

    def __init__(self, table: Table, columns: Columns, throughputs: Throughputs) -> None:
        self._table, self._columns, self._throughputs = table, columns, throughputs
        self._values: dict[str, np.ndarray] = {"row": np.arange(len(table))}
        self.notes: list[str] = []
        self._are_dates = False
        # The columns of starts and ends are reported as ignored unless they have decided something.
        self._used = {"end_time"} if "Unknown" in table.cells.get("end_time", ()) else set()
        # In this spelling the names are sacct's own.
        names = set(table.names.values())
        table.is_log = "Submit" in names and bool(names & {"JobID", "JobIDRaw", "AllocTRES", "ReqTRES", "AllocGRES"})

    @property
    def _rows(self) -> list[int]:
        return self._values["row"].tolist()

    def _cells(self, field: str) -> list[str]:
        return [self._table.cell(field, row) for row in self._rows]

    def _form(self, field: str) -> str | None:
        return self._columns.form(field, self._table.names[field])

    def _skip(self, which: np.ndarray | list[bool], reason: str) -> None:
        which = np.asarray(which, bool)
        self._table.skip(self._values["row"][which].tolist(), reason)
        if which.all():
            raise ValueError(f"no job can be simulated. Skipped {self._table.skipped()}.")
        self._values = {name: values[~which] for name, values in self._values.items()}

    def _refuse(self, which: np.ndarray, field: str, problem: str) -> None:
        if which.any():
            row = self._values["row"][which.argmax()]
            raise self._table.error(field, row, f"{self._table.cell(field, row)} {problem}".strip())

    def skip_steps_and_unfinished(self) -> None:
        from_sacct = not {"submit", "elapsed", *RESOURCE_LISTS}.isdisjoint(map(letters, self._table.names.values()))
        has_ids = "name" not in letters(self._table.names.get("id", ""))  # A job may be called 1.5b or c++.
        if from_sacct and has_ids:
            ids = self._cells("id")
            jobs = set(ids)
            # 501.0 without 501 is an id that has been through a spreadsheet.
            steps = [bool(step and (step[2] or step[1] in jobs)) for step in map(_STEP.fullmatch, ids)]
            self._skip(steps, "as job steps")
        ends = zip(self._cells("state"), self._cells("end_time"), strict=True)
        self._skip([state.lower() in _UNFINISHED or end == "Unknown" for state, end in ends], "as pending or running")
        for field in ("id", "gpus") if from_sacct and has_ids else ("gpus",):
            self._refuse(np.array([cell.endswith("+") for cell in self._cells(field)]), field, _CUT_SHORT)

    def read_gpus(self, capacity: int) -> None:
        table, name = self._table, letters(self._table.names["gpus"])

        def count(cell: str) -> float:
            return float(_gpus_in(cell)) if re.search("[a-z][:=]|^gpu$|^7696487:", cell.lower()) else table.number(cell)

        gpus = np.array(table.parse_column("gpus", self._rows, count))
        if name == "plangpu":  # Alibaba's PAI gives percentages of a GPU.
            gpus /= 100
        if "workers" in table.cells:
            gpus *= table.parse_column("workers", self._rows, table.count)
        self._refuse(gpus < 0, "gpus", "is not a number of GPUs")
        self._values["gpus"] = gpus
        self._skip(~(gpus > 0), "with no GPUs")
        largest = self._values["gpus"].max()
        self._skip(
            self._values["gpus"] > capacity,
            f"with more than the {capacity:,} GPUs of --nodes and --gpus_per_node, up to {largest:,.0f}",
        )
        gpus = self._values["gpus"].round(6)
        if parts := np.count_nonzero(gpus % 1):
            self.notes.append(f"Requests for part of a GPU were rounded up: {parts:,}.")
        self._values["gpus"] = np.maximum(np.ceil(gpus), 1).astype(np.int64)

    def read_lengths(self) -> None:
        """Iterations for a job with a table, from its duration if need be. Seconds for any other."""
        table, models = self._table, self._models()
        elastic = np.array([model in self._throughputs for model in models])
        rates = np.ones(len(models))
        for position in np.flatnonzero(elastic):
            counts, gpus = self._throughputs[models[position]], self._values["gpus"][position]
            if gpus not in counts:
                problem = f"--throughputs has no row for {models[position]} on {gpus} GPUs, which this job requests"
                raise table.error("gpus", self._values["row"][position], problem)
            rates[position] = counts[gpus]

        self._values["duration"] = self._durations()
        lengths = self._values["duration"] * rates
        if elastic.any() and "iterations" in table.cells:
            iterations = np.full(len(models), np.nan)
            iterations[elastic] = table.parse_column("iterations", self._values["row"][elastic].tolist(), table.number)
            self._refuse((iterations < 0) | (iterations > _MAX_LENGTH), "iterations", "is not a number of iterations")
            lengths = np.where(np.isnan(iterations), lengths, iterations)
        stranded = np.isnan(lengths) & ~elastic & [not is_blank(cell) for cell in self._cells("iterations")]
        if stranded.any() and not table.cells.keys() & {"duration", "end_time"}:
            position = stranded.argmax()
            problem = f"the job has iterations and no duration, so --throughputs needs its model {models[position]!r}"
            raise table.error("model", self._values["row"][position], problem)
        if not elastic.any():
            table.drop("iterations")
        self._values |= {"length": lengths, "model": np.array(models, object), "elastic": elastic}
        self._skip(lengths < 0, "with an end before the start")
        self._skip(~(self._values["length"] > 0), "with no run time")

    def _models(self) -> list[str]:
        """Each job's model, in the spelling of `--throughputs` if that has it."""
        cells, known = self._cells("model"), {model_key(name): name for name in self._throughputs}
        spellings = {cell: known.get(model_key(cell), str(cell)) for cell in set(cells)}
        return [spellings[cell] for cell in cells]

    def _durations(self) -> np.ndarray:
        table, durations = self._table, np.full(len(self._rows), np.nan)
        if "duration" in table.cells:
            unit = UNITS.get(self._form("duration") or "")
            durations[:] = table.parse_column("duration", self._rows, lambda cell: parse_duration(cell, table, unit))
            self._refuse((durations < 0) | (durations > _MAX_LENGTH), "duration", "is not a duration")
        unknown = np.isnan(durations)
        if unknown.any() and table.cells.keys() >= {"start_time", "end_time"}:
            rows = self._values["row"][unknown].tolist()
            (starts, ends), _ = parse_times(table, ["start_time", "end_time"], rows, self._form_of_starts())
            durations[unknown] = np.subtract(ends, starts)
            self._refuse(durations > _MAX_LENGTH, "end_time", "is too long after the job's start")
            self._used |= {"start_time", "end_time"}
        return durations.round(6)

    def _form_of_starts(self) -> str | None:
        fields = [field for field in ("start_time", "end_time", "submit_time") if field in self._table.names]
        return next(filter(None, map(self._form, fields)), None)

    def read_submit_times(self) -> None:
        """Seconds as they are, and dates as seconds since 1970."""
        form = self._form("submit_time")
        (column,), self._are_dates = parse_times(self._table, ["submit_time"], self._rows, form)
        times = self._values["time"] = np.array(column)
        self._skip(np.isnan(times) | _stands_for_no_time(times), "with no submit time")
        times = self._values["time"]
        if not self._are_dates:
            option = f"--columns=submit_time={self._table.names['submit_time']}"
            self._refuse(times < 0, "submit_time", "is before 0")
            self._refuse(times > _UNIX_TIMES[1], "submit_time", f"is too large. Give its unit, as in {option}:ms")
            like_days = (times > _SPREADSHEET_DAYS[0]) & (times < _SPREADSHEET_DAYS[1])
            if form is None and like_days.all() and (times % 1).any() and 0 < np.ptp(times) < 1000:
                problem = f"could be a spreadsheet's date. Give {option}:days or {option}:seconds"
                self._refuse(like_days, "submit_time", problem)

    def skip_never_started(self) -> None:
        """Logs give such a job no start, or an early one such as 0, from which it would seem to have run until now."""
        submits, never = self._values["time"], np.zeros(len(self._rows), bool)
        if "start_time" in self._table.cells:
            # Beside durations, a column that is called "start" may hold anything.
            with contextlib.suppress(ValueError):
                (starts,), _ = parse_times(self._table, ["start_time"], self._rows, self._form_of_starts())
                never = self._lack_a_start(np.array(starts)) | self._start_too_early(np.array(starts))
        if never.any():
            self._used.add("start_time")
        since_1970 = (submits > _LONG_AFTER_1970) & (self._values["duration"] >= submits - _DAY)
        self._skip(never | since_1970, "as never started")
        self._table.drop(*{"start_time", "end_time"} - self._used)

    def _lack_a_start(self, starts: np.ndarray) -> np.ndarray:
        """A row that leaves both the start and the end empty says nothing, and goes by its duration."""
        cells = zip(self._cells("start_time"), self._cells("end_time"), strict=True)
        said = [start.lower() in ("none", "unknown") or (is_blank(start) and not is_blank(end)) for start, end in cells]
        return (np.array(said) & np.isfinite(starts).any()) | _stands_for_no_time(starts) | (starts < 0)

    def _start_too_early(self, starts: np.ndarray) -> np.ndarray:
        submits, cells = self._values["time"], self._cells("submit_time")
        known = np.isfinite(starts) & ~_stands_for_no_time(starts)
        early = known & (starts < submits - 1)  # One of the two may have been rounded.
        for position in np.flatnonzero(early & (starts >= submits - _HOUR) & self._are_dates):
            early[position] = not may_be_repeated_hour(cells[position], submits[position])
        # If it is so for most jobs, then the two columns are on different clocks.
        is_usual = early.sum() > known.sum() / 2 and early.sum() >= min(known.sum(), 5)
        return early & (not is_usual)

    def workload(self, name: str) -> Workload:
        times = self._values["time"]
        if self._are_dates or times.min() > _UNIX_TIMES[0]:
            times = (times - times.min()).round(3)
        self._values["time"] = times.round(6)
        order = np.argsort(self._values["time"], kind="stable")
        self._values = {name: values[order] for name, values in self._values.items()}
        ids = [str(cell or row + 1) for cell, row in zip(self._cells("id"), self._rows, strict=True)]
        if repeats := len(ids) - len(set(ids)):
            self.notes.append(f"Rows that repeat an id count as jobs of their own: {repeats:,}.")
        values = self._values
        if self._throughputs and not values["elastic"].all():
            rigid = values["model"][~values["elastic"]]
            examples = ", ".join(map(repr, sorted(set(rigid))[:5]))
            self.notes.append(f"Jobs with no table, which keep their size: {len(rigid):,} (models {examples}).")
        models = values["model"].tolist()
        return Workload(name, ids, values["time"], values["gpus"], models, values["length"], self._throughputs)


def _stands_for_no_time(times: np.ndarray) -> np.ndarray:
    """Among today's times, 0 is no value, and so is the start of 1970 in any time zone."""
    return (times < _DAY) & (times > _LONG_AFTER_1970).any()


def _gpus_in(resources: str) -> int:
    """The GPUs in one of Slurm's lists. It gives their total, their number by type, or both."""
    found = [match for part in resources.lower().split(",") if (match := _GPU_RESOURCE.fullmatch(part.strip()))]
    totals = [match for match in found if not match[1]]
    return sum(int(match[2] or 1) for match in totals or found)
