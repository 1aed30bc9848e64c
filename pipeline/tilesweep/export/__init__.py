"""Internal: turning results into a folder of C or CUDA that builds and runs without tilesweep."""
