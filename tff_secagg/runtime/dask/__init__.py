"""Runs clients on the workers of a Dask cluster.

`workers.py` splits a stage among the workers and decides what to redo after a loss.
`cluster.py` is all that talks to Dask's scheduler, and `shipping.py` pickles the work.
"""
