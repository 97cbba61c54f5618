"""`tfdist display`: an agent at play, beside what its heads predict."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from tfdist.console import log, show
from tfdist.envs.preprocessing.wrapper import describe_reading
from tfdist.envs.video import VideoWriter
from tfdist.envs.wrappers import normalisation
from tfdist.errors import UserError
from tfdist.rl.rollouts import Actor
from tfdist.unreal import frames
from tfdist.unreal.agent import Agent
from tfdist.unreal.batch import reward_class
from tfdist.unreal.config import AgentSettings, DisplayConfig
from tfdist.unreal.environment import make_environment
from tfdist.unreal.network import RP_FRAMES
from tfdist.unreal.viewers import panels, viewing

Sink = Callable[[np.ndarray], None]

_FPS = 15
_HEADLESS_STEPS = 30 * _FPS


class _WindowClosedError(Exception):
    pass


def main(config: DisplayConfig) -> None:
    """Plays until the window closes or the steps are done."""
    video = config.video or ("out.mov" if config.recording else "")
    windowed = not config.headless and viewing.has_screen()
    if not (windowed or video or config.frame_saving):
        cause = "--headless opens no window" if config.headless else "there is no screen for a window"
        raise UserError(f"{cause}. Add --video=FILE, or --frame_saving for PNG files.")
    model = viewing.load_viewed(config)
    agent = Agent(
        model.network, model.weights, np.random.default_rng(config.seed), model.config.kernels, clip_rewards=True
    )
    steps = config.steps or (None if windowed else _HEADLESS_STEPS)
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(make_environment(model.config))
        normalisation.freeze(env, model.statistics)
        actor = Actor(env, config.seed)
        log.info(describe_reading(actor.env, frames.SHAPE))
        sinks = [_png_files(Path(config.frame_save_dir).expanduser())] if config.frame_saving else []
        if video:
            sinks.append(stack.enter_context(VideoWriter(video, _FPS)).add)
        if windowed:
            sinks.append(stack.enter_context(_window()))
        with contextlib.suppress(_WindowClosedError):
            for view in itertools.islice(play(agent, actor, model.config), steps):
                image = panels.draw(view)
                for sink in sinks:
                    sink(image)
    for written in filter(None, (video, config.frame_saving and config.frame_save_dir)):
        show(f"Wrote {written}.")


def play(agent: Agent, actor: Actor, settings: AgentSettings) -> Iterator[panels.View]:
    """Episode after episode, a step at a time."""
    values: collections.deque[float] = collections.deque(maxlen=panels.VALUE_HISTORY)
    while True:
        agent.reset()
        history = collections.deque([actor.observation.frame] * RP_FRAMES, maxlen=RP_FRAMES)
        ended = False
        while not ended:
            action, probabilities, value = agent.act(actor.observation, actor.allowed)
            _, terminated, truncated = actor.step(action)
            ended = terminated or truncated
            frame, _, reward = actor.observation
            values.append(value)
            pixel_control = reward_prediction = None
            if settings.use_pixel_change:
                pixel_control = (frames.pixel_change(history[-1], frame), agent.pixel_q()[..., action])
            if settings.use_reward_prediction:
                reward_prediction = (agent.reward_probabilities(np.stack(history)), reward_class(reward))
            history.append(frame)
            yield panels.View(frame, actor.score, probabilities, list(values), pixel_control, reward_prediction)
        actor.restart()


def _png_files(directory: Path) -> Sink:
    """Numbers go on from any frames that are there already."""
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
    pygame = viewing.import_extra("pygame")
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
