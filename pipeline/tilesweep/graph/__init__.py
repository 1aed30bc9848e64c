"""Graphs of matmuls, element-wise operations and norms, and the hints that rewrite how they run."""
