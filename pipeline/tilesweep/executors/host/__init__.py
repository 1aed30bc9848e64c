"""Runs and times C kernels on this machine's CPU."""

from tilesweep.executors.host.executor import HostExecutor
from tilesweep.executors.host.program import Program

__all__ = ["HostExecutor", "Program"]
