"""The parts of benchmarks/host.py."""
