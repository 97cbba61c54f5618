"""The names of variables: which are weights, how to rename them, and which renaming would make them fit."""

import collections
import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tfdist.errors import UserError

T = TypeVar("T")
Rename = str | Iterable[str] | Mapping[str, str]
# None stands for any size.
Shapes = Mapping[str, Sequence[int | None]]

TARGET_SCOPE = "tfdist/target/"  # A target network's names are its online network's, after this.

_OPTIMIZER_STATE = re.compile(
    r"(^|/)(Adam|RMSProp|RMSPropApplier|Momentum|Adagrad|Adadelta|Ftrl|beta[12]_power)(_\d+)?$|^tfdist/"
)
# Below a variable and in its shape, these are weights all the same.
_NO_SLOT = re.compile(r"ExponentialMovingAverage(_\d+)?|ema|mask|sigma|noise|scale|[uvg]", re.IGNORECASE)
# `tf.layers` says kernel and bias. `tf.contrib`, and the cells before TF 1.2, say weights and biases.
_OTHER_LEAF = {"weights": "kernel", "kernel": "weights", "bias": "biases", "biases": "bias"}
_MAX_SUGGESTED = 8


def unused_weights(arrays: Mapping[str, np.ndarray], wanted: Collection[str], spare: str = "") -> list[str]:
    """The unwanted arrays, apart from optimiser state, counters, and names that begin with the pattern `spare`."""
    scopes = {name.split("/")[0] for name in wanted}
    return [
        name
        for name, array in sorted(arrays.items())
        if name not in wanted
        and np.asarray(array).dtype.kind == "f"
        and (np.ndim(array) > 0 or name.split("/")[0] in scopes)
        and not _OPTIMIZER_STATE.search(name)
        and not _slot_owner(name, arrays)
        and not (spare and re.match(spare, name))
    ]


def _slot_owner(name: str, arrays: Mapping[str, Any]) -> str | None:
    """The variable whose slot `name` is. TF1 calls it `[scope/]variable/name`, after the optimiser's own `name`."""
    *parts, leaf = name.split("/")
    # `target/w/b` is no slot of a variable `w`, whose short name could be any scope's.
    owners = ("/".join(parts[start:]) for start in range(max(len(parts) - 1, 1)) if not _NO_SLOT.fullmatch(leaf))
    return next((x for x in owners if x in arrays and np.shape(arrays[x]) == np.shape(arrays[name])), None)


def respelt(arrays: Mapping[str, T], weights: Collection[str], slots: Collection[str]) -> dict[str, T]:
    """The arrays under the wanted names, where TF1 spelt those otherwise.

    A layer's `weights` may be its `kernel`, and its `bias` its `biases`. The slot `w/RMSProp_1` may be
    `train/w/RMSPropA_1`, if the optimiser's name has its kind in it.
    """
    pairs = {}
    for name in weights:
        scope, _, leaf = name.rpartition("/")
        other = f"{scope}/{_OTHER_LEAF.get(leaf)}"
        if name not in arrays and other in arrays and other not in weights:
            pairs[other] = name
    arrays = renamed(arrays, pairs) if pairs else dict(arrays)
    stored = collections.defaultdict(list)
    for name in arrays.keys() - {*weights, *slots}:
        stored[_slot_owner(name, arrays)].append(name)
    for name in (name for name in slots if name not in arrays):
        scoped, _, slot = name.rpartition("/")
        variable = max((x for x in weights if f"/{scoped}".endswith(f"/{x}")), key=len, default="")
        kind, _, number = slot.lower().partition("_")
        leaves = {other: other.rpartition("/")[2].lower() for other in stored[variable] if other in arrays}
        same = [other for other, leaf in leaves.items() if kind in leaf and leaf.endswith("_1") == (number == "1")]
        if len(same) == 1:  # With several, the variable had several optimisers.
            arrays[name] = arrays.pop(same[0])
    return arrays


def pairs_of(rename: Rename) -> dict[str, str]:
    """Each old prefix with its new one, from the text `OLD=NEW,...`, a list of such items, or a mapping."""
    if isinstance(rename, Mapping):
        rename = [f"{old}={new}" for old, new in rename.items()]
    pairs = {}
    for item in filter(None, rename.split(",") if isinstance(rename, str) else rename):
        if item.count("=") != 1:
            raise UserError(f"--rename={item}: write OLD=NEW, and commas between several")
        old, new = (side.strip().removesuffix(":0").strip("/") for side in item.split("="))
        pairs[old] = new
    return pairs


def is_under(name: str, scope: str) -> bool:
    """Whether `name` is `scope` or lies in it. The empty scope holds every name."""
    return not scope or f"{name}/".startswith(f"{scope}/")


def renamed(items: Mapping[str, T], pairs: Mapping[str, str]) -> dict[str, T]:
    """Replaces each name's longest prefix among `pairs`. Where `a/` exists, the prefix `a` does not match `ab/`."""
    scopes = {old for old in pairs if any(is_under(name, old) for name in items)}

    def translate(name: str) -> str:
        for old in sorted(pairs, key=len, reverse=True):
            if is_under(name, old) if old in scopes else name.startswith(old):
                return (pairs[old] + (name.removeprefix(old) if old else f"/{name}")).lstrip("/")
        return name

    sources: dict[str, str] = {}
    for name in items:
        target = translate(name)
        # TF1 names a slot that was made inside a scope `scope/variable/Adam`, so its middle needs renaming too.
        if _OPTIMIZER_STATE.search(name) or _slot_owner(name, items):
            variable = next((other for other in items if "/" in other and f"/{other}/" in target), None)
            target = target.replace(f"/{variable}/", f"/{translate(variable)}/") if variable else target
        if sources.setdefault(target, name) != name:
            raise UserError(f"--rename: both {sources[target]} and {name} would be named {target}")
    return {target: items[name] for target, name in sources.items()}


def suggest_rename(arrays: Mapping[str, np.ndarray], wanted: Shapes, spare: str = "") -> str:
    """The value of a `--rename` under which the arrays have every wanted name and shape, or nothing."""
    pairs: dict[str, str] = {}
    current = dict(arrays)
    while missing := [name for name in wanted if name not in current]:
        moved = {name for name in arrays if any(is_under(name, old) for old in pairs)}
        left = [name for name in unused_weights(arrays, wanted, spare) if name not in moved]
        fitting = [name for name in left if _fits(arrays[name], wanted[missing[0]])]
        if not fitting or len(pairs) == _MAX_SUGGESTED:
            return ""
        source = max(fitting, key=lambda name: _likeness(name, missing[0]))
        for shared in range(_shared_parts(source, missing[0]), -1, -1):
            old, new = ("/".join(name.split("/")[: -shared or None]) for name in (source, missing[0]))
            # Take the shortest prefix that moves no variable which has the right name already.
            if not any(is_under(name, old) for name in wanted if name in arrays):
                break
        pairs[old] = new
        try:
            current = renamed(arrays, pairs)
        except UserError:
            return ""
    fits = all(_fits(current[name], shape) for name, shape in wanted.items())
    return ",".join(f"{old}={new}" for old, new in pairs.items()) if fits else ""


def _fits(array: np.ndarray, shape: Sequence[int | None]) -> bool:
    sizes = np.shape(array)
    return len(sizes) == len(shape) and all(need in (None, size) for size, need in zip(sizes, shape, strict=True))


def _shared_parts(first: str, second: str) -> int:
    """How many parts at their ends two names have in common."""
    parts = list(zip(reversed(first.split("/")), reversed(second.split("/")), strict=False))
    return next((index for index, (one, other) in enumerate(parts) if one != other), len(parts))


def _likeness(name: str, wanted: str) -> tuple[int, bool, float]:
    is_copy = bool(re.match(r"\w+_\d+/", name))  # Such as net_3/, which is one thread's copy of the network.
    return _shared_parts(name, wanted), not is_copy, difflib.SequenceMatcher(None, name, wanted).ratio()
