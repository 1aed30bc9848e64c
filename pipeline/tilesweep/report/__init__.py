"""Internal: results as people read them."""
