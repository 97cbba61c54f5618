"""One of the original's threads, less its network: an actor, an LSTM state and a replay buffer."""

from collections.abc import Callable

import gymnasium
import numpy as np

from tfdist.errors import UserError
from tfdist.rl.distributions import sample
from tfdist.rl.rollouts import Actor, Episode
from tfdist.unreal import frames
from tfdist.unreal.batch import Batch, Sequence
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import Observation, clipped
from tfdist.unreal.network import UNITS
from tfdist.unreal.replay import Replay

_HOPELESS_DROPS = 1000


class Experience:
    """Turns one actor's steps into batches. A rollout stops where its episode ends, so `collect` does not serve here.

    Attributes:
        actor: What `new_actor` has made of the environment.
        state: The LSTM's c and h before the current observation.
        steps: How many steps it has taken for learning.
        dropped: How many records the replay buffer has refused.
    """

    def __init__(
        self,
        config: UnrealConfig,
        env: gymnasium.Env,
        rng: np.random.Generator,
        new_actor: Callable[[gymnasium.Env, int], Actor] = Actor,
    ) -> None:
        self._config = config
        self._rng = rng
        self.actor = new_actor(env, int(rng.integers(2**31)))
        assert isinstance(env.action_space, gymnasium.spaces.Discrete)
        self._num_actions = int(env.action_space.n)
        self._replay = Replay(config.experience_history_size, self._num_actions, config.use_pixel_change)
        self.steps = self.dropped = 0
        self.state = zero_state()
        self.begin_rollout()

    @property
    def ready(self) -> bool:
        """Whether the replay buffer is full, or not needed."""
        return len(self._replay) == self._config.experience_history_size or not self._config.replays

    @property
    def rolling(self) -> bool:
        """Whether the rollout wants another step."""
        return not self._ended and len(self._seen) <= self._config.local_t_max

    def inputs(self) -> tuple[np.ndarray, ...]:
        """What the network needs to choose an action: the frame, the previous action and reward, c and h."""
        observation = self.actor.observation
        return observation.frame, observation.action_reward(self._num_actions, self._config.corrected), *self.state

    def fill(self, probabilities: np.ndarray, state: tuple[np.ndarray, np.ndarray]) -> None:
        """Takes a step that only goes into the replay buffer."""
        if any(self._step(probabilities, state)) or self.ready:
            self._restart()
        if len(self._replay) == 1 and self.dropped >= _HOPELESS_DROPS:
            raise UserError(
                f"every episode of {self._config.env_name} ends at its first step, so nothing can be replayed"
            )

    def begin_rollout(self) -> None:
        """Starts a rollout here. If it ends a game, that becomes `episode`."""
        self._seen = [self.actor.observation]
        self._allowed = np.ones((self._config.local_t_max + 1, self._num_actions), bool)
        self._first_state = self.state
        self._ended = self._terminal = False
        self.episode: Episode | None = None

    def act(self, probabilities: np.ndarray, state: tuple[np.ndarray, np.ndarray]) -> None:
        """Takes a step of the rollout, given the network's outputs for `inputs`."""
        if self.actor.allowed is not None:
            self._allowed[len(self._seen) - 1] = self.actor.allowed
        terminated, truncated = self._step(probabilities, state)
        self._seen.append(self.actor.observation)
        self.steps += 1
        if terminated or truncated:
            self._ended = True
            # The original takes a time limit for an ending too.
            self._terminal = terminated or not self._config.corrected
            self.episode = self._restart()

    def batch(self) -> Batch:
        """The finished rollout, and a draw from the replay buffer for each auxiliary task."""
        config, replay, rng = self._config, self._replay, self._rng

        def sequence(pixel_changes: bool) -> Sequence:
            return replay.sequence(rng, config.local_t_max, pixel_changes=pixel_changes, corrected=config.corrected)

        rollout = rollout_sequence(self._seen, self._terminal, config.local_t_max, self._num_actions, config.corrected)
        return Batch(
            rollout._replace(allowed=self._allowed),
            self._first_state,
            sequence(pixel_changes=True) if config.use_pixel_change else None,
            sequence(pixel_changes=False) if config.use_value_replay else None,
            replay.reward_sample(rng, corrected=config.corrected) if config.use_reward_prediction else None,
        )

    def _step(self, probabilities: np.ndarray, state: tuple[np.ndarray, np.ndarray]) -> tuple[bool, bool]:
        before, allowed, self.state = self.actor.observation, self.actor.allowed, state
        (action,) = sample(probabilities[None], self._rng.random(1)).tolist()
        _, terminated, truncated = self.actor.step(action)
        if self._config.replays:
            ended, cut = terminated or truncated, truncated and not terminated
            self.dropped += not self._replay.add(before, self.actor.observation, ended, cut, allowed)
        return terminated, truncated

    def _restart(self) -> Episode | None:
        self.state = zero_state()
        return self.actor.restart()


def zero_state() -> tuple[np.ndarray, np.ndarray]:
    """The LSTM's c and h at the start of an episode."""
    return np.zeros(UNITS, np.float32), np.zeros(UNITS, np.float32)


def rollout_sequence(
    seen: list[Observation], terminal: bool, steps: int, num_actions: int, corrected: bool
) -> Sequence:
    """Consecutive observations as a sequence padded to `steps`.

    The original learns from raw rewards here, and feeds them to the LSTM at every step but the bootstrap, although
    value replay trains the same head on clipped ones. Corrected, all are clipped.
    """
    length = len(seen) - 1
    sequence = Sequence(
        np.zeros((steps + 1, *frames.SHAPE), np.float32),
        np.zeros((steps + 1, num_actions + 1), np.float32),
        np.zeros(steps, np.int32),
        np.zeros(steps, np.float32),
        np.array(length, np.int32),
        np.array(terminal),
    )
    for t, observation in enumerate(seen):
        sequence.frames[t] = observation.frame
        sequence.action_reward[t] = observation.action_reward(num_actions, clip=corrected or t == length)
    sequence.actions[:length] = [observation.action for observation in seen[1:]]
    sequence.rewards[:length] = [clipped(after.reward) if corrected else after.reward for after in seen[1:]]
    return sequence
