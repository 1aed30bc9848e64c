"""tilesweep."""
