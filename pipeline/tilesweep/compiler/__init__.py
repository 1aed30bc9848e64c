"""Internal: the compilers, the build cache and resource reports."""
