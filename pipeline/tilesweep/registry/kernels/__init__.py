"""One declaration a module. The catalog takes every DynKernel that a module here lists in `KERNELS`."""
