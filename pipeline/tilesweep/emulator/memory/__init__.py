"""The state spaces, with their bounds, alignment and initialisation checks."""
