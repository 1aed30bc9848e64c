"""Internal: a user's own CUDA source as a DynKernel."""

from tilesweep.registry.custom.code import custom_kernel

__all__ = ["custom_kernel"]
