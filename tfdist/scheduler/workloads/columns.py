"""Which column of a workload is which: by its usual names, or by `--columns`."""

from collections.abc import Sequence

from tfdist.errors import UserError
from tfdist.settings import suggest
from tfdist.tables.text import find_columns, letters
from tfdist.tables.times import DATE_ORDERS, UNITS

# Slurm's lists of resources, such as cpu=8,gres/gpu=2.
RESOURCE_LISTS = ["allocgres", "reqgres", "alloctres", "reqtres", "gres", "tres"]
# Columns of GPUs for each worker or node, and the names of what multiplies them.
_PER_WORKER = {
    "gpurequest": "workernum",
    "plangpu": "instnum",
    "gpusperworker": "workers numworkers",
    "gpuspernode": "nodes numnodes nnodes",
}
# Each field's usual names, as `letters` writes them. If a file has several, the earlier one here wins.
_USUAL = {
    "id": "id jobid jobidraw jobnumber job jobname name uuid taskid podname",
    "submit_time": "submittime submit submittedtime submitted submissiontime submission submittedat submitdate "
    "submissiondate submittimestamp timesubmit subtime arrivaltime arrival arrived creationtime createtime createdat "
    "created queuedat queuedtime releasetime timestamp time datetime date",
    "gpus": "gpus numgpus numgpu gpunum gpucount ngpus ngpu numberofgpus requestedgpus gpusrequested gpurequested "
    f"requestedgpu reqgpus allocgpus gpu scalefactor numreplicas {' '.join([*_PER_WORKER, *RESOURCE_LISTS])}",
    "duration": "duration runtime elapsedraw elapsed elapsedtime executiontime exectime runningtime jobduration "
    "realduration wallclock walltime seconds minutes hours",
    "iterations": "iterations iteration numiterations totaliterations iters numiters totalsteps numsteps steps",
    "model": "model modelname application jobtype",
    "start_time": "starttime start started startedat timestart scheduledtime",
    "end_time": "endtime end ended endedat timeend finishtime finished finishedat deletiontime",
    "state": "state status jobstate",
    "workers": "",
}
_TIMES = ("submit_time", "duration", "start_time", "end_time")
# What may follow the name of a time, as in "Duration (min)" or "arrival_in_hours", and the unit that it means.
_SUFFIXES: dict[str, str | None] = {"": None, "utc": None, "unix": None, "epoch": None, "hhmmss": None}
_SUFFIXES |= {prefix + unit: unit for unit in UNITS for prefix in ("", "in")}
_NAMES = {field: names.split() for field, names in _USUAL.items()}
_TIME_NAMES = {
    field: {name + suffix: unit for name in _NAMES[field] for suffix, unit in _SUFFIXES.items()} for field in _TIMES
}
# sacct writes a short Elapsed as MM:SS.
_TIME_NAMES["duration"] |= {"elapsed": "seconds", "minutes": "minutes", "hours": "hours"}
_NAMES |= {field: list(names) for field, names in _TIME_NAMES.items()}


class Columns:
    """The user's `--columns`, such as ("gpus=Cards", "duration=Wall:minutes"), on top of the usual names."""

    def __init__(self, options: Sequence[str]) -> None:
        self._given: dict[str, str] = {}
        self._forms: dict[str, str] = {}
        for option in options:
            left, equals, right = (part.strip() for part in option.partition("="))
            fields = {letters(field): field for field in _USUAL}
            if letters(left) not in fields and letters(right) in fields:
                left, right = right, left
            if not equals or not (field := fields.get(letters(left))):
                raise UserError(
                    f"--columns={option}: write FIELD=COLUMN, where FIELD is one of {', '.join(_USUAL)}."
                    + suggest(left, _USUAL)
                )
            if field in self._given:
                raise UserError(f"--columns names two columns for {field}.")
            name, colon, form = right.rpartition(":")
            if colon and field in _TIMES and form.lower() in (*UNITS, *DATE_ORDERS):
                right, self._forms[field] = name, form.lower()
            self._given[field] = right

    @property
    def width(self) -> int:
        """If columns are given by their numbers, for a file without a header, the largest. Otherwise 0."""
        names = [name for name in self._given.values() if name]
        return max(map(int, names)) if names and all(map(str.isdecimal, names)) else 0

    def find(self, header: Sequence[str]) -> dict[str, int]:
        """Each field's position."""
        written = [name.strip() for name in header]
        columns = find_columns(header, {field: [letters(name)] for field, name in self._given.items() if name})
        columns |= {field: written.index(name) for field, name in self._given.items() if name and name in written}
        others = ["" if place in columns.values() else name for place, name in enumerate(header)]
        usual = {field: names for field, names in _NAMES.items() if field not in self._given}
        columns |= find_columns(others, usual)
        if "gpus" in columns and "workers" not in self._given:
            columns |= find_columns(others, {"workers": _PER_WORKER.get(letters(header[columns["gpus"]]), "").split()})
        return {field: columns[field] for field in _USUAL if field in columns}

    def missing(self, header: Sequence[str]) -> list[str]:
        """What a header lacks."""
        columns = self.find(header)
        absent = [repr(name) for field, name in self._given.items() if name and field not in columns]
        known = {*columns, *(field for field, name in self._given.items() if name)}
        absent += [field for field in ("submit_time", "gpus") if field not in known]
        if not (known & {"duration", "iterations"} or known >= {"start_time", "end_time"}):
            absent.append("duration or iterations")
        return absent

    def form(self, field: str, name: str) -> str | None:
        """The unit or the order of dates of a time's column, as far as the user or the column's name says."""
        if form := self._forms.get(field) or _TIME_NAMES[field].get(letters(name)):
            return form
        last_word = "".join(character if character.isalnum() else " " for character in name.lower()).split()[-1:]
        return last_word[0] if field in self._given and last_word and last_word[0] in UNITS else None
