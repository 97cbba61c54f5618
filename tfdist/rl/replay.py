"""A replay: it keeps the most recent steps, and samples n-step transitions from them, uniformly or by priority.

    trajectory --Packer--> steps --Replay.extend--> two rings --Replay.sample--> transitions

Consecutive observations share most of their frames, so one ring holds each frame once, and the other holds the steps,
which refer to frames by number. Returns are summed when they are sampled. So a return can run on into a trajectory that
arrives later, and what is stored depends on neither `n_step` nor the discount.
"""

from collections.abc import Hashable

import cv2
import numpy as np

from tfdist.nn.layout import Arrays
from tfdist.rl.trajectory import Trajectory

_FRAME_NUMBERS, _MASKS = ("observations", "next_observations"), ("masks", "next_masks")
_SMALL_FRAME_BYTES = 4096
_STEP_BYTES = 128  # About what a step takes beside its frames, their numbers and its action.
# An error counts as at least this share of the mean. Otherwise a step that happened to be predicted exactly would
# hardly ever be drawn again, and would then have a huge importance weight.
_LEAST_ERROR = 0.05


class Packer:
    """Turns the consecutive trajectories of some rows into steps: plain arrays, which can be sent and saved.

    `frames` holds the bytes of each distinct frame. The other arrays have a row for each valid step:

        observations, next_observations   The numbers of the frames that make up each of the two
        actions, rewards, terminated      As in the trajectory
        masks, next_masks                 The allowed actions, if the trajectory has any masks
        goes_on                           Whether the episode has another step
        keys                              That next step has this one's key plus 1. An episode's first key is random

    The keys let a replay join up an episode, whatever has been lost on the way.
    """

    def __init__(self, stack: int = 1) -> None:
        """An observation is `stack` images of bytes, joined along their last axis. With 1 it can be anything."""
        self._stack, self._rng, self._keys = stack, np.random.default_rng(), np.zeros(0, np.int64)

    def __call__(self, trajectory: Trajectory) -> dict[str, np.ndarray]:
        valid, goes_on = trajectory.valid, trajectory.valid & ~trajectory.ends
        steps = {
            **self._frames(trajectory),
            "actions": trajectory.actions[valid],
            "rewards": trajectory.rewards[valid].astype(np.float32),
            "terminated": trajectory.terminated[valid],
            "goes_on": goes_on[valid],
            "keys": self._next_keys(goes_on)[valid],
        }
        if (next_masks := trajectory.next_masks()) is not None:
            masks = np.ones_like(next_masks) if trajectory.masks is None else trajectory.masks[:-1]
            # An episode may end on a mask that allows nothing, which would survive a discount of 0.
            steps |= {"masks": masks[valid], "next_masks": (next_masks | trajectory.terminated[..., None])[valid]}
        return steps

    def _next_keys(self, goes_on: np.ndarray) -> np.ndarray:
        keys = self._rng.integers(2**62, size=(len(goes_on) + 1, goes_on.shape[1]))
        if len(self._keys) == goes_on.shape[1]:
            keys[0] = self._keys
        for t, row in enumerate(goes_on):
            np.add(keys[t], 1, out=keys[t + 1], where=row)
        self._keys = keys[-1]
        return keys[:-1]

    def _frames(self, trajectory: Trajectory) -> dict[str, np.ndarray]:
        valid, pool = trajectory.valid, list(trajectory.observations.reshape(-1, 1, *trajectory.observations.shape[2:]))
        before = np.arange(valid.size).reshape(valid.shape)
        after = np.where(trajectory.terminated, before, before + valid.shape[1])  # What an ending led to is not kept.
        if finals := trajectory.finals:
            after[trajectory.truncated] = len(pool) + np.arange(len(finals.observations))
            pool += list(finals.observations[:, None])
        known: dict[bytes, int] = {}
        numbers = np.zeros((len(pool), self._stack), np.int64)
        # They go in the order of their steps, which is the order in which a replay gives them up.
        for index in dict.fromkeys(np.column_stack([before[valid], after[valid]]).ravel().tolist()):
            frames = np.split(pool[index], self._stack, axis=-1) if self._stack > 1 else [pool[index]]
            numbers[index] = [known.setdefault(frame.tobytes(), len(known)) for frame in frames]
        return {
            "frames": np.frombuffer(b"".join(known), np.uint8).reshape(len(known), pool[0].nbytes // self._stack),
            "observations": numbers[before[valid]],
            "next_observations": numbers[after[valid]],
        }


class FrameRing:
    """The most recent frames. Each has a number, which counts all that were stored before it.

    Attributes:
        reach: A frame that equals one of the last so many is not stored again.
    """

    def __init__(self, steps: int, frame_bytes: int) -> None:
        self.reach, self._added = self._reach_for(steps), 0
        self._frames = np.zeros((self.length_for(steps, frame_bytes), frame_bytes), np.uint8)
        self._by_hash = np.full(4 * self.reach, -1)  # Where two frames collide, the earlier one is merely not found.

    @staticmethod
    def _reach_for(steps: int) -> int:
        return steps // 32 + 64

    @classmethod
    def length_for(cls, steps: int, frame_bytes: int) -> int:
        """How many frames serve so many steps.

        A step brings one new frame, and one more if a time limit ended the episode before it. There is room for that at
        every step if frames are small, and otherwise at one step in 32. Beyond that, the oldest steps leave early.
        """
        return steps + (steps if frame_bytes < _SMALL_FRAME_BYTES else steps // 32) + cls._reach_for(steps)

    @property
    def oldest(self) -> int:
        """The number of the oldest frame that has not been overwritten."""
        return self._added - len(self._frames)

    @property
    def oldest_shared(self) -> int:
        """No later call of `add` returns a lower number."""
        return self._added - self.reach

    def add(self, frame: np.ndarray) -> int:
        """The number of that frame, which is stored unless it is a recent one."""
        content = frame.tobytes()
        number = int(self._by_hash[place := hash(content) % len(self._by_hash)])
        if number < max(self.oldest_shared, 0) or self._frames[number % len(self._frames)].tobytes() != content:
            number = self._by_hash[place] = self._added
            self._frames[number % len(self._frames)] = frame
            self._added += 1
        return number

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        return self._frames.take(numbers % len(self._frames), axis=0)


class SumTree:
    """Draws places in proportion to their priorities. Node n holds the sum of nodes 2n and 2n + 1."""

    def __init__(self, size: int) -> None:
        self._depth = (size - 1).bit_length()
        self._nodes = np.zeros(2 << self._depth)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        return self._nodes[places + (1 << self._depth)]

    def __setitem__(self, places: np.ndarray, priorities: np.ndarray | float) -> None:
        nodes = places + (1 << self._depth)
        self._nodes[nodes] = priorities
        for _ in range(self._depth):
            self._nodes[nodes >> 1] = self._nodes[nodes] + self._nodes[nodes ^ 1]
            nodes >>= 1

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """So many places, independently."""
        nodes, remaining = np.ones(count, np.int64), rng.random(count) * self._nodes[1]
        for _ in range(self._depth):
            nodes <<= 1
            left = self._nodes[nodes]
            goes_right = (remaining >= left) & (self._nodes[nodes + 1] > 0)  # Rounding must not lead to an empty leaf.
            remaining -= left * goes_right
            nodes += goes_right
        return nodes - (1 << self._depth)


class Replay:
    """Keeps the last `capacity` steps that it is given. `len` says how many it has.

    Attributes:
        added: How many steps it has ever been given. A step's number counts those before it.
    """

    def __init__(
        self,
        capacity: int,
        n_step: int = 1,
        discount: float = 0.99,
        *,
        priority_exponent: float = 0.0,
        stack: int = 1,
        observation: np.dtype | None = None,
    ) -> None:
        """Allocates nothing large until the first steps arrive.

        Args:
            capacity: The most steps.
            n_step: A transition spans so many steps, or fewer if its episode ends or the rest have not arrived.
            discount: Of the rewards within a transition.
            priority_exponent: A step is drawn in proportion to this power of its last error (Schaul et al. 2016, arXiv
                1511.05952). With 0 all are equally likely.
            stack: As for `Packer`.
            observation: The type and shape of an observation. `add` finds it out, but `extend` needs it.
        """
        if capacity < 1 or n_step < 1:
            raise ValueError(f"capacity and n_step must be at least 1, not {capacity} and {n_step}")
        self._capacity, self._n_step, self._discount = capacity, n_step, discount
        self._stack, self._observation = stack, observation
        self._exponent, self._top_priority = priority_exponent, 1.0
        self._priorities = SumTree(capacity) if priority_exponent else None
        self._packers: dict[Hashable, Packer] = {}
        self._columns: dict[str, np.ndarray] = {}
        self._following = np.zeros(capacity, np.int64)  # The number of the episode's next step, or 0 if there is none.
        self._oldest_frames = np.zeros(capacity, np.int64)  # The oldest that this step or any later one refers to.
        self._awaited: dict[int, int] = {}  # By the key of a step that is yet to come, the number of the one before it.
        self._first = self.added = 0

    def __len__(self) -> int:
        return self.added - self._first

    @staticmethod
    def bytes_needed(capacity: int, observation_bytes: int, stack: int, action_bytes: int) -> int:
        """About the memory that it takes when it is full."""
        frame = observation_bytes // stack
        return FrameRing.length_for(capacity, frame) * frame + capacity * (_STEP_BYTES + 16 * stack + action_bytes)

    def add(self, trajectory: Trajectory, source: Hashable = None) -> None:
        """Stores the valid steps. With a `source`, the rows go on from where its last trajectory stopped."""
        self._observation = np.dtype((trajectory.observations.dtype, trajectory.observations.shape[2:]))
        packer = Packer(self._stack)
        self.extend((packer if source is None else self._packers.setdefault(source, packer))(trajectory))

    def extend(self, steps: Arrays) -> None:
        """Stores what a `Packer` or `export` gave, in place of the oldest steps. New steps have the top priority."""
        if not (count := len(steps["keys"])):
            return
        if not self._columns:
            self._frames = FrameRing(self._capacity, steps["frames"].shape[1])
        frame_numbers = np.array([self._frames.add(frame) for frame in steps["frames"]])
        columns = {name: x[-self._capacity :] for name, x in steps.items() if name != "frames"}
        columns |= {name: frame_numbers[columns[name]] for name in _FRAME_NUMBERS}
        self.added += count
        numbers = np.arange(self.added - len(columns["keys"]), self.added)
        places = numbers % self._capacity
        for name in columns.keys() - self._columns.keys():
            # An environment need not give a mask at every step, and a step without one allows every action.
            allocate = np.ones if name in _MASKS else np.zeros
            self._columns[name] = allocate((self._capacity, *columns[name].shape[1:]), columns[name].dtype)
        for name, column in self._columns.items():
            column[places] = columns.get(name, True)
        oldest = np.hstack([columns[name] for name in _FRAME_NUMBERS]).min(axis=1)
        self._oldest_frames[places] = np.minimum.accumulate(oldest[::-1])[::-1].clip(max=self._frames.oldest_shared)
        if self._priorities:
            self._priorities[places] = self._top_priority
        self._drop_oldest()
        self._link(numbers, columns["keys"], columns["goes_on"])

    def export(self, first: int, stop: int) -> dict[str, np.ndarray]:
        """Those that it still has of the steps with these numbers, in the form that `extend` takes."""
        places = np.arange(max(first, self._first), min(stop, self.added)) % self._capacity
        steps = {name: column[places] for name, column in self._columns.items()}
        used = np.union1d(*(steps[name] for name in _FRAME_NUMBERS))
        return (
            steps | {"frames": self._frames[used]} | {name: used.searchsorted(steps[name]) for name in _FRAME_NUMBERS}
        )

    def fault_in(self, steps: Arrays, action: np.dtype, choices: int) -> str:
        """Why steps from a file cannot be this replay's, or an empty text. With `choices` they must have masks."""
        assert self._observation is not None
        expected = {
            "frames": np.dtype((np.uint8, (self._observation.itemsize // self._stack,))),
            **dict.fromkeys(_FRAME_NUMBERS, np.dtype((np.int64, (self._stack,)))),
            **dict.fromkeys(_MASKS if choices else (), np.dtype((bool, (choices,)))),
            **dict.fromkeys(("terminated", "goes_on"), np.dtype(bool)),
            **{"actions": action, "rewards": np.dtype(np.float32), "keys": np.dtype(np.int64)},
        }
        found = {name: np.dtype((x.dtype, x.shape[1:])) for name, x in steps.items()}
        if found != expected or len({len(x) for name, x in steps.items() if name != "frames"}) > 1:
            return "its arrays do not have this run's types and shapes"
        if any(((steps[name] < 0) | (steps[name] >= len(steps["frames"]))).any() for name in _FRAME_NUMBERS):
            return "it refers to frames that it does not hold"
        return ""

    def sample(self, batch_size: int, rng: np.random.Generator, correction: float = 1.0) -> dict[str, np.ndarray]:
        """Draws transitions with replacement. The target of each is `rewards + discounts * V(next_observations)`.

        Args:
            batch_size: How many.
            rng: What it draws from.
            correction: With priorities, the power of the importance weights. 1 removes all of the draw's bias.

        Returns:
            `observations` and `actions`, of a transition's first step;
            `rewards`, the sum of discount^i r_(t+i) over its k steps;
            `discounts`, which is discount^k, or 0 if the episode terminated;
            `next_observations`, what its last step led to: at a time limit the final one, after a termination zeros;
            `masks` and `next_masks`, the allowed actions in those two observations, if there have been any masks;
            with priorities, the importance `weights`, whose mean is 1, and the `places` for `prioritise`.
        """
        if not len(self):
            raise ValueError("the replay is empty: add a trajectory before sampling")
        columns, batch = self._columns, {}
        if self._priorities:
            first = self._priorities.draw(batch_size, rng)
            weights = self._priorities[first] ** -correction
            batch = {"places": first, "weights": (weights / weights.mean()).astype(np.float32)}
        else:
            first = rng.integers(self._first, self.added, batch_size) % self._capacity
        last, rewards, discounts = first, columns["rewards"][first], np.full(batch_size, self._discount, np.float32)
        for _ in range(self._n_step - 1):
            goes_on = (following := self._following[last]) > 0
            last = np.where(goes_on, following % self._capacity, last)
            rewards += goes_on * discounts * columns["rewards"][last]
            discounts[goes_on] *= self._discount
        terminated = columns["terminated"][last]
        batch |= {
            "observations": self._observations(columns["observations"][first]),
            "actions": columns["actions"][first],
            "rewards": rewards,
            "discounts": discounts * ~terminated,
            "next_observations": self._observations(columns["next_observations"][last]),
        }
        batch["next_observations"][terminated] = 0
        if "masks" in columns:
            batch |= {"masks": columns["masks"][first], "next_masks": columns["next_masks"][last]}
        return batch

    def prioritise(self, places: np.ndarray, errors: np.ndarray) -> None:
        """Sets the priorities of the last sample from its errors. Nothing may have been added in between."""
        if self._priorities is None:
            raise ValueError("this replay is uniform: give it a priority_exponent")
        if np.isfinite(errors).all():  # Reporting a NaN is the trainer's job.
            sizes = np.abs(errors, dtype=np.float64)
            priorities = sizes.clip(min=_LEAST_ERROR * sizes.mean() + 1e-12) ** self._exponent
            self._priorities[places] = priorities
            self._top_priority = max(self._top_priority, priorities.max())

    def _drop_oldest(self) -> None:
        """Gives up the steps that have been overwritten, and those that have lost a frame."""
        kept = self._first = max(self._first, self.added - self._capacity)
        while len(self) and self._oldest_frames[self._first % self._capacity] < self._frames.oldest:
            self._first += 1
        if self._priorities and self._first > kept:
            self._priorities[np.arange(kept, self._first) % self._capacity] = 0.0

    def _link(self, numbers: np.ndarray, keys: np.ndarray, goes_on: np.ndarray) -> None:
        """Makes each new step the successor of the one before it in its episode."""
        self._following[numbers % self._capacity] = 0
        for number, key, is_continued in zip(numbers.tolist(), keys.tolist(), goes_on.tolist(), strict=True):
            if (before := self._awaited.pop(key, -1)) >= self._first:
                self._following[before % self._capacity] = number
            if is_continued:
                self._awaited[key + 1] = number
        while self._awaited and self._awaited[key := next(iter(self._awaited))] < self._first:
            del self._awaited[key]

    def _observations(self, frame_numbers: np.ndarray) -> np.ndarray:
        assert self._observation is not None
        shape, frames = self._observation.shape, self._frames[frame_numbers.T]
        if self._stack > 1:  # OpenCV interleaves bytes many times as fast as NumPy does.
            frames = cv2.merge(list(frames.reshape(self._stack, len(frame_numbers), -1, shape[-1] // self._stack)))
        return frames.reshape(len(frame_numbers), -1).view(self._observation.base).reshape(len(frame_numbers), *shape)
