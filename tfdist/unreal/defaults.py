"""The defaults that follow from the environment. The flags' own are the original's, which it chose for DeepMind Lab."""

from tfdist.checkpoint import Checkpoint
from tfdist.console import log
from tfdist.envs.factory import find_spec, is_atari, is_doom
from tfdist.settings import Sources
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import MAZE, env_id

# The preset's end of a schedule suits only its own start, so it is left out where the user sets that start.
_SCHEDULES = {"final_gamma": "gamma", "final_entropy_beta": "entropy_beta"}


def for_environment(
    config: UnrealConfig, checkpoint: Checkpoint | None, sources: Sources[UnrealConfig]
) -> UnrealConfig:
    """The settings, with defaults that suit the environment. What is given or stored stays as it is."""
    if checkpoint is not None and checkpoint.command is None:  # An original's run goes on with the original's.
        return config
    if env_id(config).endswith(MAZE):
        return _for_the_maze(config, sources)
    is_new_here = checkpoint is None or config.env_name != checkpoint.settings.get("env_name")
    if is_new_here and config.action_repeat is None and config.corrected and not _needs_repeating(config):
        return config.replace(action_repeat=1)
    return config


def _for_the_maze(config: UnrealConfig, sources: Sources[UnrealConfig]) -> UnrealConfig:
    preset, suited = config.maze_settings(), config
    for name, value in preset.items():
        suited = sources.fill(suited, unless=[_SCHEDULES.get(name, name)], **{name: value})
    if suited != config:
        log.info("Using the settings of --preset=maze where none are given. --preset=original has the original's.")
    return suited


def _needs_repeating(config: UnrealConfig) -> bool:
    """Whether a step is too short to act on, as in the games that the original played with a repeat of 4.

    That includes gym's Atari ids that skip 2 to 4 frames at random, since all the original's agents learnt them so.
    """
    if config.env_type == "lab" or is_doom(config.env_name):
        return True
    if not is_atari(config.env_name) or config.atari_protocol:
        return False
    skip = (find_spec(config.env_name).kwargs | config.env_arguments()).get("frameskip")
    return skip == 1 or isinstance(skip, tuple | list)
