"""The original's outputs: a checkpoint for each network, the settings and curves as text, and its TensorBoard tags.

A point of a tag is the mean over one exchange of weights.
"""

import functools
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdist.checkpoint import paths, writer
from tfdist.dl2.config import POLICY, VALUE, DL2Config
from tfdist.dl2.simulator.simulation import TraceOutcome, mean_figures
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.training.hooks import Hook, passed
from tfdist.training.session import Session
from tfdist.training.system import Report

_SAVED = "dl2_saved"
_LENGTHS = "dl2_log_lengths"
_GROWING = ("sl_validation", "rl_validation", "rl_train_jct", "rl_train_makespan", "DL2_JCTs", "DL2_states")


class LogFiles:
    """Text files in the folder of the logs. In a `--run_dir`, a resume cuts each back to the restored step."""

    def __init__(self, session: Session) -> None:
        config: DL2Config = session.config
        self._files = session.files
        self._directory = _made(session.run_dir if config.run_dir else Path(config.experiment_name or "backup"))
        # Without --run_dir, other runs may append to the same files, so those are never cut back.
        self._lengths: dict[str, int] = session.state.setdefault(_LENGTHS, {}) if config.run_dir else {}
        for path in (self._directory / f"{stem}.txt" for stem in _GROWING if config.run_dir):
            self._lengths.setdefault(path.name, path.stat().st_size if path.exists() else 0)

    def write(self, name: str, lines: list[str]) -> None:
        """Writes a file, or replaces the run's own."""
        self._files.write_text(self._directory / name, "".join(f"{line}\n" for line in lines))

    def append(self, name: str, line: str) -> None:
        """Adds a line."""
        path = self._directory / name
        try:
            with path.open("ab") as file:
                file.truncate(min(self._lengths.get(name, file.tell()), file.tell()))
                file.write(f"{line}\n".encode())
            if name in self._lengths:
                self._lengths[name] = path.stat().st_size
        except OSError as error:
            raise writer.disk_error(path, error) from None


class OriginalFilesHook(Hook):
    """Writes the settings, `{policy,value}_<mode>_<tasks>_<step>.ckpt`, and the training episodes' figures."""

    def after_create_session(self, session: Session) -> None:
        config: DL2Config = session.config
        self._logs = LogFiles(session)
        self._models = _made(session.run_dir if config.run_dir else Path(config.model_dir))
        self._saved_step = session.step
        modes = config.training_mode.lower().split("+")
        pattern = re.compile(rf"(policy|value)_({'|'.join(modes)})_(ps_)?worker_\d+\.ckpt")
        others = [prefix for prefix in paths.in_directory(self._models) if pattern.fullmatch(prefix.name)]
        if others and not session.resumed:
            raise UserError(f"{others[0]} is from another run, and this one could overwrite it. Choose a --run_dir.")
        for mode in modes:
            settings = config.phase(mode.upper())
            lines = [f"{name.upper():<29} {getattr(settings, name)!s:<100}\n" for name in config.flags()]
            session.files.write_text(self._models / f"{mode}_model.config", "\n".join([*lines, ""]))
        self._logs.write("config.md", lines)
        if not session.resumed:
            session.summaries.text("Config", "\n".join(" ".join(line.split()) + "\n" for line in lines))

    def after_run(self, session: Session, report: Report) -> None:
        mode = session.config.mode_after(session.step - 1)
        if mode == "RL" and any(result["episodes"] for result in report.data):
            for name, tag in (("jct", "Central JCT"), ("makespan", "Central Makespan")):
                self._logs.append(f"rl_train_{name}.txt", f"step {session.step}: {report.scalars[tag]}")
        if session.config.is_due(session.step, session.config.phase(mode).checkpoint_interval):
            self._save(session)

    def end(self, session: Session) -> None:
        if not session.restarting:
            self._save(session)

    def _save(self, session: Session) -> None:
        if session.step == self._saved_step:
            return
        config: DL2Config = session.config
        self._saved_step, mode = session.step, config.mode_after(session.step - 1)
        for scope in config.trained_scopes(mode):
            if scope == VALUE and not config.save_value_model:
                continue
            stem = f"{scope.removesuffix('_net')}_{mode.lower()}_{'ps_worker' if config.ps_worker else 'worker'}"
            steps = session.state.setdefault(_SAVED, {}).setdefault(stem, [])
            steps.append(session.step)
            path = (self._models / f"{stem}_{session.step}.ckpt").resolve()
            session.save(str(path), functools.partial(_only, scope))
            while 0 < config.max_num_checkpoints < len(steps):
                oldest = (self._models / f"{stem}_{steps.pop(0)}.ckpt").resolve()
                session.files.remove_checkpoint(session.files.checkpoint(oldest))


def _only(scope: str, arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if name.startswith(f"{scope}/")}


def _made(directory: Path) -> Path:
    directory = directory.expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot use the folder {directory}: {error.strerror}") from None
    return directory


Result = Mapping[str, Any]

# Each figure's tag for the mean over all agents, and its tag for one agent in RL.
_TAGS = {
    "entropy": ("Central Policy Entropy", "Policy Entropy"),
    "policy_loss": ("Central Policy Loss", "Policy Loss"),
    "value_loss": ("Central Value Loss", "Value Loss"),
    "errors": ("Central TD Loss / Advantage", "TD Loss"),
    "rewards": ("Central Batch Reward", "Step Reward"),
    "jct": ("Central JCT", "Avg JCT"),
    "makespan": ("Central Makespan", "Makespan"),
    "reward": ("Central Reward", "Reward"),
}
_CENTRAL = {name: tag for name, (tag, _) in _TAGS.items()}
_PER_AGENT = {
    "SL": {"policy_loss": "SL Loss", "entropy": "SL Entropy"},
    "RL": {name: tag for name, (_, tag) in _TAGS.items()},
}
_HISTOGRAM_STRIDE = 10


def describe_episode(config: DL2Config, number: int, outcome: TraceOutcome) -> dict[str, Any]:
    """A training episode's figures; now and then also its course, slot by slot."""
    episode: dict[str, Any] = {"trace": number % config.train_epoch_size, "slots": len(outcome.slots)}
    episode |= mean_figures([outcome])
    if number % 50 == 0 and number % config.disp_interval == 0:
        slots, capacity = outcome.slots, config.cluster_num_nodes * config.num_resr_slots
        episode["job_jcts"] = outcome.job_jcts
        episode["curves"] = {
            "Arrival": np.diff(slots["admitted"], prepend=0),
            "Total jobs": slots["admitted"],
            "Backlog": np.maximum(slots["present"] - config.sched_window_size, 0),
            "Running": slots["running"],
            "Ts_completed": np.diff(slots["finished"], prepend=0),
            "Tot_completed": slots["finished"],
            "Uncompleted": slots["admitted"] - slots["finished"],
            "CPU_Util": slots["cpus"] / capacity,
            "GPU_Util": slots["gpus"] / capacity,
        }
    return episode


def central_scalars(config: DL2Config, steps: range, results: Sequence[Result]) -> dict[str, float]:
    """The means over all agents of the exchange that took `steps`."""
    mode = config.mode_after(steps.start)
    scalars = _means(results, _CENTRAL, with_episodes=mode == "RL")
    if mode == "RL" and steps:
        of_rl = [step - config.phase_start(mode) for step in steps]
        if not config.bidding:
            scalars["Entropy Weight"] = statistics.fmean(config.entropy_weight_at(step) for step in of_rl)
        if config.epsilon_greedy:
            scalars["Epsilon Greedy"] = statistics.fmean(config.epsilon_at(step) for step in of_rl)
    return scalars


def _means(results: Sequence[Result], tags: Mapping[str, str], with_episodes: bool) -> dict[str, float]:
    points = [result["means"] for result in results]
    points += [episode for result in results for episode in result["episodes"] if with_episodes]
    values = {tag: [point[name] for point in points if name in point] for name, tag in tags.items()}
    return {tag: float(np.mean(found)) for tag, found in values.items() if found}


class TagsHook(Hook):
    """Writes the learning rate, each agent's tags, and the histograms. The central tags are the report's scalars."""

    def after_run(self, session: Session, report: Report) -> None:
        config, before = session.config, session.step - report.steps
        mode = config.mode_after(before)
        if passed(before, session.step, config.disp_interval):
            rate, _ = config.rates_at(session.step - 1)
            session.summaries.scalar("Learning rate", rate)
        if config.experiment_name:
            return
        for agent in sorted({result["agent"] for result in report.data}):
            if agent < config.num_record_agents:
                # With more shares than workers, an agent has several results.
                results = [result for result in report.data if result["agent"] == agent]
                self._write_agent(session, mode, f"SAgent {agent} ", results)
        if passed(before, session.step, config.visual_gw_interval):
            self._write_histograms(session, config.trained_scopes(mode), report.data)

    def _write_agent(self, session: Session, mode: str, prefix: str, results: Sequence[Result]) -> None:
        summaries = session.summaries
        for tag, value in _means(results, _PER_AGENT[mode], with_episodes=True).items():
            summaries.scalar(prefix + tag, value)
        if mode == "RL":
            summaries.histogram(prefix + "Output", results[-1]["output"])
            for episode in (episode for result in results for episode in result["episodes"] if "curves" in episode):
                name = f"{prefix}Trace {episode['trace']} Step {session.step} "
                summaries.histogram(name + "JCT", episode["job_jcts"])
                for tag, values in episode["curves"].items():
                    summaries.series(name + tag, values)

    def _write_histograms(self, session: Session, scopes: Sequence[str], results: Sequence[Result]) -> None:
        for position, scope in enumerate(scopes):
            title = "Policy" if scope == POLICY else "Value"
            gradients = [result["gradients"][position] for result in results if result["gradients"]]
            for number, (name, weights) in list(enumerate(session.read(scope).items()))[::_HISTOGRAM_STRIDE]:
                session.summaries.histogram(f"{title} weights {number}", weights)
                if gradients:
                    mean = np.mean([one[name] for one in gradients], axis=0)
                    session.summaries.histogram(f"{title} gradients {number}", mean)
