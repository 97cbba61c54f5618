"""What `source_game` takes from the checkpoint that it is told to start from."""

from tfdist.checkpoint import Checkpoint
from tfdist.console import log
from tfdist.nn.layout import Arrays
from tfdist.thought_sc2 import input_scale, network
from tfdist.thought_sc2.config import TRAINED_SUMS
from tfdist.thought_sc2.legacy import checkpoints
from tfdist.thought_sc2.network import CONTROLLER, POLICY, RESNET
from tfdist.thought_sc2.source_game.config import SourceGameConfig

_ADDED_LAYERS = (
    f"{CONTROLLER}/DenseLayer3/",
    f"{CONTROLLER}/output/add_output_layer/",
    f"{RESNET}/",
    *(f"{CONTROLLER}/{kind}" for kind in TRAINED_SUMS),
)
_OUTPUT_LAYER = f"{CONTROLLER}/output/"
# Weights that were learnt on scaled inputs are too small for Adam's steps on raw ones.
_CARRIED_OVER = ("scale_inputs",)


def is_transfer(config: SourceGameConfig) -> bool:
    """Whether a thought-game policy goes into a network with additions. Any other restore loads every variable."""
    extended = config.ob_space_add or config.act_space_add or config.add_image
    return bool(extended) and (config.restore_from, config.restore_to) == ("mini", "source")


def transfer(checkpoint: Checkpoint, config: SourceGameConfig) -> Checkpoint:
    """The checkpoint's policy with fresh additions, and without its optimiser and counters."""
    _announce(checkpoint, config)
    checkpoint = checkpoints.modernise(checkpoint)
    settings = {name: value for name, value in checkpoint.settings.items() if name in _CARRIED_OVER}
    config = config.replace(**checkpoints.architecture(checkpoint, additions=False))
    if any(name.startswith(_ADDED_LAYERS) for name in checkpoint.arrays):
        log.warning(f"a transfer leaves out the added layers of {checkpoint.path}. --restore_from=source loads them.")
    checkpoint.require_all_used([name for name in checkpoint.arrays if name.startswith(POLICY)])
    arrays = dict(fresh_layers(config))
    for name, array in checkpoint.arrays.items():
        if name.startswith(POLICY) and not name.startswith(_new_layers(config)):
            arrays[name] = array
    return Checkpoint(checkpoint.path, arrays, settings=settings)


def fresh_layers(config: SourceGameConfig) -> Arrays:
    """The weights that a transfer does not take from the checkpoint."""
    fresh = input_scale.to_raw(network.initial_weights(config), config.scale_inputs)
    return {name: array for name, array in fresh.items() if name.startswith(_new_layers(config))}


def _new_layers(config: SourceGameConfig) -> tuple[str, ...]:
    return _ADDED_LAYERS if config.partial_restore else (*_ADDED_LAYERS, _OUTPUT_LAYER)


def _announce(checkpoint: Checkpoint, config: SourceGameConfig) -> None:
    image = ", and the minimap" if config.add_image else ""
    log.info(
        f"The transfer adds fresh layers for {config.ob_space_add} inputs and {config.act_space_add} actions{image}."
    )
    has_usual_additions = not config.non_default() & {"ob_space_add", "act_space_add", "network"}
    if has_usual_additions and checkpoints.family(checkpoint) == "2019":
        log.warning("that is not the network of the 2019 eval_mini_srcgame.py, which adds none. --preset=2019 is.")
