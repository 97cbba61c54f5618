"""A table of how fast each model trains on each number of GPUs."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tfdist.console import log
from tfdist.scheduler.workloads.workload import Throughputs
from tfdist.tables.numbers import is_blank
from tfdist.tables.records import NoHeaderError, find_records
from tfdist.tables.table import Table, find_columns
from tfdist.tables.text import reading

MAX_COUNT = 4096
MAX_MODELS = 2000
_MAX_ROWS = 200_000
_USUAL = {
    "model": "model modelname application jobtype name",
    "gpus": "gpus numgpus numgpu gpunum gpucount ngpus numberofgpus gpu scalefactor numreplicas workers numworkers",
    "iterations_per_second": "iterationspersecond iterationspersec iterationss iterspersecond iterspersec iterss its "
    "stepspersecond stepspersec stepss throughput throughputits throughputiterss throughputstepss speed rate",
    "seconds_per_iteration": "secondsperiteration secondsperstep steptime steptimes iterationtime iterationtimes "
    "itertime",
}
_NAMES = {field: names.split() for field, names in _USUAL.items()}


def read_throughputs(path: str | Path) -> Throughputs:
    """Parses the table, and says what it read. A count whose speed is blank or 0 is one that the model cannot use."""
    with reading(path, max_megabytes=16) as text:
        try:
            records = find_records(text, _missing)
        except NoHeaderError as error:
            raise ValueError(f"{error} --throughputs needs a row for each model and number of GPUs.") from None
        table = Table(records, find_columns(records.header, _NAMES), _MAX_ROWS, "throughputs")
        if "iterations_per_second" in table.cells:
            table.drop("seconds_per_iteration")
        throughputs = _throughputs(table)
        if not throughputs:
            raise ValueError(f"no throughputs. Skipped {table.skipped()}.")
        if len(throughputs) > MAX_MODELS:
            raise ValueError(f"{len(throughputs):,} models; the limit is {MAX_MODELS:,}.")
    log.info(table.report(path, sum(map(len, throughputs.values()))))
    return throughputs


def model_key(name: str) -> str:
    """What tells models apart: ResNet-50 is resnet50, but qwen-1.5 is not qwen-15, nor unet++ unet."""
    name = re.sub(r"(?<=\d)[\W_]+(?=\d)", "+", unicodedata.normalize("NFKC", name).lower())
    return re.sub(r"[^\w+]|_", "", name) or name


def _missing(header: Sequence[str]) -> list[str]:
    columns = set(find_columns(header, _NAMES))
    if "seconds_per_iteration" in columns:
        columns.add("iterations_per_second")
    return [field for field in ("model", "gpus", "iterations_per_second") if field not in columns]


def _throughputs(table: Table) -> Throughputs:
    field = "iterations_per_second" if "iterations_per_second" in table.cells else "seconds_per_iteration"
    throughputs: dict[str, dict[int, float]] = {}
    spellings: dict[str, str] = {}
    for row in range(len(table)):
        model, count = table.parse("model", row, str), table.parse("gpus", row, table.count)
        model = spellings.setdefault(model_key(model), model)
        number = 0.0 if is_blank(table.cell(field, row)) else table.parse(field, row, table.number)
        if number == 0:
            table.skip([row], "with no speed")
            continue
        if not 1 <= count <= MAX_COUNT:
            raise table.error("gpus", row, f"{count} is not from 1 to {MAX_COUNT}")
        if not 1e-12 <= number <= 1e12:
            raise table.error(field, row, f"{table.cell(field, row)} is not from 1e-12 to 1e12")
        rate = number if field == "iterations_per_second" else 1 / number
        if throughputs.setdefault(model, {}).setdefault(count, rate) != rate:
            raise table.error(field, row, f"a second speed for {model} on {count} GPUs. Keep one.")
    return throughputs
