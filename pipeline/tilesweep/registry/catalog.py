"""The registry: every kernel declared under `registry/kernels`."""

import functools
import importlib
import pkgutil

from tilesweep.errors import InputError
from tilesweep.registry import kernels
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.spec.names import suggestion


@functools.cache
def all_kernels() -> tuple[DynKernel, ...]:
    modules = pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    return tuple(sorted(k for module in modules for k in importlib.import_module(module.name).KERNELS))


def kernel_named(name: str) -> DynKernel:
    known = {kernel.name: kernel for kernel in all_kernels()}
    if name not in known:
        raise InputError(f"kernel={name} is not one of auto, {', '.join(known)}{suggestion(name, known)}")
    return known[name]
