"""How ranks exchange objects, tensors and memory."""
