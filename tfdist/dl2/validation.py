"""Playing the validation traces, on the chief or on a worker."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.dl2 import losses, network
from tfdist.dl2.actor import Actor, Decisions
from tfdist.dl2.architecture import Architecture
from tfdist.dl2.config import DL2Config
from tfdist.dl2.playing import play
from tfdist.dl2.settings import POLICY
from tfdist.dl2.teacher import Teacher
from tfdist.envs.scheduling.simulation import UnfinishedError, mean_figures
from tfdist.envs.scheduling.traces import Trace, generate_traces
from tfdist.nn.layout import Arrays

_DECISIONS_PER_EXAMPLE = 50
_MAX_LOSS_SAMPLES = 2048


def validation_traces(config: DL2Config) -> list[Trace]:
    """The same traces that `dl2_compare` draws from this seed."""
    return generate_traces(config, config.validation_seed, config.val_dataset)


def validate_trace(config: DL2Config, weights: Arrays, trace: Trace, number: int) -> dict[str, Any]:
    """One trace's figures and `job_jcts`, or its `error`.

    The first trace also gives each slot's `allocations`, and in DEBUG mode `examples` of (slot, count, text).
    """
    allocations: list[list] = []
    examples: list[tuple[int, int, str]] = []
    counted = 0

    def watch(actor: Actor, decisions: Decisions) -> None:
        nonlocal counted
        allocations.append(actor.simulation.allocation())
        if config.log_mode == "DEBUG":
            for row in range(-(counted + 1) % _DECISIONS_PER_EXAMPLE, len(decisions.actions), _DECISIONS_PER_EXAMPLE):
                state, probs, action, _ = (array[row] for array in decisions)
                output = tf.nn.softmax(network.logits(Architecture(config, POLICY), weights, state[None]))[0]
                parts = {"input": state, "output": output.numpy(), "masked_output": probs, "action": action}
                text = "\n\n".join(f"{name}: {np.round(part.tolist(), 4).tolist()}" for name, part in parts.items())
                examples.append((len(allocations) - 1, counted + row + 1, text))
        counted = actor.decisions

    try:
        outcome = play(config, weights, trace, config.validation_seed, number, watch if number == 0 else None)
    except UnfinishedError as error:
        return {"error": str(error)}
    details = {"job_jcts": outcome.job_jcts.tolist(), "allocations": allocations, "examples": examples}
    return mean_figures([outcome]) | details


class ImitationLoss:
    """The loss of SL on a fixed sample of the teacher's decisions, one from each slot of the validation traces."""

    def __init__(self, config: DL2Config, traces: Sequence[Trace]) -> None:
        self._config = config
        rng = np.random.default_rng(config.validation_seed)
        samples: list[tuple[np.ndarray, np.ndarray]] = []
        for trace in traces:
            teacher = Teacher(config, trace, rng)
            while not teacher.simulation.over and len(samples) < _MAX_LOSS_SAMPLES:
                samples.append(teacher.teach_slot(at_most=1))
        self._states, self._actions = map(np.concatenate, zip(*samples, strict=True))

    def __call__(self, weights: Arrays) -> float:
        probs = tf.nn.softmax(network.logits(Architecture(self._config, POLICY), weights, self._states))
        return float(losses.imitation_loss(probs, self._actions, self._config.sl_loss_function))
