"""Threads, registers, decoded programs and the scheduler."""
