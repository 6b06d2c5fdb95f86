"""Runs the TensorFlow graphs inside TFF computations."""
