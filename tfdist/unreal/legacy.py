"""What exists only for the original: reading its checkpoints of any age, and printing its console lines."""

import math
from typing import Any, TypeVar

from tfdist.checkpoint import Checkpoint, paths
from tfdist.console import log, show
from tfdist.errors import UserError
from tfdist.settings import Sources
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report
from tfdist.unreal.config import AgentSettings
from tfdist.unreal.network import LSTM_NAMES, UNITS, names

S = TypeVar("S", bound=AgentSettings)
# The threads' copies of the network, and the heads that a flag can turn off.
_SPARE = r"net_\d+/|net_-1/(pc_deconv/[Wb]_pc_(fc1|deconv_[va])|rp_fc/[Wb]_rp_fc1)$"
_RENAMED = {
    # TensorFlow 0.12 and older
    "BasicLSTMCell/Linear/Matrix": "basic_lstm_cell/kernel",
    "BasicLSTMCell/Linear/Bias": "basic_lstm_cell/bias",
    # TensorFlow 1.0 and 1.1
    "basic_lstm_cell/weights": "basic_lstm_cell/kernel",
    "basic_lstm_cell/biases": "basic_lstm_cell/bias",
}
_PERFORMANCE_STEPS = 1000


def wall_time_name(step: int) -> str:
    """The file beside a checkpoint that holds the training seconds so far."""
    return f"wall_t.{step}"


def modernised(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint under today's names. An original's gets its step from its name."""
    checkpoint = checkpoint.replace(spare=_SPARE)
    if checkpoint.command is not None:
        return checkpoint
    step = paths.step_of(checkpoint.path) or 0
    arrays = checkpoint.arrays
    for old, new in _RENAMED.items():
        arrays = {name.replace(old, new): array for name, array in arrays.items()}
    return checkpoint.replace(arrays=arrays, step=step, env_steps=step)


def wall_time(checkpoint: Checkpoint) -> float:
    """The training seconds that an original recorded. They only feed a report of speed, so their loss stops nothing."""
    path = checkpoint.path.with_name(wall_time_name(checkpoint.step))
    try:
        seconds = float(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        log.warning(f"{path} is missing or is not a number of seconds. Training time is counted from 0.")
        return 0.0
    return seconds


def fitted(settings: S, checkpoint: Checkpoint, sources: Sources[S]) -> S:
    """`settings` with what the weights' shapes tell. A head is on if it is there, unless a flag says otherwise."""
    arrays = modernised(checkpoint).arrays
    policy_bias, lstm_kernel = names("base_policy", "base_fc_p")[1], LSTM_NAMES[0]
    if missing := [name for name in (policy_bias, lstm_kernel) if name not in arrays]:
        hint = modernised(checkpoint).rename_hint({policy_bias: (None,), lstm_kernel: (None, 4 * UNITS)})
        raise UserError(f"not a whole UNREAL network: it lacks {' and '.join(missing)}.{hint}")
    heads: dict[str, Any] = {
        "use_pixel_change": names("pc_deconv", "pc_fc1")[0] in arrays,
        "use_reward_prediction": names("rp_fc", "rp_fc1")[0] in arrays,
    }
    action_input = arrays[lstm_kernel].shape != (2 * UNITS, 4 * UNITS)
    settings = sources.fill(settings, **heads).replace(num_actions=arrays[policy_bias].size, action_input=action_input)
    for name, present in heads.items():
        if getattr(settings, name) and not present:
            raise UserError(f"--{name} is on, but {checkpoint.path} was trained without that head. Add --no{name}.")
    return settings


class ConsoleHook(Hook):
    """Prints the workers' reports in the original's words. Where only its thread 0 printed, the first actor does."""

    def after_create_session(self, session: Session) -> None:
        show("Press Ctrl+C to stop")

    def after_run(self, session: Session, report: Report) -> None:
        lines = ["Replay buffer filled"] * report.data["filled"]
        lines += ["Terminal frames continued."] * report.data["dropped"]
        lines += [f"score={score:.10g}" for _, score, *_ in report.data["episodes"]]
        for own_steps, probabilities, value in report.data["probes"]:
            lines += [f"pi={probabilities}", f" V={value:.6g}"]
            if own_steps and own_steps % _PERFORMANCE_STEPS == 0:
                rate = session.step / session.seconds  # This is over the whole run, filling the replays included.
                speed = f"{rate:.0f} STEPS/sec. {rate * 0.0036:.2f}M STEPS/hour"
                lines.append(f"### Performance : {session.step} STEPS in {session.seconds:.0f} sec. {speed}")
        if lines:
            show("\n".join(lines))
