"""Internal: what runs a plan. Executors live in worker processes, which can be killed."""
