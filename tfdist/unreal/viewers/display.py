"""`tfdist display`: an agent at play, beside what its heads predict."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image

from tfdist.console import log, show
from tfdist.envs.preprocessing.wrapper import describe_reading
from tfdist.envs.video import VideoWriter
from tfdist.envs.wrappers import normalisation
from tfdist.errors import UserError
from tfdist.rl.collector import Collector
from tfdist.rl.distributions import softmax
from tfdist.rl.environments import EnvList
from tfdist.settings import Sources
from tfdist.unreal.batch import reward_class
from tfdist.unreal.config import DisplayConfig
from tfdist.unreal.environment import FRAME_SHAPE, make_environment
from tfdist.unreal.inference import UnrealModel
from tfdist.unreal.network import RP_FRAMES, UNITS
from tfdist.unreal.policy import STATE_SIZE
from tfdist.unreal.replay import pixel_change
from tfdist.unreal.viewers import common, panels

Sink = Callable[[np.ndarray], None]

_FPS = 15
_HEADLESS_STEPS = 30 * _FPS


class _WindowClosedError(Exception):
    pass


def main(sources: Sources[DisplayConfig]) -> None:
    """Plays until the window closes or the steps are done."""
    config = sources.resolve()
    video = config.video or ("out.mov" if config.recording else "")
    windowed = not config.headless and common.has_screen()
    if not (windowed or video or config.frame_saving):
        cause = "--headless opens no window" if config.headless else "there is no screen for a window"
        raise UserError(f"{cause}. Add --video=FILE, or --frame_saving for PNG files.")
    model = common.load_viewed(sources)
    steps = config.steps or (None if windowed else _HEADLESS_STEPS)
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(make_environment(model.config))
        normalisation.freeze(env, model.statistics)
        log.info(describe_reading(env, FRAME_SHAPE))
        sinks = [_png_files(Path(config.frame_save_dir).expanduser())] if config.frame_saving else []
        if video:
            sinks.append(stack.enter_context(VideoWriter(video, _FPS)).add)
        if windowed:
            sinks.append(stack.enter_context(_window()))
        with contextlib.suppress(_WindowClosedError):
            for view in itertools.islice(play(model, env, config.seed), steps):
                image = panels.draw(view)
                for sink in sinks:
                    sink(image)
    for written in filter(None, (video, config.frame_saving and config.frame_save_dir)):
        show(f"Wrote {written}.")


def play(model: UnrealModel, env: gymnasium.Env, seed: int) -> Iterator[panels.PanelContents]:
    """Plays episode after episode, and yields what to show after each step."""
    network, weights, envs = model.network, model.weights, EnvList([env], [seed])
    collector, game = Collector(envs, model.policy(seed, clip_rewards=True), STATE_SIZE), envs[0]
    values: collections.deque[float] = collections.deque(maxlen=panels.VALUE_HISTORY)
    while True:
        history = collections.deque([game.observation.frame] * RP_FRAMES, maxlen=RP_FRAMES)
        while not game.is_over:
            outputs = collector.collect(1, until_end=True).outputs
            (frame, action, reward), state = game.observation, collector.observe().state
            values.append(float(outputs["values"][0, 0]))
            pixel_control = reward_prediction = None
            if model.config.use_pixel_change and state is not None:
                q = np.asarray(network.pixel_q(weights, state[:, UNITS:]))[0, ..., action]
                pixel_control = (pixel_change(history[-1], frame), q)
            if model.config.use_reward_prediction:
                logits = network.reward_logits(weights, network.features(weights, np.stack(history)))
                reward_prediction = (softmax(np.asarray(logits))[0], reward_class(reward))
            history.append(frame)
            probabilities = outputs["probabilities"][0, 0]
            yield panels.PanelContents(frame, game.score, probabilities, list(values), pixel_control, reward_prediction)
        collector.reset()


def _png_files(directory: Path) -> Sink:
    """Saves each image under the next number, counting on from any frames that the folder already holds."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        first = 1 + max((int(path.stem) for path in directory.glob("*.png") if path.stem.isdecimal()), default=-1)
    except OSError as error:
        raise UserError(f"cannot use {directory} for frames: {error.strerror}") from None
    if first:
        log.info(f"{directory} has frames already; the new ones start at {first:06d}.png.")
    numbers = itertools.count(first)

    def save(image: np.ndarray) -> None:
        try:
            Image.fromarray(image).save(directory / f"{next(numbers):06d}.png")
        except OSError as error:
            raise UserError(f"cannot write a frame in {directory}: {error.strerror}") from None

    return save


@contextlib.contextmanager
def _window() -> Iterator[Sink]:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    pygame = common.import_extra("pygame")
    try:
        pygame.display.init()
        screen = pygame.display.set_mode(panels.SIZE)
    except pygame.error as error:
        raise UserError(f"cannot open a window: {error}. Use --headless with --video=FILE or --frame_saving.") from None
    pygame.display.set_caption("UNREAL")
    clock = pygame.time.Clock()

    def present(image: np.ndarray) -> None:
        pygame.surfarray.blit_array(screen, image.swapaxes(0, 1))
        pygame.display.flip()
        clock.tick(_FPS)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise _WindowClosedError

    try:
        yield present
    finally:
        pygame.display.quit()
