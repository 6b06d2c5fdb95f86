"""The Keras model of a training run, and what its outputs mean."""
