"""Resumable experiments: the round loop, run folders and plots.

Only the round loop needs TensorFlow; reading and plotting runs does not.
"""
