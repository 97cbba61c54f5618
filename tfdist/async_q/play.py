"""`tfdist async_q --is_train=False`."""

from tfdist.async_q import directories
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.inference import AsyncQModel
from tfdist.checkpoint import load
from tfdist.console import say, show

_RULE = "=" * 30


def play_mode(config: AsyncQConfig) -> None:
    """Plays the run's newest checkpoint in this process, and prints the best score so far after each game."""
    if config.job_name == "ps":
        say("Playing needs no parameter server, so this one has nothing to do.")
        return
    checkpoint = load(directories.locate(config))
    model = AsyncQModel(checkpoint, config.inherit(checkpoint.settings, same_run=True))
    say(f"Loaded {checkpoint.path}.")
    best_score, best_episode = 0.0, 0
    for episode, score in enumerate(model.play(model.config)):
        if score > best_score:
            best_score, best_episode = score, episode
        show(f"{_RULE}\n [{best_episode}] Best reward : {int(best_score)}\n{_RULE}")
