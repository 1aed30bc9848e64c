"""Internal: one module for each stage, and the pipeline that joins them."""
