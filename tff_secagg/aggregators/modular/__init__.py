"""Sums in few bits, in which only the total has to fit (Bonawitz et al. 2019).

A fixed-point sum leaves room for the worst total of n clients. Here the clients first
apply a shared random rotation, so that all elements of the total have about the same
size. They round at random to a step, and add modulo a power of two. A client's own
values may wrap around, as long as the total does not.

- `rotation.py` rotates, and picks the part of the vector that is sent.
- `ring.py` splits the bits of an upload into a ring's width and a number of elements.
- `message.py` rounds and sums, and tells a total that wrapped by a checksum.
- `tuned_sum.py` is the sum of `robust_mean`, whose step follows the last total.

`privacy/noisy_ring.py` builds the sum of the private means from the first three.
"""
