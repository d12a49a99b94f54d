"""Updates, epochs and callbacks."""
