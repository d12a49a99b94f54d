"""From micro-batches' gradients to new weights. `synchroniser.py` leads the other parts."""
