"""Every difference between Keras 2.12 and Keras 3, and the private names of theirs that we use."""
