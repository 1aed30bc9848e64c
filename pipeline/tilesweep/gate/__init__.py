"""Internal: the CI gate. It holds results against a baseline file, and writes the verdicts."""
