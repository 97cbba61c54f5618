"""The wrappers from which each system's recipe makes its network's input."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist.envs import masks
from tfdist.envs.images import Layout
from tfdist.errors import UserError

# Keys of `info`, for the statistics of whole games. A step's SCORE is the game's own reward, where a wrapper has
# changed that, and a reset's is what its idle steps have earned. SAME_GAME marks the step that ends an episode but not
# the game, and the reset that goes on from there.
SCORE, SAME_GAME = "tfdist/score", "tfdist/same_game"


class GameRules(gymnasium.Wrapper):
    """Action repeat, random starts, clipped rewards and, where `info` has "lives", an episode for each life."""

    def __init__(
        self,
        env: gymnasium.Env,
        *,
        action_repeat: int = 1,
        random_start: int = 0,
        episodic_lives: bool = False,
        life_cost: float = 1,
        clip_rewards: bool = False,
    ) -> None:
        """Wraps `env`, which may have rules of its own.

        Args:
            env: An environment whose first action does nothing, if `random_start` is not 0.
            action_repeat: Steps of `env` per step, with their rewards summed. They stop when a mask forbids the action.
            random_start: An episode begins with 1 to this many steps of the first action that is allowed.
            episodic_lives: A lost life ends the episode. `reset` then carries on with the same game.
            life_cost: What that takes from the reward.
            clip_rewards: The reward is its sign.
        """
        super().__init__(env)
        self._action_repeat = action_repeat
        self._random_start = random_start
        self._episodic_lives, self._life_cost = episodic_lives, life_cost
        self._clip_rewards = clip_rewards
        self._rng = np.random.default_rng()
        self._masks = masks.Reader(env)
        self._observation: Any = None
        self._info: dict[str, Any] = {}
        self._between_lives = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # Apart from the stream that `env` makes of the same seed.
        same_game, score = self._between_lives and seed is None, 0.0
        if not same_game:
            self._observation, self._info = self.env.reset(seed=seed, options=options)
            same_game = self._info.get(SAME_GAME, False)
        for _ in range(self._random_start and self._rng.integers(self._random_start) + 1):
            allowed = self._masks.read(self._info)
            idle = 0 if allowed is None else int(allowed.argmax())
            self._observation, reward, terminated, truncated, self._info = self.env.step(idle)
            if same_game:
                score += self._info.get(SCORE, reward)
            if terminated or truncated:
                self._observation, self._info = self.env.reset(options=options)
                same_game = same_game and self._info.get(SAME_GAME, False)
        self._between_lives = False
        return self._observation, {**self._info, SCORE: score, SAME_GAME: same_game}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        lives = self._info.get("lives", 0)
        total, score = 0.0, 0.0
        for repeat in range(self._action_repeat):
            if repeat and masks.MASK in self._info and not self._allows(action):
                break
            self._observation, reward, terminated, truncated, self._info = self.env.step(action)
            total += float(reward)
            score += self._info.get(SCORE, reward)
            life_lost = self._episodic_lives and self._info.get("lives", lives) < lives
            if terminated or truncated or life_lost:
                break
        info = {**self._info, SCORE: score}
        # Only the game can say that it is over. In some, such as Frogger, the last life is played with 0 lives left.
        self._between_lives = life_lost and not (terminated or truncated)
        if self._between_lives:
            info[SAME_GAME] = True
        if self._clip_rewards:
            total = float(np.sign(total))
        return self._observation, total - self._life_cost * life_lost, terminated or life_lost, truncated, info

    def _allows(self, action: int) -> bool:
        allowed = self._masks.read(self._info)
        return allowed is None or bool(allowed[action])


class Images(gymnasium.ObservationWrapper):
    """Observes `convert` of the image that `layout` reads. Without a render mode, it renders that image."""

    def __init__(self, env: gymnasium.Env, layout: Layout, convert: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(env)
        self.read_space, self.image_layout = env.observation_space, layout
        self._convert = convert
        self._image = np.full((1, 1, layout.depth), 255, np.uint8)
        example = convert(self._image)
        self.observation_space = spaces.Box(0, 255, example.shape, example.dtype.type)

    def observation(self, observation: Any) -> np.ndarray:
        self._image = self.image_layout.read(observation)
        return self._convert(self._image)

    def render(self) -> Any:
        if self.render_mode is not None:
            return self.env.render()
        newest = self._image[..., -3:] if self.image_layout.channels == 3 else self._image[..., [-1, -1, -1]]
        return newest.astype(np.uint8)


class Numbers(gymnasium.ObservationWrapper):
    """Observes Gymnasium's flattening of any space, as float32, divided by `scale`."""

    def __init__(self, env: gymnasium.Env, shape: tuple[int, ...] = (-1,), scale: float = 1) -> None:
        super().__init__(env)
        self._space, self._shape, self._scale = env.observation_space, shape, np.float32(scale)
        try:
            size = spaces.flatdim(self._space)
        except (ValueError, NotImplementedError):
            raise UserError(
                f"{env.get_wrapper_attr('env_name')} observes {self._space}, which has no fixed size. Make it an image "
                "or numbers with --env_wrappers."
            ) from None
        self.observation_space = spaces.Box(-np.inf, np.inf, np.empty(size).reshape(shape).shape, np.float32)

    def observation(self, observation: Any) -> np.ndarray:
        if not isinstance(self._space, spaces.Box):
            observation = spaces.flatten(self._space, observation)
        return np.asarray(observation, np.float32).reshape(self._shape) / self._scale


class FrameStack(gymnasium.ObservationWrapper):
    """The last `length` observations, joined along their last axis, oldest first.

    An episode's first frame fills the stack. With `slide_on` it is dropped instead, and the stack stays as the last
    episode left it.
    """

    def __init__(self, env: gymnasium.Env, length: int, slide_on: bool = False) -> None:
        super().__init__(env)
        frame = env.observation_space
        assert isinstance(frame, spaces.Box)
        self._length, self._slide_on, self._depth = length, slide_on, frame.shape[-1]
        self._stack: Any = None
        self.observation_space = spaces.Box(
            np.tile(frame.low, length), np.tile(frame.high, length), dtype=frame.low.dtype.type
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        if self._stack is None or not self._slide_on:
            self._stack = np.tile(frame, self._length)
        return self._stack, info

    def observation(self, observation: np.ndarray) -> np.ndarray:
        moved, depth = np.empty(self._stack.shape, self._stack.dtype), self._depth
        # Frames are interleaved, so moving the whole buffer moves each frame, in a single plain copy.
        moved.reshape(-1)[:-depth] = self._stack.reshape(-1)[depth:]
        moved[..., -depth:] = observation
        self._stack = moved
        return moved


def numbered_actions(env: gymnasium.Env, trainer: str) -> gymnasium.Env:
    """For a trainer that needs `Discrete` actions: the environment with its actions counted from 0."""
    actions = env.action_space
    if not isinstance(actions, spaces.Discrete):
        raise UserError(
            f"{trainer} needs discrete actions, but those of {env.get_wrapper_attr('env_name')} are {actions}. "
            "`tfdist ppo` takes others."
        )
    if not actions.start:
        return env
    return gymnasium.wrappers.TransformAction(env, lambda index: actions.start + index, spaces.Discrete(actions.n))


def describe_reading(env: gymnasium.Env, shape: tuple[int, ...] | None = None) -> str:
    """One line on how a recipe has read the spaces. The network's input has `shape`, or else that of `env`."""
    observations, actions = env.get_wrapper_attr("read_space"), env.get_wrapper_attr("raw_action_space")
    seen = f"{observations.dtype}{list(observations.shape)}" if isinstance(observations, spaces.Box) else observations
    reading = env.get_wrapper_attr("image_layout") if env.has_wrapper_attr("image_layout") else "numbers"
    reading = env.get_wrapper_attr("parts_reading") if env.has_wrapper_attr("parts_reading") else reading
    shape = shape or env.observation_space.shape
    size = f", and given to the network as {list(shape)}" if shape else ""
    line = f"{env.get_wrapper_attr('env_name')} observes {seen}, read as {reading}{size}. Its actions are {actions}."
    return " ".join(line.split())
