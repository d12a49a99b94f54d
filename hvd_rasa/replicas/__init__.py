"""What the copies of a model share: sums, weights of parts, state, batch norm and input."""
