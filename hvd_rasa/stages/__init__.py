"""`hvd_rasa.Pipeline`: Keras layers, losses and optimizers on the engine in `pipeline`."""
