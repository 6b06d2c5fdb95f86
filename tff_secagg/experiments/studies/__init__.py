"""Many runs at once: `sweeps.py` runs a grid of them, and `plots.py` draws them."""
