"""Fast CPU kernels for the layers. They change no result beyond rounding, and everything works without them."""

from tfdist.nn.cpu.convolutions import Conv2DKernel, Conv2DTransposeKernel
from tfdist.nn.cpu.kernel import Kernel
from tfdist.nn.cpu.layers import DenseKernel, LayerNormReLUKernel, LSTMKernel
from tfdist.nn.layers import LSTM, Conv2D, Conv2DTranspose, Dense, LayerNormReLU
from tfdist.nn.network import Layer, Network

# By exact type: a subclass may compute something else.
KERNELS: dict[type[Layer], type[Kernel]] = {
    Dense: DenseKernel,
    LSTM: LSTMKernel,
    LayerNormReLU: LayerNormReLUKernel,
    Conv2D: Conv2DKernel,
    Conv2DTranspose: Conv2DTransposeKernel,
}


def kernels_for(network: Network) -> dict[Layer, Kernel]:
    """A kernel for each layer that has one and whose sizes it takes."""
    candidates = [KERNELS[type(layer)](layer) for layer in network.layers if type(layer) in KERNELS]
    return {kernel.layer: kernel for kernel in candidates if kernel.fits()}
