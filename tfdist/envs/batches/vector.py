"""A `gymnasium.vector.VectorEnv` under each of its autoreset modes, EnvPool's and ale-py's included.

| Mode | The step that ends an episode gives | The next episode's first observation comes from |
| NEXT_STEP | The final observation | The next step, which ignores the row's action. The row is empty for it |
| SAME_STEP | The first observation, and the final one in its info | That same step |
| DISABLED | The final observation | A reset with a `reset_mask` |
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array

from tfdist.envs.batches.rows import BatchSimulator, Outcomes
from tfdist.envs.structure import leaves, part_of
from tfdist.errors import UserError
from tfdist.process import watchdog

SEEDS = 2**30  # A simulator adds each row's number to the seed, and the sum may have to fit into 32 signed bits.
_FINALS = ("final_obs", "final_info")
_MASK_METHOD = "action_masks"
_NORMALISERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


class VectorSimulator(BatchSimulator):
    """Reads a `VectorEnv`'s endings in the way that its metadata declares.

    Attributes:
        observations: The batch that its last call returned, copied because a simulator may write into it again.
        infos: What came with that.
    """

    def __init__(self, env: VectorEnv, name: str, rebuild: Callable[[int], VectorEnv] | None, seed: int) -> None:
        """`rebuild` is for a simulator that takes its seed when it is built, as EnvPool does. `env` has had `seed`."""
        super().__init__(env, name, env.num_envs)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self._rebuild, self._seed = rebuild, seed
        # Several environments may share one dictionary of metadata, so the attribute is the better witness.
        declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode, self._is_declared = AutoresetMode(declared or AutoresetMode.NEXT_STEP), declared is not None
        self.has_gaps = self._mode == AutoresetMode.NEXT_STEP
        self._is_pool = any(base.__module__.startswith("envpool.") for base in type(env.unwrapped).__mro__)
        self._shapes = {
            keys: (len(self), *x.shape) for keys, x in leaves(self.observation_space) if x.shape is not None
        }
        self._arrived = np.zeros(len(self), bool)  # The rows whose first observation the last step has brought.
        self._has_mask_method = self.has_attr(_MASK_METHOD)
        self._masks: Sequence[Any] | None = None
        self.observations: Any = None
        self.infos: dict[str, Any] = {}
        self._check_for_normalisers()
        if self._is_pool and not rebuild:
            raise UserError(
                f"EnvPool takes its seed when it is built, so all workers would play the same episodes. Give {name} "
                "the parameters num_envs and seed and pass them on, or write --env_name=envpool:ID."
            )

    def reset(self, seed: int | None) -> None:
        if self._rebuild and seed is not None and seed != self._seed:
            self.close()
            super().__init__(self._rebuild(seed), self.name, len(self))
            self._seed = seed
        self._reset(seed=None if seed is None or self._is_pool else seed % SEEDS)  # EnvPool warns of a seed here.
        self.playing[:], self.finished[:], self._arrived[:] = True, False, False

    def step(self, actions: Sequence[Any] | np.ndarray) -> Outcomes:
        self._actions: Any = actions
        if not isinstance(actions, np.ndarray):
            batch: Any = create_empty_array(self.action_space, len(self))
            self._actions = concatenate(self.action_space, actions, batch)
        acted = self.playing
        rewards, terminated, truncated = self._step()
        if not self._is_declared and (rewards[~acted].any() or "final_obs" in self.infos):
            raise UserError(
                f"{self.name} does not reset a row in the step after its ending, as Gymnasium's default is. Set its "
                'metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it follows.'
            )
        terminated, truncated = terminated & acted, truncated & acted
        self.finished = terminated | truncated
        self.playing, self._arrived = acted & ~self.finished, ~acted
        if self._mode == AutoresetMode.SAME_STEP and "final_obs" not in self.infos and (truncated & ~terminated).any():
            raise UserError(f'{self.name} resets in the same step, and so must give info["final_obs"] at a time limit')
        return np.where(acted, rewards, 0), terminated, truncated

    def renew(self) -> np.ndarray:
        begun = self._arrived if self._mode == AutoresetMode.NEXT_STEP else ~self.playing
        if self._mode == AutoresetMode.DISABLED and begun.any():
            self._reset(options={"reset_mask": begun.copy()})
        elif not (self.playing | begun).any():  # No row waits for an action, so the step that resets can come at once.
            self._step()
            begun = ~begun
        self.playing = self.playing | begun
        self.finished, self._arrived = np.zeros((2, len(self)), bool)
        return begun

    def cut(self, rows: np.ndarray) -> None:
        if self._mode != AutoresetMode.DISABLED:
            raise UserError(
                f"a wrapper or max_episode_steps has ended an episode of {self.name}, which resets its rows by itself. "
                "Give the simulator its time limit in the function that builds it, or use AutoresetMode.DISABLED."
            )
        self.playing, self.finished = self.playing & ~rows, self.finished | rows

    def seen(self, row: int) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.observations, self.infos
        if self._mode == AutoresetMode.SAME_STEP and self.finished[row] and "final_obs" in infos:
            observations, infos = infos["final_obs"], infos.get("final_info", infos)
            if isinstance(observations, np.ndarray):  # It may hold whole observations as objects.
                return copy.deepcopy(observations[row]), self._info_of(infos, row)
        return _row_of(observations, self.observation_space, row), self._info_of(infos, row)

    def render(self, row: int) -> Any:
        images = self.env.render([row]) if self._is_pool else self.env.render()[row:]
        return images[0]

    def layers(self) -> list[Any]:
        found = [self.env]
        while isinstance(found[-1], VectorWrapper):
            found.append(found[-1].env)
        return found

    def mask_method(self) -> Callable[[int], Any] | None:
        return self._mask_of if self._has_mask_method else None

    def stack_size(self) -> int:
        if self._is_pool:
            return self.env.unwrapped.config.get("stack_num", 0)
        if type(self.env.unwrapped).__name__ == "AtariVectorEnv":
            return self.env.unwrapped.single_observation_space.shape[0]
        return self.get_attr("stack_size")[0] if self.has_attr("stack_size") else 0

    # A `SyncVectorEnv` or an `AsyncVectorEnv` has an environment in each row, whose attributes are meant.
    def has_attr(self, name: str) -> bool:
        return super().has_attr(name) or self._rows_have(name)

    def get_attr(self, name: str) -> list[Any]:
        if not self._rows_have(name):
            return super().get_attr(name)
        return list(self.env.unwrapped.call("get_wrapper_attr", name))  # Its `get_attr` would call a method.

    def set_attr(self, name: str, value: Any) -> None:
        if self._rows_have(name):
            self.env.unwrapped.set_attr(name, [value] * len(self))
        else:
            super().set_attr(name, value)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> list[Any]:
        if self._rows_have(name):
            return list(self.env.unwrapped.call(name, *arguments, **keywords))
        return super().call(name, *arguments, **keywords)

    def _rows_have(self, name: str) -> bool:
        bare = self.env.unwrapped
        return isinstance(bare, SyncVectorEnv | AsyncVectorEnv) and all(bare.call("has_wrapper_attr", name))

    def _reset(self, **arguments: Any) -> None:
        with watchdog.timed("reset"):
            self._take(*self.env.reset(**arguments))

    def _step(self) -> Outcomes:
        with watchdog.timed("step"):
            result = self.env.step(self._actions)
        if len(result) != 5:
            raise UserError(
                f"the step of {self.name} must return (observations, rewards, terminated, truncated, infos)"
            )
        self._take(result[0], result[4])
        outcomes = np.array(result[1], float), np.array(result[2], bool), np.array(result[3], bool)
        if any(array.shape != self.playing.shape for array in outcomes):
            raise UserError(
                f"{self.name} must give one reward, terminated and truncated for each of its {len(self)} rows"
            )
        return outcomes

    def _take(self, observations: Any, infos: Any) -> None:
        if not isinstance(infos, dict):
            raise UserError(f"{self.name} must give its infos as one dictionary, and gave a {type(infos).__name__}")
        for keys, shape in self._shapes.items():
            try:
                found = np.shape(part_of(observations, keys))
            except (LookupError, TypeError):
                found = ()
            if found != shape:
                raise UserError(
                    f"{self.name} gave observations{''.join(f'[{key!r}]' for key in keys)} of shape {found}, and its "
                    f"rows and its space make {shape}. Every call must answer for all rows: leave out any batch_size."
                )
        self.observations, self.infos, self._masks = copy.deepcopy(observations), infos, None

    def _info_of(self, infos: Mapping[str, Any], row: int) -> dict[str, Any]:
        """One row's entries. Beside a `key`, Gymnasium puts an array `_key` that says which rows have it."""
        info = {}
        for key, value in infos.items():
            is_marker = isinstance(key, str) and key.startswith("_") and key[1:] in infos
            if is_marker or key in _FINALS or (f"_{key}" in infos and not infos[f"_{key}"][row]):
                continue
            if isinstance(value, Mapping):
                value = self._info_of(value, row)
            elif isinstance(value, list | tuple) and len(value) == len(self):
                value = value[row]
            elif isinstance(value, np.ndarray) and value.shape[:1] == (len(self),):
                value = copy.copy(value[row])
            info[key] = value
        return info

    def _mask_of(self, row: int) -> Any:
        if self._mode == AutoresetMode.SAME_STEP and self.finished[row]:
            return None  # The method already speaks of the next episode.
        if self._masks is None:
            results = self.call(_MASK_METHOD)
            self._masks = results if self._rows_have(_MASK_METHOD) else results[0]
        return self._masks[row]

    def _check_for_normalisers(self) -> None:
        for attribute, wrapper in _NORMALISERS.items():
            if self.has_attr(attribute) and any(self.get_attr("update_running_mean")):
                raise UserError(
                    f"{self.name} has {wrapper} inside, whose statistics would be neither shared nor saved. Take it "
                    f"out, and give --env_wrappers=gymnasium.wrappers:{wrapper} instead."
                )


def _row_of(batch: Any, space: gymnasium.Space, row: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _row_of(batch[key], part, row) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_row_of(batch[index], part, row) for index, part in enumerate(space))
    return batch[row]
