"""A table of how fast each model trains on each number of GPUs."""

import re
import unicodedata
from pathlib import Path

from tfdist.console import log
from tfdist.scheduler.workloads.workload import Throughputs
from tfdist.tables.table import find_table
from tfdist.tables.text import letters, reading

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
        if (rows := table.values.drop_duplicates()).empty:
            raise ValueError(f"no throughputs. Skipped {table.skipped()}.")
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
