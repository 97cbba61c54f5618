"""From what a user names (a directory, a prefix or any file) to checkpoint prefixes."""

import os
import re
from pathlib import Path, PureWindowsPath

from tfdist.errors import UserError

STATE_FILE = "checkpoint"
_SUFFIX = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_V1_MAGIC = bytes.fromhex("57fb808b247547db")  # The last bytes of a LevelDB table.
_MAX_DIRECTORIES = 10_000
_STATE_CHARACTERS = 1 << 20  # Another program may have saved gigabytes under that name.


def find(path: str | os.PathLike[str]) -> list[Path]:
    """The prefixes that `path` can mean, best first. Only a directory gives more than one."""
    if not str(path):
        raise UserError("the checkpoint's path is empty")
    try:
        path = Path(path).expanduser()
        if path.name == STATE_FILE and path.is_file():
            path = path.parent
        if path.is_dir():
            return in_directory(path) or _below(path)
        prefix = path.with_name(_SUFFIX.sub("", path.name))
        if files_of(prefix):
            return [prefix]
        nearby = [found.name for found in in_directory(path.parent)]
    except OSError as error:
        raise UserError(f"cannot look for a checkpoint at {path}: {error.strerror}") from None
    except (ValueError, RuntimeError) as error:  # The name is no path, or starts with ~ and an unknown user.
        raise UserError(f"cannot look for a checkpoint at {path}: {error}") from None
    hint = f" {path.parent} has {', '.join(nearby[:5])}." if nearby else ""
    raise UserError(f"there is no checkpoint at {path}.{hint}")


def in_directory(directory: Path) -> list[Path]:
    """The checkpoints directly in a directory: `name-<step>` from the newest, then the state file's, then the rest."""
    if not directory.is_dir():
        return []
    names = {path.name for path in directory.iterdir()}
    prefixes = {name.removesuffix(".index") for name in names if name.endswith(".index")}
    prefixes |= {name for name in names if not _SUFFIX.search(name) and _is_v1(directory / name)}
    named = named_by_state_file(directory)
    if not prefixes:  # Name the remains of a checkpoint, so that the reader can say which file is missing.
        prefixes = {_SUFFIX.sub("", name) for name in names if _SUFFIX.search(name)} | (names & {named})

    def rank(name: str) -> tuple[object, ...]:
        numbers = [-int(number) for number in re.findall(r"\d+", name)]
        step = step_of(directory / name)
        return (step is None, -(step or 0), name != named, numbers[-1:] or [0], name)

    return [directory / name for name in sorted(prefixes, key=rank)]


def step_of(prefix: Path) -> int | None:
    """The step in a name such as `model.ckpt-120`."""
    match = re.search(r"-(\d+)$", prefix.name)
    return int(match[1]) if match else None


def files_of(prefix: Path) -> list[Path]:
    """The files of one checkpoint."""
    if not prefix.parent.is_dir():
        return []
    return [path for path in prefix.parent.iterdir() if _SUFFIX.sub("", path.name) == prefix.name and path.is_file()]


def _below(top: Path) -> list[Path]:
    found = []
    for count, (directory, children, _) in enumerate(os.walk(top)):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if count > _MAX_DIRECTORIES:
            raise UserError(f"{top} holds no checkpoint itself and is too large to search; name the run's directory")
        if prefixes := in_directory(Path(directory)):
            found.append(prefixes)
    if not found:
        raise UserError(f"there is no checkpoint in or below {top}")
    if len(found) > 1:
        listing = "".join(f"\n  {prefixes[0].parent}" for prefixes in found[:10])
        raise UserError(f"{top} holds {len(found)} runs; name one of them:{listing}")
    return found[0]


def named_by_state_file(directory: Path) -> str | None:
    """The newest checkpoint according to TF1's state file. Only its name counts, since the folder may have moved."""
    try:
        with (directory / STATE_FILE).open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_STATE_CHARACTERS)
    except OSError:
        return None
    match = re.search(r'^[ \t]*model_checkpoint_path:\s*"(.*)"', text, re.MULTILINE)
    return PureWindowsPath(match[1]).name if match else None


def _is_v1(path: Path) -> bool:
    if not path.is_file() or path.suffix == ".damaged":
        return False
    try:
        with path.open("rb") as file:
            file.seek(-len(_V1_MAGIC), os.SEEK_END)
            return file.read() == _V1_MAGIC
    except OSError:
        return False
