"""`tfdist async_q --is_train=False`."""

import math

from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.inference import AsyncQModel
from tfdist.async_q.legacy import directories
from tfdist.checkpoint import load
from tfdist.console import log, show
from tfdist.rl.model import Trial

_RULE = "=" * 30


def play_mode(config: AsyncQConfig) -> None:
    """Plays the run's newest checkpoint in this process, and prints the best score so far after each game."""
    if config.job_name == "ps":
        log.info("Playing needs no parameter server, so this one has nothing to do.")
        return
    checkpoint = load(directories.locate(config), rename=config.rename, ignore_unused=config.ignore_unused)
    model = AsyncQModel(checkpoint, config.inherit(checkpoint.settings, same_run=True))
    config = model.config
    log.info(f"Loaded {checkpoint.path}.")
    best_score, best_episode = -math.inf, 0
    for episode, (score, _, cut_off, _) in enumerate(model.play(config, Trial(config.n_episode, config.seed))):
        if cut_off:
            log.warning(f"episode {episode} was cut off by --n_step={config.n_step}.")
        if score > best_score:
            best_score, best_episode = score, episode
        show(f"{_RULE}\n [{best_episode}] Best reward : {int(best_score)}\n{_RULE}")
