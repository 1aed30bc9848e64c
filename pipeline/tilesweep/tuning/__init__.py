"""Searching a list of configs for the fastest, in few evaluations."""

from tilesweep.tuning.search import Search, Strategy, minimize

__all__ = ["Search", "Strategy", "minimize"]
