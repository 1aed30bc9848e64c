"""Quantised formats, the packings that kernels want, and readers of model files."""
