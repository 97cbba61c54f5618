"""The picture of `dl2_compare --plot`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tfdist.envs.scheduling.models import MODEL_NAMES
from tfdist.envs.scheduling.settings import SimulatorSettings
from tfdist.envs.scheduling.simulation import Outcome
from tfdist.envs.scheduling.traces import Trace
from tfdist.errors import UserError


class Plot:
    """A figure for one file. The path and the install are checked at once, before any scheduler has run."""

    def __init__(self, path: str) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise UserError('--plot needs matplotlib: run pip install ".[plot]" in the tfdist folder.') from None
        self._path = Path(path).expanduser()
        self._figure = Figure(figsize=(12, 8), layout="constrained")
        if self._path.suffix[1:].lower() not in self._figure.canvas.get_supported_filetypes():
            raise UserError(f"--plot={path}: the name must end in an image format, such as .png, .svg or .pdf.")
        if not self._path.parent.is_dir():
            raise UserError(f"--plot={path}: there is no folder {self._path.parent}.")

    def save(self, settings: SimulatorSettings, traces: Sequence[Trace], outcomes: Mapping[str, list[Outcome]]) -> None:
        """Draws the JCTs of all traces' jobs, and the first trace's use of the cluster."""
        (spread, by_model), (cpus, gpus) = self._figure.subplots(2, 2)
        models = np.array([job.model for trace in traces for job in trace])
        present = np.unique(models)
        capacity = settings.cluster_num_nodes * settings.num_resr_slots
        for place, (name, runs) in enumerate(outcomes.items()):
            colour, width = ("black", 2.2) if name == "DL2" else (f"C{place}", 1.3)
            jcts = np.concatenate([run.job_jcts for run in runs])
            spread.ecdf(jcts, color=colour, linewidth=width, label=f"{name}: mean {jcts.mean():.1f}")
            offset = 0.8 * (place + 0.5) / len(outcomes) - 0.4
            means = [jcts[models == model].mean() for model in present]
            by_model.barh(np.arange(len(present)) + offset, means, 0.8 / len(outcomes), color=colour)
            for axes, resource in ((cpus, "cpus"), (gpus, "gpus")):
                axes.stairs(100 * runs[0].slots[resource] / capacity, baseline=None, color=colour, linewidth=width)
        spread.set(title="Job completion time", xlabel="Slots", ylabel="Share of jobs finished", xscale="log")
        spread.legend(loc="upper left")
        by_model.set(title="Mean job completion time by model", xlabel="Slots")
        by_model.set_yticks(range(len(present)), [MODEL_NAMES[model] for model in present])
        by_model.invert_yaxis()
        for axes, resource in ((cpus, "CPUs"), (gpus, "GPUs")):
            which = " (first trace)" if len(traces) > 1 else ""
            axes.set(title=f"{resource} in use{which}", xlabel="Slot", ylabel="% of the cluster", ylim=(0, 104))
        try:
            self._figure.savefig(self._path, dpi=90)
        except OSError as error:
            raise UserError(f"cannot write {self._path}: {error.strerror}") from None
