"""Fast CPU kernels for the layers. They change no result beyond rounding, and everything works without them."""

from tfdist.console import log
from tfdist.nn.cpu.convolutions import Conv2DKernel, Conv2DTransposeKernel
from tfdist.nn.cpu.kernel import Kernel
from tfdist.nn.cpu.layers import DenseKernel, LayerNormReLUKernel, LSTMKernel
from tfdist.nn.cpu.products import HAS_BFLOAT16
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


def kernels_for(network: Network, bfloat16: bool = False) -> dict[Layer, Kernel]:
    """A kernel for each layer that has one and whose sizes it takes."""
    if bfloat16 and not HAS_BFLOAT16:
        log.warning("This processor lacks AVX512-BF16, so --kernels=bfloat16 computes in float32 here.")
        bfloat16 = False
    candidates = [KERNELS[type(layer)](layer, bfloat16) for layer in network.layers if type(layer) in KERNELS]
    return {kernel.layer: kernel for kernel in candidates if kernel.fits()}
