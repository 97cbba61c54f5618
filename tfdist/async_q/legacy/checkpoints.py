"""What a checkpoint, the original's or ours, says about the settings."""

from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.legacy import directories
from tfdist.async_q.network import SCOPE
from tfdist.checkpoint import Checkpoint
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.settings import Sources, stored_code

STEP = "step"


def output_layer(arrays: Arrays) -> str | None:
    """The name of the matrix that has a column per action, if these are this system's weights."""
    return next((name for layer in ("q", "adv_out") if (name := f"{SCOPE}/{layer}/Matrix") in arrays), None)


def fit_to_checkpoint(config: AsyncQConfig, checkpoint: Checkpoint, sources: Sources[AsyncQConfig]) -> AsyncQConfig:
    """Takes the architecture from the names and shapes, and an old run's game from the names of its folders."""
    arrays = checkpoint.arrays
    if (output := output_layer(arrays)) is None:
        hint = checkpoint.rename_hint({f"{SCOPE}/l1/w": (8, 8, None, 16)})
        held = ", ".join(sorted(arrays)[:4])
        raise UserError(f"{checkpoint.path} is not a checkpoint of async_q: it holds {held}.{hint}")
    if checkpoint.command is None:
        named = directories.settings_in_name(checkpoint.path.parent)
        config = sources.fill(config, **(named if config.trust_code else stored_code.marked(named)))
    hidden_size, num_actions = arrays[output].shape
    config = sources.fill(config, dueling="adv_out" in output, hidden_size=hidden_size)
    if (kernel := arrays.get(f"{SCOPE}/l1/w")) is not None:
        config = sources.fill(config, history_length=kernel.shape[2])
        config = config.replace(frame_shape=(config.screen_height, config.screen_width))
    return config.replace(num_actions=num_actions)


def global_step(checkpoint: Checkpoint) -> int:
    """The step that the checkpoint was saved at."""
    return checkpoint.step if checkpoint.command else int(checkpoint.arrays.get(STEP, 0))
