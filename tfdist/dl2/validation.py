"""Watching the policy in training: measuring it against the baselines, keeping the best, and stopping a collapse."""

import collections
import functools
import math
import statistics
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.console import log, show
from tfdist.dl2 import losses
from tfdist.dl2.config import POLICY, DL2Config, PolicySettings
from tfdist.dl2.decisions.actor import Teacher, TraceActor, on_all_cores
from tfdist.dl2.decisions.folded_policy import fold
from tfdist.dl2.legacy import LogFiles
from tfdist.dl2.network import network_of
from tfdist.dl2.simulator.settings import SimulatorSettings
from tfdist.dl2.simulator.simulation import mean_figures, run_baseline
from tfdist.dl2.simulator.traces import Trace, generate_traces
from tfdist.jobs.simulation import SchedulerError
from tfdist.jobs.validation import BEST, JCT, BestJCTHook
from tfdist.nn.layout import Arrays
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report

_BASELINES = ("DRF", "SRTF", "FIFO", "Tetris", "Optimus")
_TAGS = {"jct": "Central Val JCT", "makespan": "Central Val Makespan", "reward": "Central Val Reward"}
_TASK = SimulatorSettings().as_dict().keys() - {"speed_file"}
# The settings that a JCT depends on, apart from the weights.
_CONDITIONS = PolicySettings().as_dict().keys() - {"speed_file"} | {"validation_seed", "val_dataset"}
_DECISIONS_PER_EXAMPLE = 50
_MAX_LOSS_SAMPLES = 2048


def validate_trace(config: DL2Config, weights: Arrays, trace: Trace, number: int) -> dict[str, Any]:
    """One trace's figures and `job_jcts`, or its `error`.

    The first trace also gives each slot's `allocations`, and in DEBUG mode `examples` of (slot, count, text).
    """
    allocations: list[list] = []
    examples: list[tuple[int, int, str]] = []
    policy = fold(network_of(config), weights)
    rng, shows_examples = np.random.default_rng([config.validation_seed, number]), config.log_mode == "DEBUG"
    actor = TraceActor(config, trace, rng, record=number == 0 and shows_examples)

    def schedule(*_: object) -> None:
        counted, decisions = actor.decisions, actor.schedule(policy)
        if number > 0:
            return
        allocations.append(actor.simulation.allocation())
        if shows_examples:
            for row in range(-(counted + 1) % _DECISIONS_PER_EXAMPLE, len(decisions.actions), _DECISIONS_PER_EXAMPLE):
                state, probs, action, _job = (array[row] for array in decisions)
                output = tf.nn.softmax(network_of(config).logits(weights, state[None]))[0]
                parts = {"input": state, "output": output.numpy(), "masked_output": probs, "action": action}
                text = "\n\n".join(f"{name}: {np.round(part.tolist(), 4).tolist()}" for name, part in parts.items())
                examples.append((len(allocations) - 1, counted + row + 1, text))

    try:
        outcome = actor.simulation.run(schedule, "DL2")
    except SchedulerError as error:
        return {"error": str(error)}
    details = {"job_jcts": outcome.job_jcts.tolist(), "allocations": allocations, "examples": examples}
    return mean_figures([outcome]) | details


class ValidationHook(BestJCTHook):
    """Validates at the start, on a schedule, between the phases and at the end, and keeps the best policy."""

    def __init__(self, config: DL2Config) -> None:
        super().__init__({name: getattr(config, name) for name in _TASK})
        self._config = config
        self._traces = generate_traces(config, config.validation_seed, config.val_dataset)

    def after_create_session(self, session: Session) -> None:
        self._logs = LogFiles(session)
        super().after_create_session(session)
        if session.step == 0 and (self.best is None or not session.resumed):
            self._compare_with_baselines(session)

    def _is_due(self, before: int, step: int) -> bool:
        config = self._config
        return config.is_due(step, config.phase(config.mode_after(before)).val_interval)

    def _compare_with_baselines(self, session: Session) -> None:
        lines = {}
        for name in _BASELINES:
            try:
                outcomes = run_baseline(self._config, name, self._traces, self._config.validation_seed)
            except SchedulerError as error:
                lines[name] = str(error)
                continue
            lines[name] = _line(mean_figures(outcomes))
            if name == "DRF":
                self._logs.write("DRF_JCTs.txt", [str(outcome.job_jcts.tolist()) for outcome in outcomes])
        self._tell("\n".join(f"{name:<8} {line}" for name, line in lines.items()))
        if not self._config.skip_first_val and (figures := self._validate(session)):
            lines["Init_NN"] = _line(figures)
        named = self._config.synchronous
        self._logs.write("baselines.txt", [f"{name}:  {line}" if named else line for name, line in lines.items()])
        for name, line in lines.items():
            session.summaries.text(f"{name}: ", line, step=1)

    def _validate(self, session: Session) -> dict[str, float]:
        step, summaries = session.step, session.summaries
        mode = self._config.mode_after(max(step - 1, 0))
        config, weights = self._config.phase(mode), session.read(POLICY)
        if mode == "SL":
            states, actions = self._teachers_decisions
            probs = tf.nn.softmax(network_of(config).logits(weights, states))
            summaries.scalar("Central Val Loss", float(losses.imitation_loss(probs, actions, config.sl_loss_function)))
        if config.val_on_master:
            results = self._play(config, weights)
        else:
            numbers = range(len(self._traces))
            results = session.wait(session.submit("validate", reads=[POLICY], mode=mode, number=n) for n in numbers)
        if error := next((result["error"] for result in results if "error" in result), None):
            log.warning(f"Validation at step {step} failed: {error}")
            summaries.text("validation error", error)
            return {}

        figures = {name: float(np.mean([result[name] for result in results])) for name in _TAGS}
        for name, tag in _TAGS.items():
            summaries.scalar(tag, figures[name])
        self._logs.append(f"{mode.lower()}_validation.txt", f"step {step}: {' '.join(map(str, figures.values()))}")
        self._logs.append("DL2_JCTs.txt", str({"step": step, "jcts": [result["job_jcts"] for result in results]}))
        self._write_first_trace(session, results[0])
        self._record(session, figures["jct"])
        self._tell(f"{mode} step {step}: validation JCT {figures['jct']:.3f}, best {self.best:.3f}")
        return figures

    @functools.cached_property
    def _teachers_decisions(self) -> list[np.ndarray]:
        """The states and actions on which the loss of SL is measured, one from each slot of the validation traces."""
        config, rng = self._config.phase("SL"), np.random.default_rng(self._config.validation_seed)
        samples: list[tuple[np.ndarray, np.ndarray]] = []
        for trace in self._traces:
            teacher = Teacher(config, trace, rng)
            while not teacher.simulation.over and len(samples) < _MAX_LOSS_SAMPLES:
                samples.append(teacher.teach_slot(at_most=1))
        return [np.concatenate(column) for column in zip(*samples, strict=True)]

    def _play(self, config: DL2Config, weights: Arrays) -> list[dict[str, Any]]:
        return on_all_cores(lambda n: validate_trace(config, weights, self._traces[n], n), len(self._traces))

    def _write_first_trace(self, session: Session, result: dict[str, Any]) -> None:
        step = session.step
        states = [list(map(tuple, allocation)) for allocation in result["allocations"]]
        self._logs.append("DL2_states.txt", str({"step": step, "states": states}))
        table = [f"| {slot} | {', '.join(map(str, jobs))} |" for slot, jobs in enumerate(states)]
        header = ["| Slot | (id, type, workers, ps tasks) |", "|---|---|"]
        session.summaries.text(f"rl:resr_allocation:0{step}", "\n".join(header + table))
        for slot, count, text in result["examples"]:
            session.summaries.text(f"rl:input+output+action:{step}_0_{slot}_{count}.0", text)

    def _jct_of(self, best: Checkpoint) -> float:
        """The stored JCT, or a new measurement if the file was validated under other settings."""
        stored = DL2Config.from_dict(best.settings)
        if all(getattr(stored, name) == getattr(self._config, name) for name in _CONDITIONS):
            return best.state[JCT]
        return float(np.mean([result.get("jct", math.inf) for result in self._play(self._config, best.arrays)]))

    def _tell(self, message: str) -> None:
        if self._config.log_mode != "ERROR":
            show(message)


def _line(figures: dict[str, float]) -> str:
    return f"JCT: {figures['jct']} Makespan: {figures['makespan']} Reward: {figures['reward']}"


# In nats. At this entropy the policy takes its likeliest action in about 999 decisions of 1,000.
_LEAST_ENTROPY = 0.01
# The entropy is averaged over so many steps, since even a collapsed policy meets an unfamiliar state now and then.
_WINDOW_STEPS = 500


class CollapseHook(Hook):
    """Ends the run once the policy has stayed deterministic for a while.

    Such a policy tries no other action, and the gradient of the action that it is sure of is 0. So more steps are lost.
    """

    def __init__(self) -> None:
        self._entropies: collections.deque[float] = collections.deque(maxlen=_WINDOW_STEPS)

    def after_run(self, session: Session, report: Report) -> None:
        config: DL2Config = session.config
        if not report.steps or session.step <= config.phase_start("RL") + config.step_train_critic_net:
            return
        # The tag has the original's sign and scale.
        self._entropies += [-report.scalars["Central Policy Entropy"] * config.num_actions] * report.steps
        is_collapsed = len(self._entropies) == _WINDOW_STEPS and statistics.fmean(self._entropies) < _LEAST_ENTROPY
        if is_collapsed and not session.should_stop:
            best = session.files.checkpoint(session.run_dir / BEST)
            kept = f"{best} keeps the best policy" if config.val_dataset else "With --val_dataset=0 no best is kept"
            remedy = "Try a lower --learning_rate, or" if config.corrected else "Train with --corrected, or with"
            log.warning(
                f"The policy has collapsed, so the run stops at step {session.step:,}. For {_WINDOW_STEPS} steps it "
                f"has been all but certain of every action, which leaves it nothing to learn from. {kept}. {remedy} "
                "--preset=tuned, in another --run_dir."
            )
            session.request_stop()
