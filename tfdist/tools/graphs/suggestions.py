"""Guesses which tensors of a graph are a policy's, from how they are connected. The user has the last word."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfdist.checkpoint import Checkpoint
from tfdist.errors import UserError
from tfdist.tools.graphs import arithmetic, tracing
from tfdist.tools.graphs.meta_graph import (
    PLACEHOLDERS,
    RESHAPING,
    VARIABLES,
    MetaGraph,
    Node,
    inputs_of,
    node_of,
    short,
)

_MOST_LISTED = 8
_MOST_TRIED = 100
_LAYERS = {*arithmetic.PRODUCTS, *arithmetic.CONVOLUTIONS, "Gather", "GatherV2", "ResourceGather"}
_FILLED = {"Fill", "Const", "ZerosLike"}
_CHOOSING = {"Softmax", "ArgMax", "Multinomial"}
# What follows these is a loss, a target or a shape.
_NOT_OUTPUTS = re.compile(r".*CrossEntropy.*|Shape.*|Size|Rank|ZerosLike|OnesLike|OneHot|Assign.*|NoOp|Assert")
_PLUMBING = re.compile(
    r"Switch|Enter|Exit|NextIteration|.*While|.*If|Split.*|Unpack|TensorArray(?!Gather).*|FusedBatchNorm.*|Max"
)
_TRAINING = re.compile(r"(^|/)(gradients|\w*loss|\w*entropy\w*?)(_\d+)?/", re.IGNORECASE)
_ZERO_STATE = re.compile(r"ZeroState(_\d+)?/zeros(_\d+)?$")
_COPIES = re.compile(r"old|target|tgt|worker|local|thread|agent_?\d|(^|/)w_?\d+/", re.IGNORECASE)
_SWITCHES = {"keep": "1", "train": "false", "stochastic": "false", "step|len|batch": "1", "eps|rate|mask|done": "0"}


class _Sources(NamedTuple):
    """What a node depends on."""

    placeholders: frozenset[str] = frozenset()
    has_weights: bool = False
    loops: int = 0  # How many it lies in.


def likely(graph: MetaGraph, checkpoint: Checkpoint) -> dict[str, str]:
    """The likely outputs in words, best first, each with the flags that would run it."""
    found: dict[str, str] = {}
    for output in _outputs(graph)[:_MOST_TRIED]:
        nodes = graph.needed([output])
        stored = all(graph.stored_as(node.name)[0] in checkpoint.arrays for node in nodes if node.op in VARIABLES)
        if stored:
            found[graph.describe(output)] = _flags(graph, output, nodes)
        if len(found) == _MOST_LISTED:
            break
    return found


def facts(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `tfdist inspect` says of the graph beside a checkpoint, if there is one."""
    if not (path := Path(f"{checkpoint.path}.meta")).is_file():
        return {}
    try:
        graph = MetaGraph(path)
    except UserError as error:
        return {"graph": str(error)}
    placeholders = [f"{name}:0" for name, node in graph.nodes.items() if node.op in PLACEHOLDERS]
    return {
        "graph": f"{len(graph.nodes):,} ops, from TensorFlow {graph.version}",
        "placeholders": dict(graph.describe(name).partition(" ")[::2] for name in placeholders),
        "likely_outputs": likely(graph, checkpoint),
    }


def advice(outputs: Mapping[str, str]) -> str:
    """A sentence to append to an error, from the result of `likely`."""
    best = next(iter(outputs.values()), None)
    return f" Try {best}, or see `tfdist inspect`." if best else " `tfdist inspect` lists the placeholders."


def states(graph: MetaGraph, nodes: Sequence[Node], fed: Collection[str] = ()) -> dict[str, str | None]:
    """The tensors with which a memory begins and that nothing feeds, each with its next value if that can be told."""
    found: dict[str, str | None] = {}
    for before, after in _carried(graph, nodes):
        dtype, shape = graph.dtype(before := graph.origin(before)), graph.shape(before)
        if before in fed or graph.node(before).op.startswith("TensorArray"):
            continue
        if not (dtype and dtype.is_floating) or (shape is not None and len(shape) < 2):
            continue
        behind = graph.needed([before], fed)
        takes_fed = any(name in fed for node in behind if node.op != "Shape" for name in inputs_of(node))
        is_a_layers = any(node.op in _LAYERS for node in behind)
        if graph.node(before).op in _FILLED or not (takes_fed or is_a_layers):
            found[before] = found.get(before) or after
    # A cell's zero state is also what a loop gives beyond the end of a sequence.
    return {before: after for before, after in sorted(found.items()) if after or not any(found.values())}


def is_learnt(graph: MetaGraph, state: str) -> bool:
    """Whether the tensor with which a memory begins comes from variables."""
    is_filled = graph.node(graph.origin(state)).op in _FILLED
    return not is_filled and any(node.op in VARIABLES for node in graph.needed([state]))


def state_flag(pairs: Mapping[str, str | None]) -> str:
    """The flag for the result of `states`."""
    items = (f"{short(before)}={short(after or 'NEXT')}" for before, after in pairs.items())
    return f"--graph_state={shlex.quote(','.join(items))}"


def _carried(graph: MetaGraph, nodes: Sequence[Node]) -> Iterator[tuple[str, str | None]]:
    """What enters a loop, with what leaves it in its place; and the zero states of cells that are in no loop."""
    for node in nodes:
        tensor, names = f"{node.name}:0", inputs_of(node)
        if node.op == "Merge" and names and (enter := graph.node(names[0])).op == "Enter" and enter.input:
            switches = [other for other in graph.consumers[tensor] if other.op == "Switch"]
            exits = [other for switch in switches for other in graph.consumers[f"{switch.name}:0"]]
            yield from ((inputs_of(enter)[0], f"{other.name}:0") for other in exits if other.op == "Exit")
        elif node.op in ("While", "StatelessWhile") and (body := graph.functions.get(node.attr["body"].func.name)):
            copies = {other.name: other.input[0] for other in body.node_def if other.op == "Identity" and other.input}
            ends = zip(names, body.signature.input_arg, body.signature.output_arg, strict=False)
            for index, (name, argument, result) in enumerate(ends):
                if argument.name not in (last := body.ret[result.name], copies.get(node_of(last))):
                    yield name, f"{node.name}:{index}"
        elif (node.op == "PlaceholderWithDefault" and graph.shape(tensor)) or _ZERO_STATE.search(node.name):
            yield tensor, None


def _outputs(graph: MetaGraph) -> list[str]:
    """The tensors with which the networks end, where nothing that only a loss takes has joined them yet."""
    sources = _sources(graph)

    def is_weight(name: str) -> bool:
        return name in sources and sources[name].has_weights and not sources[name].placeholders

    layers = [node for node in graph.nodes.values() if node.op in _LAYERS and node.name in sources]
    weighted = (node for node in layers if any(is_weight(node_of(x)) for x in node.input[:2]))
    inputs = frozenset().union(*(sources[node.name].placeholders for node in weighted))
    forward = {
        name: source.placeholders
        for name, source in sources.items()
        if source.has_weights and source.placeholders and source.placeholders <= inputs
    }

    def is_dead_end(node: Node) -> bool:
        return node.op == "Split" and not any(x.name in forward for x in graph.consumers[f"{node.name}:0"])

    def is_output(node: Node) -> bool:
        takers = [x for x in graph.consumers[f"{node.name}:0"] if x.name in forward]
        # Q values go on into a maximum, and an actor's output into its critic.
        is_last = all(
            x.op in ("ArgMax", "Max") or is_dead_end(x) or _is_critic(x.name) > _is_critic(node.name) for x in takers
        )
        maker = graph.node(graph.origin(f"{node.name}:0", RESHAPING))
        is_result = node.op in _CHOOSING or (
            is_last and maker.op not in _CHOOSING and not _PLUMBING.fullmatch(maker.op)
        )
        return is_result and not sources[node.name].loops

    def rank(tensor: str) -> tuple[object, ...]:
        node, shape = graph.node(tensor), graph.shape(tensor) or []
        is_over_batch = node.op == "Softmax" and shape[-1:] == [None] and any(shape)
        width = max((size or 1 for size in shape), default=1)
        is_policy = node.op in _CHOOSING or width > 1 or bool(re.search("act|pol|pi|mu", tensor, re.IGNORECASE))
        return (
            is_over_batch or _is_critic(tensor),
            not is_policy,
            bool(_COPIES.search(tensor)),
            node.op not in _CHOOSING,
            node.op != "Softmax",
        )

    tensors = (f"{name}:0" for name in forward if is_output(graph.nodes[name]))
    distinct: dict[str, str] = {}  # Of the workers' copies, only the first is kept.
    for tensor in sorted((x for x in tensors if graph.dtype(x) and graph.shape(x) != []), key=rank):
        distinct.setdefault(
            re.sub(r"^([^/]*?)\d+(?=[^/]*/)", r"\1", tensor) if _COPIES.search(tensor) else tensor, tensor
        )
    return list(distinct.values())


def _is_critic(name: str) -> bool:
    return bool(re.search(r"critic|value|(^|/)vf?(/|_|$)", name, re.IGNORECASE)) and "q_value" not in name.lower()


def _sources(graph: MetaGraph) -> dict[str, _Sources]:
    """For every node that may lie in a forward pass. Placeholders for single numbers are only switches."""
    found: dict[str, _Sources | None] = {}
    for _ in range(3):  # A loop's first nodes take what its last ones give.
        for name, node in graph.nodes.items():
            taken = [found.get(node_of(x), _Sources()) for x in node.input if not x.startswith("^")]
            known = [source for source in taken if source is not None]
            if node.op in PLACEHOLDERS:
                found[name] = _Sources(frozenset([name] if graph.shape(f"{name}:0") != [] else []))
            elif node.op == "EmptyTensorList":  # Taking a gradient adds these to the inputs of a forward loop.
                found[name] = _Sources()
            elif _TRAINING.search(name) or not tracing.is_allowed(node, graph) or len(known) < len(taken):
                found[name] = None
            elif node.op.startswith(("Shape", "Size", "Rank")):
                found[name] = _Sources()
            elif _NOT_OUTPUTS.fullmatch(node.op) and any(x.has_weights and x.placeholders for x in known):
                found[name] = None
            else:
                has_weights = node.op in VARIABLES or any(source.has_weights for source in known)
                loops = max((x.loops for x in known), default=0) + node.op.endswith("Enter") - node.op.endswith("Exit")
                found[name] = _Sources(frozenset().union(*(x.placeholders for x in known)), has_weights, loops)
    return {name: source for name, source in found.items() if source is not None}


def _flags(graph: MetaGraph, output: str, nodes: list[Node]) -> str:
    placeholders = [f"{node.name}:0" for node in nodes if node.op in PLACEHOLDERS]
    pairs = states(graph, nodes)
    covered = {f"{node.name}:0" for node in nodes} - {f"{node.name}:0" for node in graph.needed([output], pairs)}
    inputs, constants = [], []
    for tensor in sorted(set(placeholders) - covered):
        shape, name = graph.shape(tensor), short(tensor)
        value = next((x for words, x in _SWITCHES.items() if re.search(words, name.rpartition("/")[2], re.I)), None)
        if shape == [] or graph.dtype(tensor) == "bool" or (value and len(shape or ()) < 2):
            constants.append(f"{name}={value or 'VALUE'}")
        else:
            inputs.append(name)
    words = [f"--graph_input={shlex.quote(','.join(inputs))}", f"--graph_output={shlex.quote(short(output))}"]
    words += [state_flag(pairs)] if pairs else []
    return " ".join(words + ([f"--graph_constant={shlex.quote(','.join(constants))}"] if constants else []))
