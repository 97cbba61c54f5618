"""`tfdist dl2_compare`: the same jobs through every scheduler."""

import json

from tfdist.console import show
from tfdist.dl2.compare_config import CompareConfig
from tfdist.dl2.comparison import general, original
from tfdist.dl2.comparison.jobs_file import JobsFile
from tfdist.dl2.comparison.plot import Plot
from tfdist.errors import UserError


def main(config: CompareConfig) -> None:
    """Prints every scheduler's figures. One that fails is left out, and reported as an error at the end."""
    config.check_simulator()
    plot = Plot(config.plot) if config.plot else None
    inputs = [config.workload, config.throughputs, config.trace, config.speed_file]
    jobs_file = JobsFile(config.jobs_out, inputs) if config.jobs_out else None
    comparison = original.compare(config) if config.workload is None else general.compare(config)
    if comparison.results:
        show(json.dumps(comparison.figures) if config.json else comparison.table)
        if jobs_file:
            jobs_file.save(comparison)
        if plot:
            plot.save(comparison)
    if comparison.failures:
        raise UserError("\n".join(comparison.failures))
