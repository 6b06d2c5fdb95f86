"""The tuned path: rewrites that make graphs fast, and when each of them is sound.

The reference path pays for a new session in every run. Here a graph becomes a
TensorFlow function, which is compiled once and then called for each client. What a new
session gave for free must then be arranged: nothing may pass from one call to the next.

`eligibility.py` says which graphs can take this path. For those:

1. `functions.py` turns a graph and its initialisers into one function, in which
   `resources.py` makes variables private to a call and `loops.py` rewrites the training
   loop.
2. `fused.py` joins a party's neighbouring functions into one.
3. `step.py` makes that a step of a `Program`, and `inline.py` calls it on the
   client's own thread, or `direct.py` on TensorFlow's.

Two more rewrites serve the extremes of size. `stacked.py` runs many small clients in
one call, and `fused_encoding.py` speeds up the encoding of one large upload.

docs/architecture.md lists each rewrite with its condition.
"""
