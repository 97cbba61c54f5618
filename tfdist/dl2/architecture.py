"""The layers of DL2's networks under the original's names, their first weights, and reading them off a checkpoint."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from tfdist.dl2.config import VALUE, PolicySettings
from tfdist.errors import UserError
from tfdist.nn.initializers import normal, truncated_normal

# The original never ran batch normalisation in training mode, so its variance stayed at 1, to which this is added.
NORM_SCALE = 1 / math.sqrt(1 + 1e-5)

Shapes = dict[str, tuple[int, ...]]
AnySettings = TypeVar("AnySettings", bound=PolicySettings)


class Layer(NamedTuple):
    """A dense layer, and the scale and shift (if any) that follow its activation."""

    name: str
    inputs: int
    outputs: int
    norm: str | None = None


class Architecture:
    """One network: branches, hidden layers, shortcuts and a head. Any part but the hidden layers may be absent.

    Attributes:
        branches: One small layer for each column of the state, or for each row.
        merge_norm: The scale and shift of the branches' joined outputs.
        hidden: The main layers. A bidding network applies them to each column by itself.
        shortcuts: One layer for each column's actions, which reads its branch and the last hidden layer; then skip's.
        shortcut_norm: In a critic, the scale and shift of the shortcuts' joined outputs.
        head: The last layer. A policy with shortcuts has none.
    """

    def __init__(self, settings: PolicySettings, scope: str) -> None:
        def norm(name: str) -> str | None:
            return f"{scope}/{name}" if settings.batch_normalization else None

        self.settings, self.scope = settings, scope
        rows, columns = settings.state_shape
        units, kinds = settings.hidden_units, settings.actions_per_job
        self.by_job = settings.job_central_representation
        if self.by_job:
            names, size = [f"job_{column}" for column in range(columns)], rows
        else:
            names, size = list(settings.inputs) if settings.attribute_central_representation else [], columns
        self.branches = [Layer(f"{scope}/{name}", size, size, norm(f"{name}_bn")) for name in names]
        self.merge_norm = norm("merge_net_1_bn" if len(names) > 1 else "BatchNormalization") if names else None

        inputs = rows if settings.bidding else len(names) * size or rows * columns
        self.hidden = [Layer(f"{scope}/dense_net_1", inputs, units, norm("dense_net_1_bn"))]
        for number in range(2, settings.num_fcn_layers + 1):
            self.hidden.append(Layer(f"{scope}/dense_net_{number}", units, units, norm(f"dense_net_{number}bn")))

        sizes = [(rows + units, kinds)] * columns + [(units, 1)] * settings.skip_ts if settings.nn_shortcut_conn else []
        self.shortcuts = [Layer(f"{scope}/FullyConnected{f'_{i}' if i else ''}", *size) for i, size in enumerate(sizes)]
        self.shortcut_norm = norm("merge_net_3_bn") if sizes and scope == VALUE else None

        self.head: Layer | None = None
        if scope == VALUE:
            self.head = Layer(f"{scope}/value_output", settings.num_actions if sizes else units, 1)
        elif settings.bidding:
            self.head = Layer(f"{scope}/bid_output", units, kinds + 1)
        elif not sizes:
            self.head = Layer(f"{scope}/policy_output", units, settings.num_actions)

    def shapes(self) -> Shapes:
        """The trained variables, in the original's order."""
        shapes: Shapes = {}

        def add_norm(name: str | None, size: int) -> None:
            shapes.update({f"{name}/beta": (size,), f"{name}/gamma": (size,)} if name else {})

        def add(layers: list[Layer]) -> None:
            for layer in layers:
                shapes.update({f"{layer.name}/W": (layer.inputs, layer.outputs), f"{layer.name}/b": (layer.outputs,)})
                add_norm(layer.norm, layer.outputs)

        add(self.branches)
        add_norm(self.merge_norm, self.hidden[0].inputs)
        add(self.hidden + self.shortcuts)
        add_norm(self.shortcut_norm, self.settings.num_actions)
        add([self.head] if self.head else [])
        return shapes

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Fresh trained variables."""
        weights = {}
        for name, shape in self.shapes().items():
            if name.endswith("/W"):
                keeps_variance = self.settings.bidding and "dense_net" in name
                weights[name] = truncated_normal(rng, shape, math.sqrt(2 / shape[0]) if keeps_variance else 0.02)
            else:
                weights[name] = (
                    normal(rng, shape, 0.002, 1.0) if name.endswith("/gamma") else np.zeros(shape, np.float32)
                )
        return weights

    def constants(self) -> dict[str, np.ndarray]:
        """The moving statistics, which never move, but which the original's Saver expects."""
        return {
            name.removesuffix("gamma") + statistic: np.full(shape, value, np.float32)
            for name, shape in self.shapes().items()
            if name.endswith("/gamma")
            for statistic, value in (("moving_mean", 0), ("moving_variance", 1))
        }

    def take(self, arrays: Mapping[str, np.ndarray], source: str) -> dict[str, np.ndarray]:
        """This network's weights out of a checkpoint, which must fit exactly."""
        wanted, found = self.shapes(), _trained_shapes(arrays, self.scope)
        if wanted != found:

            def surplus(first: Shapes, second: Shapes) -> str:
                names = [f"{name} {list(shape)}" for name, shape in first.items() if second.get(name) != shape]
                return ", ".join(names[:6] + ["..."] * (len(names) > 6)) or "nothing"

            raise UserError(
                f"{source} does not fit these settings' {self.scope}. Missing: {surplus(wanted, found)}. Unused: "
                f"{surplus(found, wanted)}. Give the window, input and network flags that it was trained with."
            )
        if any(np.any(arrays.get(name, value) != value) for name, value in self.constants().items()):
            raise UserError(f"{source} has trained batch statistics, which DL2 never has and tfdist would ignore.")
        return {name: np.asarray(arrays[name], np.float32) for name in wanted}


def _trained_shapes(arrays: Mapping[str, np.ndarray], scope: str) -> Shapes:
    pattern = re.compile(rf"{scope}/[^/]+/(W|b|beta|gamma)")
    return {name: np.shape(array) for name, array in arrays.items() if pattern.fullmatch(name)}


def fitted(settings: AnySettings, arrays: Mapping[str, np.ndarray], scope: str) -> AnySettings:
    """`settings`, with whatever the user left open chosen to fit a checkpoint of the original. Defaults come first."""
    found = _trained_shapes(arrays, scope)
    if len(found.get(f"{scope}/dense_net_1/W", ())) != 2:
        return settings
    inputs, units = found[f"{scope}/dense_net_1/W"]
    names = [name.split("/")[1] for name in found if name.endswith("/W")]
    branch_names = set(names) & set(settings.inputs_gate)
    visible = settings.with_defaults(
        num_neurons_per_fcn=units,
        num_fcn_layers=sum(name.startswith("dense_net_") for name in names),
        batch_normalization=f"{scope}/dense_net_1_bn/beta" in found,
        job_central_representation="job_0" in names,
        attribute_central_representation=bool(branch_names),
        nn_shortcut_conn="FullyConnected" in names,
        inputs_gate=tuple(name for name in settings.inputs_gate if name in branch_names) or settings.inputs_gate,
    )
    for binary, ps_worker, bundle, skip in itertools.product((False, True), *[(True, False)] * 3):
        guess = visible.with_defaults(type_binary=binary, ps_worker=ps_worker, bundle_action=bundle, skip_ts=skip)
        rows = len(branch_names) or guess.state_shape[0]
        guess = guess.with_defaults(sched_window_size=max(inputs // rows, 1))
        if Architecture(guess, scope).shapes() == found:
            return guess
    return visible
