"""TensorFlowASR's Conformer encoder, computed from its own weights with less work."""
