"""What a checkpoint holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from tfdist.errors import UserError

VERSION = 1
VERSION_KEY = "tfdist/format_version"
HEADER_KEY = "tfdist/header"
_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint in memory. One that an original wrote has only `path` and `arrays`.

    Attributes:
        path: The prefix of its files.
        arrays: Every variable by name.
        command: The trainer that wrote it.
        settings: That trainer's settings.
        step: The global step.
        env_steps: Agent decisions so far.
        seconds: Training time so far.
        state: The session's `state`: whatever else the system and its hooks need to go on.
    """

    path: Path
    arrays: Mapping[str, np.ndarray]
    command: str | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    step: int = 0
    env_steps: int = 0
    seconds: float = 0.0
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def replace(self, **values: Any) -> Self:
        """A copy with `values` changed."""
        return dataclasses.replace(self, **values)

    def header(self) -> dict[str, Any]:
        """What is stored as JSON beside the variables."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[2:]}

    def take(self, wanted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The stored arrays that have the names and shapes of `wanted`, or an error that lists what does not fit."""
        shapes = {name: list(np.shape(array)) for name, array in self.arrays.items()}
        missing = [f"{name} {list(np.shape(array))}" for name, array in wanted.items() if name not in shapes]
        reshaped = [
            f"{name} is {shapes[name]}, needed {list(np.shape(array))}"
            for name, array in wanted.items()
            if name in shapes and shapes[name] != list(np.shape(array))
        ]
        if not missing and not reshaped:
            return {name: self.arrays[name] for name in wanted}
        unused = [f"{name} {shapes[name]}" for name in sorted(shapes, key=len) if name not in wanted] if missing else []
        lines = [f"the checkpoint {self.path} does not fit the network that the flags describe."]
        for title, items in (("Missing", missing), ("Of another shape", reshaped), ("Unused", unused)):
            if items:
                more = f", and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
                lines.append(f"  {title}: {'; '.join(items[:_LISTED])}{more}")
        raise UserError("\n".join(lines))
