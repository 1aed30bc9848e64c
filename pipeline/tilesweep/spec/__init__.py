"""Frozen values with no I/O: what to compute, how to tile it, and where to run it."""
