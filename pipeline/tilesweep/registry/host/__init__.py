"""What the host kernels share: this CPU, its instruction sets, limits, and lowering to C."""
