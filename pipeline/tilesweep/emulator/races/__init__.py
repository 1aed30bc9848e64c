"""The happens-before relation, and the shadows of memory that are checked against it."""
