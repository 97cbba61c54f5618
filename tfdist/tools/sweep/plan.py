"""Which runs a sweep consists of, and the flags and the folder of each."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.console import log
from tfdist.errors import UserError
from tfdist.settings import Sources
from tfdist.settings.fields import flag_text, shell_flags
from tfdist.systems import TRAINERS
from tfdist.tools.experiments import VALIDATIONS
from tfdist.tools.sweep.axes import Axis, parse_axis
from tfdist.tools.sweep.config import DEFAULT_TRIALS, MAX_SEEDS, MAX_SETTINGS, SweepFlags

Setting = Mapping[str, Any]  # The value of each varied flag.

VAL_SEED = 271828  # That of DL2's tuned preset. `dl2_compare` does not draw these traces by default.
# These change no result, so the sweeps of one study may differ in them.
_OF_ONE_LAUNCH = {
    *("device", "open_ports", "trust_code", "recovery_secs", "log_device_placement", "eval_clip"),
    *("startup_timeout", "peer_timeout", "step_timeout", "max_restarts"),
}
_LONGEST_NAME = 100


@dataclasses.dataclass(frozen=True)
class Plan:
    """A sweep's command line, checked. Its settings are numbered from 0, and so are the seeds of each.

    Attributes:
        command: The trainer's.
        fixed: The trainer's flags that all runs share.
        first_seed: That of the first run.
        tag: The score.
        plotted: The flag that `--plot` shows it against.
    """

    command: str
    folder: Path
    flags: SweepFlags
    fixed: Mapping[str, Any]
    axes: tuple[Axis, ...]
    first_seed: int
    tag: str
    plotted: str

    @property
    def is_search(self) -> bool:
        return any(axis.law for axis in self.axes)

    @property
    def size(self) -> int:
        """The number of settings."""
        if self.is_search:
            return self.flags.trials or DEFAULT_TRIALS
        return math.prod(len(axis.values) for axis in self.axes)

    @functools.cached_property
    def diagonal(self) -> list[Setting]:
        """As few settings as have every value, and both ends of every range."""
        count = max((len(axis.values) for axis in self.axes), default=1)
        return [{axis.name: axis.values[index % len(axis.values)] for axis in self.axes} for index in range(count)]

    @functools.cached_property
    def grid(self) -> list[Setting]:
        """Every combination. The diagonal leads, so that the first failures cannot all be due to one bad value."""
        names = [axis.name for axis in self.axes]
        cells = itertools.product(*(axis.values for axis in self.axes))
        ordered = dict.fromkeys([*(tuple(setting.values()) for setting in self.diagonal), *cells])
        return [dict(zip(names, cell, strict=True)) for cell in ordered]

    @property
    def definition(self) -> dict[str, str]:
        """All that the results depend on, as it is typed. More seeds or trials only add to them, and are not here."""
        flags = {**self.fixed, "seed": self.first_seed, "sampler": self.flags.sampler, "prune": self.flags.prune}
        if self.flags.prune or self.flags.sampler != "random":
            flags["tag"] = self.tag
        return {
            "command": self.command,
            "vary": " ".join(shell_flags({"vary": axis.text}) for axis in self.axes),
            **{name: shell_flags({name: value}) for name, value in flags.items() if name not in _OF_ONE_LAUNCH},
        }

    def seed(self, number: int, index: int) -> int:
        """A grid's settings share their seeds. Each draw of a search has its own, so that draws are independent."""
        return self.first_seed + index + (MAX_SEEDS * number if self.is_search else 0)

    def run_folder(self, number: int, setting: Setting, index: int) -> Path:
        name = "_".join([f"{number:03}", *(f"{name}={flag_text(value)}" for name, value in setting.items())])
        return (
            self.folder / re.sub(r"[^A-Za-z0-9_=.,+-]+", "-", name)[:_LONGEST_NAME] / f"seed_{self.seed(number, index)}"
        )

    def run_flags(self, number: int, setting: Setting, index: int) -> dict[str, Any]:
        folder = self.run_folder(number, setting, index)
        return {**self.fixed, **setting, "seed": self.seed(number, index), "run_dir": str(folder)}


def make_plan(command: str, sources: Sources[Any]) -> Plan:
    """The plan of a command line that holds the flags of a sweep and of the trainer `command`."""
    flags, trainer_flags = sources.for_class(SweepFlags).resolve(), TRAINERS[command].settings()
    fixed = sources.for_class(trainer_flags).passed_on()
    if not (folder := fixed.pop("run_dir", "")):
        raise UserError(f"name the study's folder, such as --run_dir=runs/{command}_sweep")
    first_seed = fixed.pop("seed", 1)
    axes = {axis.name: axis for axis in (parse_axis(trainer_flags, command, text) for text in flags.vary)}
    if replaced := {name: fixed.pop(name) for name in axes if name in fixed}:
        log.info(f"--vary takes the place of {shell_flags(replaced)}.")

    def values(name: str) -> tuple[Any, ...]:
        return axes[name].values if name in axes else (fixed.get(name),)

    if hosts := [name for name in ("ps_hosts", "worker_hosts", "job_name") if any(values(name))]:
        raise UserError(
            f"--{hosts[0]}: each run of a sweep stays on one machine. To use several, start the same sweep on each, "
            "with a --run_dir that they share."
        )
    validates = TRAINERS[command].validates
    if validates and values("val_seed") == (None,):  # Or each seed would be scored on traces of its own.
        fixed["val_seed"] = VAL_SEED
    evaluates = all(values("eval_every"))
    tag = flags.tag or ("val_jct" if validates else "eval/return" if evaluates else "episode/return")
    if tag == "val_jct" and 0 in (*values("val_dataset"), *values("val_share")):
        raise UserError("without validation there is no val_jct to score the runs by. Validate, or choose a --tag.")
    if flags.prune and not ((evaluates or validates) and VALIDATIONS.match(tag)):
        raise UserError("--prune goes by evaluations: give --eval_every, and no --tag but one of theirs.")
    if flags.prune and (period := axes.keys() & {"eval_every", "val_interval"}):
        raise UserError(f"--prune compares runs at the same evaluation, so --{min(period)} cannot vary.")
    in_order = tuple(axes[name] for name in sorted(axes))  # So that the order of the flags does not renumber the runs.
    plan = Plan(command, Path(folder).expanduser(), flags, fixed, in_order, first_seed, tag, next(iter(axes), "seed"))
    if not plan.is_search:
        unused = [*(["trials"] if flags.trials else []), *(["sampler"] if flags.sampler != "random" else [])]
        sources.refuse(unused, "is for a search, which needs a range such as --vary=FLAG=loguniform:LOW:HIGH.")
    if plan.size > MAX_SETTINGS:
        raise UserError(
            f"the grid has {plan.size:,} settings, and the limit is {MAX_SETTINGS:,}. Search a range instead."
        )
    trainer_flags.flags()["seed"].check("seed", plan.seed(plan.size - 1, flags.seeds - 1))
    return plan
