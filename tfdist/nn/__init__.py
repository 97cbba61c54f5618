"""Layers and networks, with TF1's arithmetic and its layout of weights.

A network is a pure function of a mapping from checkpoint names to tensors. The same code therefore runs on a worker's
copy of the weights, inside an XLA loop, and on the constants of a loaded checkpoint.
"""

from tfdist.nn import init
from tfdist.nn.compiler import Compiler
from tfdist.nn.layers import LSTM, BatchNorm, Conv2D, Conv2DTranspose, Dense, LayerNormReLU
from tfdist.nn.network import Layer, Network, Sequential, Weight

__all__ = [
    "LSTM",
    "BatchNorm",
    "Compiler",
    "Conv2D",
    "Conv2DTranspose",
    "Dense",
    "Layer",
    "LayerNormReLU",
    "Network",
    "Sequential",
    "Weight",
    "init",
]
