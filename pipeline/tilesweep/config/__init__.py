"""Internal: the Hydra schema, and the step from a composed config to requests."""
