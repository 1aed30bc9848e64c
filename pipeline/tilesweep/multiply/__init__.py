"""The kernels as functions of arrays: NumPy on the host, and CuPy and PyTorch on the GPU."""

from tilesweep.multiply.calls import Matmul, matmul, pack_weights
from tilesweep.multiply.weights import PackedWeights

__all__ = ["Matmul", "PackedWeights", "matmul", "pack_weights"]
