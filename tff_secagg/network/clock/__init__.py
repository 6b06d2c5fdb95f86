"""Simulated time, from the sizes of the real messages. Nothing here sleeps.

`links` has the user's `Network`. `phase` times each message, `stage` adds up the
phases, and `timeline` is the result. `prediction` gives the same time without a run.
"""
