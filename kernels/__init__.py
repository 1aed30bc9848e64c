"""Kernel source files, shipped as package data."""
