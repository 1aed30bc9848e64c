"""Where a schedule runs: one module for each executor. They live in the executor's worker process."""
