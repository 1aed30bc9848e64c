"""Internal: the time model and the advice that is derived from a profile."""
