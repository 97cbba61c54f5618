"""Actors, and the collector that steps several of them together."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np

from tfdist.envs.wrappers.masks import MASK, Reader
from tfdist.envs.wrappers.scores import SAME_GAME, SCORE
from tfdist.errors import UserError

# The environments' actions, and any other arrays to keep, each with a row per actor.
Decision = tuple[np.ndarray, Mapping[str, np.ndarray]]


class Policy(Protocol):
    """Decides on a batch of observations. `allowed`, [N, choices], is given only where there is a mask."""

    def __call__(self, observations: np.ndarray, allowed: np.ndarray | None = None, /) -> Decision: ...


class Episode(NamedTuple):
    """A whole game: its own score, neither clipped nor shaped, its length in actions, and its success or NaN."""

    score: float
    length: int
    success: float = math.nan


class Actor:
    """One environment, and its episode in progress.

    Attributes:
        observation: What the next action is chosen on.
        info: What came with it.
        allowed: Which choices the environment's mask allows there. None allows them all.
        masks: What reads those.
        score: Of the game so far.
        length: The actions taken in it.
    """

    def __init__(self, env: gymnasium.Env, seed: int) -> None:
        self.env = env
        self.action_space = env.action_space  # Every wrapper adds to the time that it takes to look up.
        self.score, self.length = 0.0, 0
        self.masks = Reader(env)
        self.observation, self.info = env.reset(seed=seed)
        self.allowed = self.masks.read(self.info)

    def step(self, action: Any) -> tuple[Any, bool, bool]:
        """The reward, terminated and truncated. After either, `observation` is the final one until `restart`."""
        self.observation, reward, terminated, truncated, self.info = self.env.step(action)
        self.score += self.info.get(SCORE, reward)
        self.length += 1
        if self.allowed is not None or MASK in self.info:
            self.allowed = (self.masks.read_last if terminated or truncated else self.masks.read)(self.info)
        return reward, terminated, truncated

    @property
    def success(self) -> float:
        """The last step's `info["is_success"]`, or NaN."""
        success = self.info.get("is_success")
        return math.nan if success is None else float(success)

    @property
    def episode(self) -> Episode:
        """The game so far."""
        return Episode(self.score, self.length, self.success)

    def restart(self) -> Episode | None:
        """Begins another episode. Gives the game that is over, unless it has only lost a life."""
        success = self.success
        self.observation, self.info = self.env.reset()
        self.allowed = self.masks.read(self.info)
        self.score += self.info.get(SCORE, 0.0)
        if self.info.get(SAME_GAME):
            return None
        episode = Episode(self.score, self.length, success)
        self.score, self.length = 0.0, 0
        return episode

    def close(self) -> None:
        self.env.close()


@dataclasses.dataclass(frozen=True)
class Rollout:
    """T steps of N actors. Arrays are [T, N, ...].

    Attributes:
        observations: [T + 1, N, ...]. After an episode's end comes the next episode's first.
        scores: The game's own rewards, where `rewards` are changed for learning.
        terminated: Nothing follows the step.
        truncated: The episode was cut there, and the task would have gone on. Never together with `terminated`.
        final_observations: By (t, n), what each truncated step led to.
        extras: Whatever else the policy returned.
        episodes: The games that ended.
        allowed: [T + 1, N, choices], beside `observations`. None if no actor has had a mask.
        final_allowed: By (t, n), the masks that came with `final_observations`, and otherwise None.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    scores: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: dict[tuple[int, int], np.ndarray]
    extras: dict[str, np.ndarray]
    episodes: list[Episode]
    allowed: np.ndarray | None = None
    final_allowed: dict[tuple[int, int], np.ndarray | None] = dataclasses.field(default_factory=dict)

    def next_observations(self) -> np.ndarray:
        """[T, N, ...] to bootstrap from: what each step led to, unless it is `terminated`."""
        following = self.observations[1:].copy() if self.final_observations else self.observations[1:]
        for place, observation in self.final_observations.items():
            following[place] = observation
        return following

    def next_allowed(self, choices: int) -> np.ndarray | None:
        """[T, N, choices] beside `next_observations`, or None if everything is allowed."""
        if self.allowed is None and all(mask is None for mask in self.final_allowed.values()):
            return None
        following = np.ones((*self.rewards.shape, choices), bool) if self.allowed is None else self.allowed[1:].copy()
        for place, mask in self.final_allowed.items():
            following[place] = True if mask is None else mask
        return following


def collect(actors: Sequence[Actor], policy: Policy, steps: int) -> Rollout:
    """Steps every actor `steps` times, across the ends of episodes. The next call goes on where this one stops."""
    space, size = actors[0].env.observation_space, (steps, len(actors))
    observations = np.empty((steps + 1, len(actors), *(space.shape or ())), space.dtype)
    terminated, truncated = np.zeros(size, bool), np.zeros(size, bool)
    finals, outputs, rewards, scores, episodes = {}, [], [], [], []
    allowed, final_allowed = [allowed_for(actors)], {}
    for n, actor in enumerate(actors):
        observations[0, n] = actor.observation
    for t in range(steps):
        outputs.append(ask(policy, require_finite(observations[t], actors[0]), allowed[t]))
        commands, following = as_commands(outputs[t][0], actors[0]), observations[t + 1]
        for n, actor in enumerate(actors):
            reward, ended, cut = actor.step(commands[n])
            rewards.append(reward)
            scores.append(actor.info.get(SCORE, reward))
            if ended or cut:
                terminated[t, n], truncated[t, n] = ended, not ended
                if not ended:  # A copy, since an environment may reuse its array in `reset`.
                    finals[t, n] = require_finite(np.array(actor.observation, space.dtype), actor)
                    final_allowed[t, n] = actor.allowed
                if episode := actor.restart():
                    episodes.append(episode)
            following[n] = actor.observation
        allowed.append(allowed_for(actors))
    return Rollout(
        observations=require_finite(observations, actors[0]),
        actions=np.array([actions for actions, _ in outputs]),
        rewards=np.reshape(rewards, size),
        scores=np.reshape(scores, size),
        terminated=terminated,
        truncated=truncated,
        final_observations=finals,
        extras={name: np.array([extras[name] for _, extras in outputs]) for name in outputs[0][1]},
        episodes=episodes,
        allowed=stack_masks(allowed),
        final_allowed=final_allowed,
    )


def ask(policy: Policy, observations: np.ndarray, allowed: np.ndarray | None) -> Decision:
    """Calls the policy, with masks only if there are any."""
    return policy(observations) if allowed is None else policy(observations, allowed)


def allowed_for(actors: Sequence[Actor]) -> np.ndarray | None:
    """[N, choices]: what each actor may choose now. None if all may choose anything."""
    return stack_masks([actor.allowed for actor in actors])


def stack_masks(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """One array, in which a missing mask allows everything. None if all are missing."""
    for example in masks:
        if example is not None:
            everything = np.ones_like(example)
            return np.array([everything if mask is None else mask for mask in masks])
    return None


def as_commands(actions: np.ndarray, actor: Actor) -> Any:
    """A batch of actions in the space's own type. A single choice is a plain int, which is the quickest to check."""
    space = actor.action_space
    return actions.tolist() if isinstance(space, gymnasium.spaces.Discrete) else actions.astype(space.dtype)


def require_finite(observations: np.ndarray, actor: Actor) -> np.ndarray:
    """The observations, unless they hold a NaN. It is checked here, where one look serves a whole batch."""
    if fields := observations.dtype.names:
        for name in fields:
            require_finite(observations[name], actor)
    elif observations.dtype.kind == "f" and not np.isfinite(observations).all():
        raise UserError(f"{actor.env.get_wrapper_attr('env_name')} gave an observation that is NaN or infinite")
    return observations
