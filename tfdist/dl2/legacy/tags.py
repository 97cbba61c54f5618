"""The original's TensorBoard tags for training. A point is the mean over one exchange of weights."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.dl2 import schedules
from tfdist.dl2.config import POLICY, DL2Config
from tfdist.dl2.simulator.simulation import TraceOutcome, mean_figures
from tfdist.training.hooks import Hook, passed
from tfdist.training.session import Session
from tfdist.training.system import Report

Result = Mapping[str, Any]

_CENTRAL = {
    "entropy": "Central Policy Entropy",
    "policy_loss": "Central Policy Loss",
    "value_loss": "Central Value Loss",
    "errors": "Central TD Loss / Advantage",
    "rewards": "Central Batch Reward",
    "jct": "Central JCT",
    "makespan": "Central Makespan",
    "reward": "Central Reward",
}
_PER_AGENT = {
    "SL": {"policy_loss": "SL Loss", "entropy": "SL Entropy"},
    "RL": {
        "entropy": "Policy Entropy",
        "policy_loss": "Policy Loss",
        "value_loss": "Value Loss",
        "errors": "TD Loss",
        "rewards": "Step Reward",
        "jct": "Avg JCT",
        "makespan": "Makespan",
        "reward": "Reward",
    },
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
            scalars["Entropy Weight"] = statistics.fmean(schedules.entropy_weight(config, step) for step in of_rl)
        if config.epsilon_greedy:
            scalars["Epsilon Greedy"] = statistics.fmean(schedules.epsilon(config, step) for step in of_rl)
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
            rate, _ = schedules.rates_at(config, session.step - 1)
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
