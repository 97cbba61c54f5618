"""A user's files for the general cluster: the jobs of a workload, and their throughputs. This loads pandas."""

import contextlib
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from tfdist.console import log
from tfdist.scheduler.config import MAX_JOBS
from tfdist.scheduler.workloads.columns import RESOURCE_LISTS, Columns
from tfdist.scheduler.workloads.formats import workload_records
from tfdist.scheduler.workloads.workload import Throughputs, Workload
from tfdist.tables.table import Table, find_table, is_blank
from tfdist.tables.text import letters, reading
from tfdist.tables.times import may_be_repeated_hour, read_durations, read_times

MAX_MEGABYTES = 256

# 501.batch, 501_3.0 and 501+1.extern are steps of sacct's jobs 501, 501_3 and 501+1.
_STEP = re.compile(r"^(?P<job>\d+(?:[_+]\d+)?)\.(?:\d+|(?P<name>\S+))$")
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
        jobs = _JobReader(table, columns, throughputs)
        jobs.skip_steps_and_unfinished()
        jobs.read_gpus(capacity)
        jobs.read_lengths()
        jobs.read_submit_times()
        jobs.skip_never_started()
        workload = jobs.workload(str(path))
    return workload, " ".join([table.report(path, len(workload)), *jobs.notes])


class _JobReader:
    """Reads one field after another into `table.values`. The other cells of a skipped row are never parsed."""

    def __init__(self, table: Table, columns: Columns, throughputs: Throughputs) -> None:
        self._table, self._columns, self._throughputs = table, columns, throughputs
        self.notes: list[str] = []
        self._are_dates = False
        # The columns of starts and ends are reported as ignored unless they have decided something.
        self._used = {"end_time"} if (table["end_time"] == "Unknown").any() else set()
        # Names in exactly this spelling show that sacct wrote the file, and that no person has edited it.
        names = set(table.names.values())
        table.is_log = "Submit" in names and bool(names & {"JobID", "JobIDRaw", "AllocTRES", "ReqTRES", "AllocGRES"})
        table.values["position"] = np.arange(1, len(table.values) + 1)

    def _form(self, field: str) -> str | None:
        return self._columns.form(field, self._table.names[field])

    def skip_steps_and_unfinished(self) -> None:
        table = self._table
        from_sacct = not {"submit", "elapsed", *RESOURCE_LISTS}.isdisjoint(map(letters, table.names.values()))
        has_ids = "name" not in letters(table.names.get("id", ""))  # A job may be called 1.5b or c++.
        if from_sacct and has_ids:
            steps = table["id"].str.extract(_STEP)
            # Without a job 501, the id 501.0 is no step, but a number that a spreadsheet has saved with a point.
            table.skip(steps["name"].notna() | steps["job"].isin(table["id"]), "as job steps")
        is_unfinished = table["state"].str.lower().isin(_UNFINISHED) | (table["end_time"] == "Unknown")
        table.skip(is_unfinished, "as pending or running")
        for field in ("id", "gpus") if from_sacct and has_ids else ("gpus",):
            table.refuse(table[field].str.endswith("+"), field, _CUT_SHORT)

    def read_gpus(self, capacity: int) -> None:
        table = self._table
        gpus = table.numbers(table["gpus"], _gpus_in)
        if letters(table.names["gpus"]) == "plangpu":  # Alibaba's PAI gives percentages of a GPU.
            gpus /= 100
        if "workers" in table.names:
            gpus *= table.counts("workers", required=False)
        table.refuse(gpus < 0, "gpus", "is not a number of GPUs")
        table.values["gpus"] = gpus
        table.skip(~(gpus > 0), "with no GPUs")
        reason = f"with more than the {capacity:,} GPUs of --nodes and --gpus_per_node, up to {gpus.max():,.0f}"
        table.skip(table.values["gpus"] > capacity, reason)
        gpus = table.values["gpus"].round(6)
        if parts := np.count_nonzero(gpus % 1):
            self.notes.append(f"Requests for part of a GPU were rounded up: {parts:,}.")
        table.values["gpus"] = np.ceil(gpus).clip(lower=1).astype(np.int64)

    def read_lengths(self) -> None:
        """Iterations for a job with a table, from its duration if need be. Seconds for any other."""
        table, models = self._table, self._models()
        elastic, rates = models.isin(self._throughputs), {}
        for row, model, gpus in zip(models.index[elastic], models[elastic], table.values["gpus"][elastic], strict=True):
            if gpus not in self._throughputs[model]:
                problem = f"--throughputs has no row for {model} on {gpus} GPUs, which this job requests"
                raise table.error("gpus", row, problem)
            rates[row] = self._throughputs[model][gpus]

        durations = self._durations()
        iterations = table.numbers(table["iterations"].where(elastic, ""))
        table.refuse((iterations < 0) | (iterations > _MAX_LENGTH), "iterations", "is not a number of iterations")
        lengths = iterations.fillna(durations * pd.Series(rates, models.index, float).fillna(1))
        stranded = lengths.isna() & ~elastic & ~is_blank(table["iterations"])
        if stranded.any() and not table.names.keys() & {"duration", "end_time"}:
            row = stranded.idxmax()
            problem = f"the job has iterations and no duration, so --throughputs needs its model {models[row]!r}"
            raise table.error("model", row, problem)
        if not elastic.any():
            table.drop("iterations")
        table.values = table.values.assign(duration=durations, length=lengths, model=models, elastic=elastic)
        table.skip(lengths < 0, "with an end before the start")
        table.skip(~(table.values["length"] > 0), "with no run time")

    def _models(self) -> pd.Series:
        """Each job's model, in the spelling of `--throughputs` if that has it."""
        cells, known = self._table["model"], {model_key(name): name for name in self._throughputs}
        return cells.map({cell: known.get(model_key(cell), cell) for cell in cells.unique()})

    def _durations(self) -> pd.Series:
        table = self._table
        durations = read_durations(
            table, table["duration"], self._form("duration") if "duration" in table.names else None
        )
        table.refuse((durations < 0) | (durations > _MAX_LENGTH), "duration", "is not a duration")
        if (unknown := durations.isna()).any() and table.names.keys() >= {"start_time", "end_time"}:
            columns = [table["start_time"][unknown], table["end_time"][unknown]]
            (starts, ends), _ = read_times(table, columns, self._form_of_starts())
            durations = durations.fillna(ends - starts)
            table.refuse(durations.abs() > _MAX_LENGTH, "end_time", "is too long after the job's start")
            self._used |= {"start_time", "end_time"}
        return durations.round(6)

    def _form_of_starts(self) -> str | None:
        fields = [field for field in ("start_time", "end_time", "submit_time") if field in self._table.names]
        return next(filter(None, map(self._form, fields)), None)

    def read_submit_times(self) -> None:
        """Seconds as they are, and dates as seconds since 1970."""
        table, form = self._table, self._form("submit_time")
        (times,), self._are_dates = read_times(table, [table["submit_time"]], form)
        table.values["time"] = times
        table.skip(times.isna() | _stands_for_no_time(times), "with no submit time")
        times = table.values["time"]
        if not self._are_dates:
            option = f"--columns=submit_time={table.names['submit_time']}"
            table.refuse(times < 0, "submit_time", "is before 0")
            table.refuse(times > _UNIX_TIMES[1], "submit_time", f"is too large. Give its unit, as in {option}:ms")
            like_days = times.between(*_SPREADSHEET_DAYS)
            if form is None and like_days.all() and (times % 1).any() and 0 < np.ptp(times) < 1000:
                problem = f"could be a spreadsheet's date. Give {option}:days or {option}:seconds"
                table.refuse(like_days, "submit_time", problem)

    def skip_never_started(self) -> None:
        """Logs give such a job no start, or an early one such as 0, from which it would seem to have run until now."""
        table, submits = self._table, self._table.values["time"]
        never = (submits > _LONG_AFTER_1970) & (table.values["duration"] >= submits - _DAY)
        if "start_time" in table.names:
            # Beside durations, a column that is called "start" may hold anything.
            with contextlib.suppress(ValueError):
                (starts,), _ = read_times(table, [table["start_time"]], self._form_of_starts())
                if (by_start := self._lack_a_start(starts) | self._start_too_early(starts)).any():
                    self._used.add("start_time")
                    never |= by_start
        table.skip(never, "as never started")
        table.drop(*{"start_time", "end_time"} - self._used)

    def _lack_a_start(self, starts: pd.Series) -> pd.Series:
        """The jobs whose start says that there was none. One with neither a start nor an end keeps its duration."""
        start, end = self._table["start_time"], self._table["end_time"]
        said = start.str.lower().isin(["none", "unknown"]) | (is_blank(start) & ~is_blank(end))
        return (said & starts.notna().any()) | _stands_for_no_time(starts) | (starts < 0)

    def _start_too_early(self, starts: pd.Series) -> pd.Series:
        submits, cells = self._table.values["time"], self._table["submit_time"]
        known = starts.notna() & ~_stands_for_no_time(starts)
        early = known & (starts < submits - 1)  # One of the two may have been rounded.
        for row in early.index[early & (starts >= submits - _HOUR) & self._are_dates]:
            early[row] = not may_be_repeated_hour(cells[row], submits[row])
        # If most jobs start before they are submitted, then the two columns are on different clocks.
        is_usual = early.sum() > known.sum() / 2 and early.sum() >= min(known.sum(), 5)
        return early & (not is_usual)

    def workload(self, name: str) -> Workload:
        times = self._table.values["time"]
        if self._are_dates or times.min() > _UNIX_TIMES[0]:
            times = (times - times.min()).round(3)
        jobs = self._table.values.assign(time=times.round(6), id=self._table["id"]).sort_values("time", kind="stable")
        ids = [cell or str(position) for cell, position in zip(jobs["id"].tolist(), jobs["position"], strict=True)]
        if repeats := len(ids) - len(set(ids)):
            self.notes.append(f"Rows that repeat an id count as jobs of their own: {repeats:,}.")
        if self._throughputs and len(rigid := jobs["model"][~jobs["elastic"]]):
            examples = ", ".join(map(repr, sorted(set(rigid))[:5]))
            self.notes.append(f"Jobs with no table, which keep their size: {len(rigid):,} (models {examples}).")
        submit_times, gpus, lengths = (jobs[column].to_numpy(copy=True) for column in ("time", "gpus", "length"))
        return Workload(name, ids, submit_times, gpus, jobs["model"].tolist(), lengths, self._throughputs)


def _stands_for_no_time(times: pd.Series) -> pd.Series:
    """Among today's times, 0 is no value, and so is the start of 1970 in any time zone."""
    return (times < _DAY) & (times > _LONG_AFTER_1970).any()


def _gpus_in(resources: str) -> float | None:
    """The GPUs in one of Slurm's lists, which gives their total, their number by type, or both. None for other text."""
    if not re.search("[a-z][:=]|^gpu$|^7696487:", resources.lower()):
        return None
    found = [match for part in resources.lower().split(",") if (match := _GPU_RESOURCE.fullmatch(part.strip()))]
    totals = [match for match in found if not match[1]]
    return sum(float(match[2] or 1) for match in totals or found)


# A table of throughputs says how fast each model trains on each number of GPUs.
MAX_COUNT = 4096
MAX_MODELS = 2000
_MAX_ROWS = 200_000
_RATES = (
    "iterationspersecond iterationspersec iterationss iterspersecond iterspersec iterss its stepspersecond stepspersec "
    "stepss throughput throughputits throughputiterss throughputstepss speed rate"
)
_STEP_TIMES = "secondsperiteration secondsperstep steptime steptimes iterationtime iterationtimes itertime"
_USUAL = {
    "model": "model modelname application jobtype name",
    "gpus": "gpus numgpus numgpu gpunum gpucount ngpus numberofgpus gpu scalefactor numreplicas workers numworkers",
    "speed": f"{_RATES} {_STEP_TIMES}",
}
_NAMES = {field: names.split() for field, names in _USUAL.items()}
_ADVICE = "--throughputs needs the iterations_per_second of each model on each number of GPUs."


def read_throughputs(path: str | Path) -> Throughputs:
    """Parses the table, and says what it read. A count whose speed is blank or 0 is one that the model cannot use."""
    with reading(path, max_megabytes=16) as text:
        table = find_table(text, _NAMES, list(_NAMES), _MAX_ROWS, "throughputs", _ADVICE)
        keys = table.convert(table["model"], model_key, required=True)
        table.values = table.values.assign(
            model=table["model"].groupby(keys).transform("first"),
            gpus=table.counts("gpus"),
            speed=table.numbers(table["speed"]).fillna(0),
        )
        table.skip(table.values["speed"] == 0, "with no speed")
        rows = table.values.drop_duplicates()
        table.refuse(~rows["gpus"].between(1, MAX_COUNT), "gpus", f"is not from 1 to {MAX_COUNT}")
        table.refuse(~rows["speed"].between(1e-12, 1e12), "speed", "is not from 1e-12 to 1e12")
        is_inverse = letters(table.names["speed"]) in _STEP_TIMES.split()
        throughputs: dict[str, dict[int, float]] = {}
        for row, model, gpus, speed in rows.itertuples():
            if gpus in throughputs.setdefault(model, {}):
                raise table.error("speed", row, f"a second speed for {model} on {gpus} GPUs. Keep one.")
            throughputs[model][gpus] = 1 / speed if is_inverse else speed
        if len(throughputs) > MAX_MODELS:
            raise ValueError(f"{len(throughputs):,} models; the limit is {MAX_MODELS:,}.")
    log.info(table.report(path, len(rows)))
    return throughputs


def model_key(name: str) -> str:
    """What tells models apart: ResNet-50 is resnet50, but qwen-1.5 is not qwen-15, nor unet++ unet."""
    name = re.sub(r"(?<=\d)[\W_]+(?=\d)", "+", unicodedata.normalize("NFKC", name).lower())
    return re.sub(r"[^\w+]|_", "", name) or name
