"""Internal: what every built-in CUDA kernel shares on its way from choices to a plan."""
