"""The order of rows in a variable that TF1 partitioned.

A checkpoint's reader joins the parts end to end. That is right for a variable that was used whole, and for one that was
looked up with `partition_strategy="div"`. But `embedding_lookup` defaults to "mod", under which id `i` is row `i // n`
of part `i % n`. The variables do not record which it was. The graph in a `.meta` file does, and otherwise only the
names are left to judge by.
"""

import collections
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from tfdist.console import log
from tfdist.errors import UserError

Strategy = str | Iterable[str] | Mapping[str, str]

# How a reader describes a partitioned variable: in format V1 by one line, and in V2 by a line for each part.
_V1_VARIABLE = re.compile(rb"^(.+) \(DT_\w+\) \[[\d,]+\], (\d+) slices$", re.MULTILINE)
_V2_PART = re.compile(rb"^\x00([^\x00]+)\x00\x01.*? \(DT_\w+\) \[(\d+)", re.MULTILINE | re.DOTALL)
_PASSING_ON = {"Identity", "ReadVariableOp", "Enter", "RefEnter", "Switch", "RefSwitch", "Cast"}
_GATHERS = {"Gather", "GatherV2", "ResourceGather"}
# Feature columns look up with "div", and a layer's kernel and bias are used whole.
_SURELY_IN_ORDER = re.compile(r"(^|/)linear_model/|/embedding_weights$|(^|/)(kernel|bias)$")
_TABLE_WORDS = re.compile(r"emb|emb[es].*|nce|tables?|lookup")
_LAYER_WORDS = {"w", "weight", "weights", "kernel", "matrix", "bias", "biases"}


def joined(path: str, reader: Any) -> dict[str, np.ndarray]:
    """Every variable, with its parts end to end. In format V1 only an op can join them."""
    dtypes = reader.get_variable_to_dtype_map()
    sliced = {name.decode() for name, _ in _V1_VARIABLE.findall(reader.debug_string())}

    def restored(name: str) -> tf.Tensor:
        return tf.raw_ops.RestoreV2(prefix=path, tensor_names=[name], shape_and_slices=[""], dtypes=[dtypes[name]])[0]

    return {name: np.asarray(restored(name) if name in sliced else reader.get_tensor(name)) for name in dtypes}


def in_order_of_ids(prefix: Path, reader: Any, arrays: Mapping[str, np.ndarray], strategy: Strategy) -> dict[str, Any]:
    """The arrays, with each id's row at that id. It says how it has read each partitioned variable."""
    chosen, counts = _choices(strategy), _parts_by_rows(reader, arrays)
    variables = {name: _variable_of(name, counts, arrays) for name in counts}
    if unknown := sorted(chosen.keys() - {"", *variables.values()}):
        known = ", ".join(sorted(set(variables.values()))) or "none"
        raise UserError(f"--partition_strategy: {unknown[0]} is not partitioned in {prefix}. Those that are: {known}.")
    graph = _Graph(prefix) if counts else None
    ordered = dict(arrays)
    for variable in sorted(set(variables.values())):
        evidence = {
            "as asked": chosen.get(variable, chosen.get("")),
            "as in its graph": graph and graph.strategy(variable),
            "judging by its name": _guess(variable, arrays[variable].ndim),
        }
        reason, order = next((reason, order) for reason, order in evidence.items() if order)
        how = 'with "mod", the default of embedding_lookup' if order == "mod" else 'whole or with "div"'
        other = f"--partition_strategy={variable}={'div' if order == 'mod' else 'mod'}"
        remedy = f" If it was not, give {other}, or that keyword to load_checkpoint." if "name" in reason else ""
        log.info(f"{variable} has {counts[variable]} partitions. It is read as used {how}, {reason}.{remedy}")
        if order == "mod":
            ordered |= {
                name: _interleaved(arrays[name], counts[name]) for name in counts if variables[name] == variable
            }
    return ordered


def _choices(strategy: Strategy) -> dict[str, str]:
    """The strategy that the user chose for each variable. The empty name stands for all that have no entry."""
    if isinstance(strategy, Mapping):
        strategy = [f"{name}={order}" for name, order in strategy.items()]
    choices = {}
    for item in filter(None, strategy.split(",") if isinstance(strategy, str) else strategy):
        name, _, order = (side.strip() for side in item.rpartition("="))
        if order not in ("mod", "div"):
            raise UserError(f"--partition_strategy={item}: write mod or div, or NAME=mod with commas between several")
        choices[name.removesuffix(":0")] = order
    return choices


def _parts_by_rows(reader: Any, arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """How many parts each variable has, if it is split along its first axis. Format V1 does not name the axis."""
    description = reader.debug_string()
    counts = {name.decode(): int(count) for name, count in _V1_VARIABLE.findall(description)}
    parts = [(name.decode(), int(rows)) for name, rows in _V2_PART.findall(description)]
    counts |= collections.Counter(name for name, rows in parts if name in arrays and rows < len(arrays[name]))
    return {name: count for name, count in counts.items() if count > 1 and name in arrays}


def _variable_of(name: str, partitioned: Iterable[str], arrays: Mapping[str, np.ndarray]) -> str:
    """The variable that `name` is a slot or a moving average of, whose rows it follows; or else itself."""
    owners = [
        other
        for other in partitioned
        if f"/{name.rpartition('/')[0]}".endswith(f"/{other}") and arrays[other].shape == arrays[name].shape
    ]
    return max(owners, key=len, default=name)


def _guess(name: str, rank: int) -> str:
    """A variable counts as a looked-up table if it is named like one, or is a matrix not named like a layer's."""
    words, last = (re.findall("[a-z]+", part.lower()) for part in (name, name.rpartition("/")[2]))
    is_table = any(map(_TABLE_WORDS.fullmatch, words)) or (rank == 2 and not _LAYER_WORDS.intersection(last))
    return "mod" if is_table and not _SURELY_IN_ORDER.search(name) else "div"


def _interleaved(whole: np.ndarray, parts: int) -> np.ndarray:
    table = np.empty_like(whole)
    for index, rows in enumerate(np.array_split(whole, parts)):
        table[index::parts] = rows
    return table


class _Graph:
    """The ops of a checkpoint's `.meta` file, which is only parsed. Without one it is empty."""

    def __init__(self, prefix: Path) -> None:
        self._nodes: dict[str, Any] = {}
        with contextlib.suppress(OSError, DecodeError):
            graph = tf.compat.v1.MetaGraphDef.FromString(Path(f"{prefix}.meta").read_bytes()).graph_def
            self._nodes = {node.name: node for node in graph.node}
        self._takers = collections.defaultdict(list)
        for node in self._nodes.values():
            if node.input:
                self._takers[node.input[0].partition(":")[0]].append(node)

    def strategy(self, variable: str) -> str | None:
        """A lookup gathers from each part, and any other use joins the parts first. None if neither is seen."""
        uses = list(self._uses(f"{variable}/part_0"))
        lookups = [self._input(use, 1) for use in uses if use.op in _GATHERS]
        if splits := [ids for ids in lookups if ids.op == "DynamicPartition"]:
            return "mod" if any(self._input(ids, 1).op in ("FloorMod", "Mod") for ids in splits) else "div"
        return "div" if any(use.op in ("Concat", "ConcatV2") for use in uses) else None

    def _uses(self, name: str) -> Iterator[Any]:
        names = [name]
        while names:
            for node in self._takers.pop(names.pop(), ()):
                if node.op in _PASSING_ON:
                    names.append(node.name)
                else:
                    yield node

    def _input(self, node: Any, index: int) -> Any:
        """The op that makes that input, before any cast."""

        def source(node: Any, index: int) -> Any:
            return self._nodes.get("".join(node.input[index : index + 1]).partition(":")[0], tf.compat.v1.NodeDef())

        found = source(node, index)
        return source(found, 0) if found.op == "Cast" else found
