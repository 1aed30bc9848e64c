"""Each module here has `SECTIONS`, a tuple of `bench.Section`, and is found by that alone."""
